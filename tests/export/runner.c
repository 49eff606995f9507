/* Serves calls to the library over stdin and stdout, so that one suite can drive any processor.

   A request is followed by an arena, which holds the arrays. The reply is the status and the arena.
   Link with -Wl,--wrap=malloc,--wrap=free. */
#include <stdio.h>
#include <stdlib.h>

#include "anynorm.h"

enum { ARRAYS = 11 }; /* The most that a function has. */

struct request {
    int64_t function, arena_bytes;
    int64_t mallocs;        /* How many succeed. */
    int64_t offset[ARRAYS]; /* Of each array in the arena, or -1 for null. */
    int64_t batch, channels, size, groups, layout;
    double eps, negative_slope, momentum;
};

static int64_t mallocs = -1, unfreed;

void *__real_malloc(size_t bytes);
void __real_free(void *memory);

void *__wrap_malloc(size_t bytes) {
    void *memory = mallocs-- == 0 ? NULL : __real_malloc(bytes);
    unfreed += memory != NULL;
    return memory;
}

void __wrap_free(void *memory) {
    unfreed -= memory != NULL;
    __real_free(memory);
}

static int dispatch(struct request r, void *array[]) {
    switch (r.function) {
#include "cases.h"
    }
    abort();
}

int main(void) {
    struct request r;
    while (fread(&r, sizeof r, 1, stdin)) {
        char *arena = malloc(r.arena_bytes);
        void *array[ARRAYS];
        if (!arena || !fread(arena, r.arena_bytes, 1, stdin)) abort();
        for (int i = 0; i < ARRAYS; i++) array[i] = r.offset[i] < 0 ? NULL : arena + r.offset[i];

        mallocs = r.mallocs, unfreed = 0;
        int64_t reply[2] = {dispatch(r, array)};
        mallocs = -1, reply[1] = unfreed;

        fwrite(reply, sizeof reply, 1, stdout);
        fwrite(arena, r.arena_bytes, 1, stdout);
        fflush(stdout);
        free(arena);
    }
    return 0;
}
