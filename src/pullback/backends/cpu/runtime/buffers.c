/* The buffer pool: keeps freed blocks, so that a warm call touches only pages that are already mapped.
 *
 * A block is a header of ALIGNMENT bytes, which holds the capacity, followed by the buffer. Capacities
 * are rounded up to eight classes per doubling, and a request is served only from its own class.
 */
#include "runtime.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MAX_CACHED_BLOCKS = 256, HUGE_BLOCK_BYTES = 4 << 20 };

static size_t memory_bytes, page_bytes, cache_limit;

static struct {
    pthread_mutex_t lock;
    size_t bytes;
    int count;
    struct {
        void *buffer;
        size_t capacity; /* repeats the header, so that a search touches no block */
    } blocks[MAX_CACHED_BLOCKS]; /* oldest first */
} cache = {.lock = PTHREAD_MUTEX_INITIALIZER};

static void lock_cache(void) { pthread_mutex_lock(&cache.lock); }
static void unlock_cache(void) { pthread_mutex_unlock(&cache.lock); }

int buffers_init(void) {
    page_bytes = (size_t)sysconf(_SC_PAGESIZE);
    memory_bytes = (size_t)sysconf(_SC_PHYS_PAGES) * page_bytes;
    FILE *container_limit = fopen("/sys/fs/cgroup/memory.max", "r");
    if (container_limit) {
        size_t limit;
        if (fscanf(container_limit, "%zu", &limit) == 1 && limit < memory_bytes) memory_bytes = limit;
        fclose(container_limit);
    }
    cache_limit = memory_bytes / 4;
    /* Holding the lock across fork leaves the child a consistent cache. */
    return pthread_atfork(lock_cache, unlock_cache, unlock_cache) ? -1 : 0;
}

/* Physical memory, or the container's share of it. */
size_t memory_size(void) { return memory_bytes; }

static size_t *header(void *buffer) { return (size_t *)((char *)buffer - ALIGNMENT); }

size_t buffer_capacity(void *buffer) { return *header(buffer); }

void buffer_discard(void *buffer) { free(header(buffer)); }

static size_t size_class(size_t bytes) {
    if (bytes <= page_bytes) return page_bytes;
    size_t step = (size_t)1 << (63 - __builtin_clzll(bytes) - 3);
    return (bytes + step - 1) & ~(step - 1);
}

/* The caller holds the lock. */
static void *remove_cached(int index) {
    void *buffer = cache.blocks[index].buffer;
    cache.bytes -= cache.blocks[index].capacity;
    cache.count--;
    memmove(cache.blocks + index, cache.blocks + index + 1, (size_t)(cache.count - index) * sizeof *cache.blocks);
    return buffer;
}

static void *allocate(size_t capacity) {
    void *block;
    if (posix_memalign(&block, ALIGNMENT, ALIGNMENT + capacity)) return NULL;
#ifdef MADV_HUGEPAGE
    if (capacity >= HUGE_BLOCK_BYTES) {
        size_t to_next_page = -(uintptr_t)block & (page_bytes - 1);
        madvise((char *)block + to_next_page, capacity - to_next_page, MADV_HUGEPAGE);
    }
#endif
    *(size_t *)block = capacity;
    return (char *)block + ALIGNMENT;
}

void *buffer_take(size_t bytes) {
    if (bytes > SIZE_MAX / 2) return NULL;
    size_t capacity = size_class(bytes);
    void *buffer = NULL;
    lock_cache();
    /* Newest first: it is the likeliest to be in the processor's caches. */
    for (int index = cache.count - 1; index >= 0 && !buffer; index--)
        if (cache.blocks[index].capacity == capacity) buffer = remove_cached(index);
    unlock_cache();
    if (buffer || (buffer = allocate(capacity))) return buffer;

    lock_cache();
    while (cache.count) buffer_discard(remove_cached(cache.count - 1));
    unlock_cache();
    return allocate(capacity);
}

void buffer_give(void *buffer) {
    if (!buffer) return;
    size_t capacity = buffer_capacity(buffer);
    if (capacity > cache_limit) {
        buffer_discard(buffer);
        return;
    }
    lock_cache();
    while (cache.count == MAX_CACHED_BLOCKS || cache.bytes + capacity > cache_limit) buffer_discard(remove_cached(0));
    cache.blocks[cache.count].buffer = buffer;
    cache.blocks[cache.count++].capacity = capacity;
    cache.bytes += capacity;
    unlock_cache();
}
