/* Group norm and its gradient, from C.

       anynorm export -o build --norm group
       cc examples/group_norm.c -Ibuild -Lbuild -lanynorm -lm -o build/group_norm
       build/group_norm
*/
#include <stdio.h>

#include "anynorm.h"

enum { BATCH = 2, PIXELS = 5 * 7, CHANNELS = 6, GROUPS = 2, COUNT = BATCH * PIXELS * CHANNELS };

/* Nine digits tell any two floats apart. */
static void print(const char *name, const float *values, int count) {
    printf("%s", name);
    for (int i = 0; i < count; i++) printf(" %.9g", values[i]);
    printf("\n");
}

int main(void) {
    float x[COUNT], y[COUNT], dy[COUNT], dx[COUNT];
    float weight[CHANNELS], bias[CHANNELS], dweight[CHANNELS], dbias[CHANNELS];
    double mean[BATCH * GROUPS], rstd[BATCH * GROUPS];

    for (int i = 0; i < COUNT; i++) {
        x[i] = i * 37 % 101 / 8.0f + 1000;
        dy[i] = i * 59 % 101 / 8.0f - 6;
    }
    for (int c = 0; c < CHANNELS; c++) {
        weight[c] = 1 + c / 4.0f;
        bias[c] = -weight[c];
    }

    /* For inference, pass NULL as mean and rstd. */
    int status = anynorm_group_norm_f32(x, weight, bias, y, mean, rstd, BATCH, CHANNELS, PIXELS,
                                        GROUPS, ANYNORM_CHANNELS_LAST, 1e-5);
    if (status == ANYNORM_SUCCESS)
        status = anynorm_group_norm_backward_f32(dy, x, weight, mean, rstd, dx, dweight, dbias,
                                                 BATCH, CHANNELS, PIXELS, GROUPS,
                                                 ANYNORM_CHANNELS_LAST, 1e-5);
    if (status != ANYNORM_SUCCESS) {
        fprintf(stderr, "anynorm returned error %d\n", status);
        return 1;
    }

    print("y", y, COUNT);
    print("dx", dx, COUNT);
    print("dweight", dweight, CHANNELS);
    print("dbias", dbias, CHANNELS);
    return 0;
}
