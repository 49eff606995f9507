/* Times relu(group_norm(x) + residual) and its gradient three ways. c_residual.py builds it.

   The loops by hand are what a careful programmer would write for speed: two passes, with the
   residual and the activation in the second, a group at a time where its values lie together, and
   sums in float, which the compiler may reorder. Their one-pass variance is not accurate. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "anynorm.h"

enum { GROUPS = 32, MOST_CHANNELS = 1024, MOST_BATCH = 64, ROUNDS = 21, WAYS = 3 };
static const double EPS = 1e-5;

static long batch, channels, size, count;
static int last;
static float *x, *residual, *y, *dy, *dx, *dresidual;
static float weight[MOST_CHANNELS], bias[MOST_CHANNELS];
static float dweight[MOST_CHANNELS], dbias[MOST_CHANNELS];
static double mean[MOST_BATCH * GROUPS], rstd[MOST_BATCH * GROUPS];

#define SIZES batch, channels, size, GROUPS, (anynorm_layout)last, EPS

/* Runs BODY for each element i, of channel c, of the channels from `first` to `end` of sample n. */
#define EACH(BODY)                                                   \
    if (last)                                                        \
        for (long p = 0; p < size; p++) {                            \
            _Pragma("GCC ivdep") for (long c = first; c < end; c++) { \
                long i = (n * size + p) * channels + c;              \
                BODY;                                                \
            }                                                        \
        }                                                            \
    else                                                             \
        for (long c = first; c < end; c++) {                         \
            _Pragma("GCC ivdep") for (long p = 0; p < size; p++) {   \
                long i = (n * channels + c) * size + p;              \
                BODY;                                                \
            }                                                        \
        }

static void forward_part(long n, long first, long end) {
    float sum[MOST_CHANNELS], squares[MOST_CHANNELS], scale[MOST_CHANNELS], shift[MOST_CHANNELS];
    long members = channels / GROUPS;
    for (long c = first; c < end; c++) sum[c] = squares[c] = 0;
    EACH(sum[c] += x[i]; squares[c] += x[i] * x[i])
    for (long start = first; start < end; start += members) {
        double s = 0, q = 0;
        for (long c = start; c < start + members; c++) s += sum[c], q += squares[c];
        double m = s / (members * size), r = 1 / sqrt(q / (members * size) - m * m + EPS);
        mean[n * GROUPS + start / members] = m, rstd[n * GROUPS + start / members] = r;
        for (long c = start; c < start + members; c++)
            scale[c] = r * weight[c], shift[c] = bias[c] - m * scale[c];
    }
    EACH(y[i] = fmaxf(x[i] * scale[c] + shift[c] + residual[i], 0))
}

/* It takes the activation's slope from y, and so need not read the residual. */
static void backward_part(long n, long first, long end) {
    float sum[MOST_CHANNELS], products[MOST_CHANNELS];
    float scale[MOST_CHANNELS], tilt[MOST_CHANNELS], shift[MOST_CHANNELS];
    long members = channels / GROUPS;
    for (long c = first; c < end; c++) sum[c] = products[c] = 0;
    EACH(float d = dy[i]; float dz = y[i] > 0 ? d : 0; dresidual[i] = dz; sum[c] += dz;
         products[c] += dz * x[i])
    for (long start = first; start < end; start += members) {
        double m = mean[n * GROUPS + start / members], r = rstd[n * GROUPS + start / members];
        double g = 0, gx = 0;
        for (long c = start; c < start + members; c++) {
            double dw = (products[c] - m * sum[c]) * r;
            dweight[c] += dw, dbias[c] += sum[c];
            g += sum[c] * weight[c] / (members * size), gx += dw * weight[c] / (members * size);
        }
        for (long c = start; c < start + members; c++)
            scale[c] = r * weight[c], tilt[c] = -r * r * gx, shift[c] = -r * g - m * tilt[c];
    }
    EACH(dx[i] = dresidual[i] * scale[c] + x[i] * tilt[c] + shift[c])
}

static void by_hand(int backward) {
    long step = last ? channels : channels / GROUPS;
    for (long c = 0; backward && c < channels; c++) dweight[c] = dbias[c] = 0;
    for (long n = 0; n < batch; n++)
        for (long c = 0; c < channels; c += step)
            (backward ? backward_part : forward_part)(n, c, c + step);
}

static void unfused(int backward) {
    if (backward) {
        for (long i = 0; i < count; i++) {
            float d = dy[i];
            dresidual[i] = y[i] > 0 ? d : 0;
        }
        if (anynorm_group_norm_backward_f32(dresidual, x, weight, mean, rstd, dx, dweight, dbias,
                                            SIZES))
            abort();
    } else {
        if (anynorm_group_norm_f32(x, weight, bias, y, mean, rstd, SIZES)) abort();
        for (long i = 0; i < count; i++) y[i] = fmaxf(y[i] + residual[i], 0);
    }
}

static void fused(int backward) {
    if (backward ? anynorm_group_norm_residual_relu_backward_f32(
                       dy, x, residual, weight, bias, mean, rstd, dx, dresidual, dweight, dbias, SIZES)
                 : anynorm_group_norm_residual_relu_f32(x, residual, weight, bias, y, mean, rstd, SIZES))
        abort();
}

static void (*const ways[WAYS])(int) = {by_hand, unfused, fused};

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec * 1e-9;
}

static float *noise(void) {
    float *array = aligned_alloc(64, count * sizeof(float));
    for (long i = 0; i < count; i++) array[i] = rand() / (RAND_MAX / 4.0f) - 2;
    return array;
}

/* A number that depends on every element of a result, and on its place. */
static double digest(const float *result) {
    double total = 0;
    for (long i = 0; i < count; i++) total += (double)result[i] * dy[i];
    return total;
}

/* Takes batch, channels, size and layout. Prints a line for each pass and way: its results' digest,
   and its seconds in each round. */
int main(int argc, char **argv) {
    if (argc != 5) return 2;
    batch = atol(argv[1]), channels = atol(argv[2]), size = atol(argv[3]), last = atoi(argv[4]);
    count = batch * channels * size;
    x = noise(), residual = noise(), y = noise(), dy = noise(), dx = noise(), dresidual = noise();
    for (long c = 0; c < channels; c++) weight[c] = 1 + c % 3, bias[c] = c % 5 * 0.1f;
    long repeats = 1 + 4000000 / count;
    for (int backward = 0; backward < 2; backward++) {
        double seconds[WAYS][ROUNDS];
        for (int round = 0; round < ROUNDS; round++)
            for (int way = 0; way < WAYS; way++) {
                double start = now();
                for (long r = 0; r < repeats; r++) ways[way](backward);
                seconds[way][round] = (now() - start) / repeats;
            }
        for (int way = 0; way < WAYS; way++) {
            ways[way](backward);
            printf("%.9g", backward ? digest(dx) + digest(dresidual) : digest(y));
            for (int round = 0; round < ROUNDS; round++) printf(" %g", seconds[way][round]);
            printf("\n");
        }
    }
    return 0;
}
