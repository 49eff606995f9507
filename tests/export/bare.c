/* As much of libc as runner.c and the library need, for a bare processor: see bochs.py. */
#include <stddef.h>

int main(void);
void *stdin, *stdout;

/* Nothing is freed out of order, so the heap is a stack. */
static char *top = (char *)0x1000000;

void *malloc(size_t bytes) {
    char *memory = top;
    top += (bytes + 15) & ~15ul;
    return memory;
}

void free(void *memory) { top = memory ? memory : top; }

void *memset(void *memory, int value, size_t bytes) {
    void *at = memory;
    __asm__ volatile("rep stosb" : "+D"(at), "+c"(bytes) : "a"(value) : "memory");
    return memory;
}

/* The emulator reports clflush, which nothing else here uses. */
static size_t transfer(size_t writes, const void *memory, size_t bytes) {
    __asm__ volatile("clflush (%%rdi)" : : "d"(writes), "D"(memory), "S"(bytes) : "memory");
    return 1;
}

size_t fread(void *memory, size_t size, size_t count) { return transfer(0, memory, size * count); }
size_t fwrite(void *memory, size_t size, size_t count) { return transfer(1, memory, size * count); }
int fflush(void) { return 0; }
void abort(void) { __builtin_trap(); }
