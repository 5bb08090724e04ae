/* Preloaded, this counts a process's allocations: in front of glibc's allocator, or through the
 * hook of a sanitizer that comes first. */
#include <errno.h>
#include <stddef.h>

long allocations;

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t);

static void *counted(void *block) {
    __atomic_add_fetch(&allocations, 1, __ATOMIC_RELAXED);
    return block;
}

void *malloc(size_t size) { return counted(__libc_malloc(size)); }
void *calloc(size_t count, size_t size) { return counted(__libc_calloc(count, size)); }
void *realloc(void *block, size_t size) { return counted(__libc_realloc(block, size)); }
void *memalign(size_t unit, size_t size) { return counted(__libc_memalign(unit, size)); }
void *aligned_alloc(size_t unit, size_t size) { return memalign(unit, size); }

int posix_memalign(void **block, size_t unit, size_t size) {
    return (*block = memalign(unit, size)) ? 0 : ENOMEM;
}

typedef void on_malloc(const void *, size_t), on_free(const void *);
__attribute__((weak)) int __sanitizer_install_malloc_and_free_hooks(on_malloc *, on_free *);

static void count(const void *block, size_t size) { counted(NULL); }
static void ignore(const void *block) {}

__attribute__((constructor)) static void hook(void) {
    if (__sanitizer_install_malloc_and_free_hooks)
        __sanitizer_install_malloc_and_free_hooks(count, ignore);
}
