// Preloaded into the daemon: counts its allocations in the first word of the file $ALLOCATIONS.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t);

static uint64_t before_start, *count = &before_start;

__attribute__((constructor)) static void start(void) {
    int file = open(getenv("ALLOCATIONS"), O_RDWR | O_CLOEXEC);
    void *shared = mmap(NULL, sizeof *count, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (shared == MAP_FAILED) abort();
    count = shared;
    close(file);
}

static void *counted(void *memory) {
    __atomic_fetch_add(count, 1, __ATOMIC_RELAXED);
    return memory;
}

void *malloc(size_t size) { return counted(__libc_malloc(size)); }
void *calloc(size_t items, size_t size) { return counted(__libc_calloc(items, size)); }
void *realloc(void *old, size_t size) { return counted(__libc_realloc(old, size)); }

int posix_memalign(void **memory, size_t alignment, size_t size) {
    *memory = counted(__libc_memalign(alignment, size));
    return *memory ? 0 : ENOMEM;
}
