/* The native runtime: what compiled programs need and Python cannot do in a microsecond.
 *
 * Reading order:
 *   module.c   the Executable type: checks inputs, allocates outputs, calls generated code
 *   context.c  the state of one call: failures, signals, loop stacks and the profiler's clock
 *   threads.c  the thread pool
 *   buffers.c  the buffer pool
 *   sort.c     argsort of long lines
 *
 * Generated code calls the pb_* functions, always without the GIL.
 */
#ifndef PULLBACK_RUNTIME_H
#define PULLBACK_RUNTIME_H

#include <Python.h>

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

enum { ALIGNMENT = 64 };

typedef enum { RUNNING, FAILED, INTERRUPTED, STACK_FULL } Status;

typedef struct {
    void *base;  /* from the buffer pool; NULL until the first request */
    size_t size; /* the largest request so far */
} Stack;

/* One call of an Executable. It lives on the call stack of the calling thread. */
typedef struct {
    _Atomic int64_t status; /* a Status; generated code reads it at offset 0 and stops unless it is RUNNING */

    /* The calling thread writes the rest, so it stays off the cache line that every worker reads. */
    _Alignas(ALIGNMENT) PyThreadState *thread_state;
    int64_t next_poll; /* 0 until the first poll, so that short calls never read the clock */
    bool committed;    /* inputs are being overwritten, so signals must wait */
    PyObject *callbacks; /* the Executable's: a tuple of functions */
    Py_ssize_t stack_count;
    Stack *stacks;
    _Atomic size_t *stack_hints; /* the Executable's: how large each stack grew in earlier calls */

    atomic_flag failure_lock; /* guards the next two */
    int64_t failure_site, failure_value;
} Context;

typedef void (*Entry)(Context *context, void **buffers);
typedef void (*Task)(Context *context, void *env, int64_t chunk, int64_t worker);

/* In a checking build, memory that generated code has yet to write reads as NaN, so that a result shows its use. */
static inline void poison(void *memory, size_t bytes) {
#ifdef POISON_MEMORY
    memset(memory, 0xFF, bytes);
#else
    (void)memory, (void)bytes;
#endif
}

/* context.c */
int context_init(void);
void context_release_stacks(Context *context);
void pb_poll(Context *context);
void pb_callback(Context *context, int64_t number, void *table);
void pb_commit(Context *context);
void laps_count_into(int64_t (*table)[2], int64_t stretches);
void pb_lap(int64_t stretch);
void pb_fail(Context *context, int64_t site, int64_t value);
void *pb_reserve(Context *context, int64_t number, int64_t bytes);

/* threads.c */
int threads_count(void); /* needs the GIL; -1 with an exception set */
void pb_parallel(Context *context, Task task, void *env, int64_t chunks);

/* sort.c */
void pb_argsort(Context *context, const int64_t *sizes, uint64_t *elements, uint64_t *order, uint64_t *spare);
void pb_select(Context *context, const int64_t *sizes, const void *elements, uint64_t *chosen);

/* buffers.c */
int buffers_init(void);
size_t memory_size(void);
void *buffer_take(size_t bytes); /* aligned to ALIGNMENT and uninitialised; NULL if there is no memory */
size_t buffer_capacity(void *buffer);
void buffer_give(void *buffer);    /* back to the pool; accepts NULL */
void buffer_discard(void *buffer); /* back to the system */

static inline bool stopped(Context *context) {
    return atomic_load_explicit(&context->status, memory_order_relaxed) != RUNNING;
}

static inline int64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

#endif
