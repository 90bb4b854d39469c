/* The state of one call: how it fails, how it reaches Python, and the stacks on which its loops save states. */
#include "runtime.h"

#include <pthread.h>
#include <sched.h>
#include <string.h>

enum { POLL_INTERVAL_NS = 50 * 1000 * 1000 };

/* Python runs signal handlers on its main thread alone, so no other thread need take the GIL to poll. */
static _Atomic unsigned long main_thread;

static void note_main_thread(void) { main_thread = PyThread_get_thread_ident(); }

static int note_main_thread_when_pending(void *Py_UNUSED(argument)) {
    note_main_thread();
    return 0;
}

int context_init(void) {
    /* Any thread may import the module, but pending calls run on the main one. Whoever forks is the child's. */
    if (Py_AddPendingCall(note_main_thread_when_pending, NULL) < 0) return -1;
    return pthread_atfork(NULL, NULL, note_main_thread) ? -1 : 0;
}

/* The first reason to stop is the one reported: what follows may be its consequence. */
static void stop(Context *context, Status reason) {
    int64_t running = RUNNING;
    atomic_compare_exchange_strong(&context->status, &running, reason);
}

void pb_poll(Context *context) {
    /* The main thread is never a pool worker, so here it is this context's caller. */
    if (PyThread_get_thread_ident() != main_thread || stopped(context) || context->committed) return;
    if (context->next_poll) {
        if (now_ns() < context->next_poll) return;
        PyEval_RestoreThread(context->thread_state);
        /* This overrides a worker's failure, because the exception is already set. */
        if (PyErr_CheckSignals() < 0) context->status = INTERRUPTED;
        PyEval_SaveThread();
    }
    context->next_poll = now_ns() + POLL_INTERVAL_NS;
}

void pb_callback(Context *context, int64_t number, void *table) {
    PyEval_RestoreThread(context->thread_state);
    PyObject *function = PyTuple_GetItem(context->callbacks, (Py_ssize_t)number);
    PyObject *result = function ? PyObject_CallFunction(function, "N", PyLong_FromVoidPtr(table)) : NULL;
    if (!result) context->status = INTERRUPTED;
    Py_XDECREF(result);
    PyEval_SaveThread();
}

void pb_commit(Context *context) { context->committed = true; }

static _Thread_local struct {
    int64_t (*table)[2]; /* the nanoseconds and the visits of each stretch */
    int64_t stretches, current, since;
} laps;

void laps_count_into(int64_t (*table)[2], int64_t stretches) {
    laps.table = table, laps.stretches = stretches, laps.current = 0, laps.since = now_ns();
}

void pb_lap(int64_t stretch) {
    if (stretch >= laps.stretches) return; /* as on a worker */
    int64_t now = now_ns();
    laps.table[laps.current][0] += now - laps.since;
    laps.table[stretch][1]++;
    laps.current = stretch, laps.since = now;
}

void pb_fail(Context *context, int64_t site, int64_t value) {
    while (atomic_flag_test_and_set(&context->failure_lock)) sched_yield();
    if (site < context->failure_site) {
        context->failure_site = site;
        context->failure_value = value;
    }
    atomic_flag_clear(&context->failure_lock);
    stop(context, FAILED);
}

/* Systems that overcommit grant any plausible request and kill the process when it is used, so the
 * stacks of a call are refused before they fill the memory. */
static bool stack_fits(Context *context, Stack *stack, size_t size) {
    size_t others = 0, limit = memory_size() / 4 * 3;
    for (Py_ssize_t number = 0; number < context->stack_count; number++)
        if (context->stacks + number != stack) others += context->stacks[number].size;
    return size <= limit && others + size <= limit;
}

void *pb_reserve(Context *context, int64_t number, int64_t bytes) {
    Stack *stack = context->stacks + number;
    size_t size = (size_t)bytes;
    if (!stack->base || size > buffer_capacity(stack->base)) {
        void *grown = NULL;
        if (stack_fits(context, stack, size)) {
            size_t hint = atomic_load_explicit(context->stack_hints + number, memory_order_relaxed);
            if (hint > size) grown = buffer_take(hint);
            if (!grown) grown = buffer_take(size);
        }
        if (!grown) {
            stop(context, STACK_FULL);
            return NULL;
        }
        poison(grown, buffer_capacity(grown));
        if (stack->base) {
            memcpy(grown, stack->base, stack->size);
            buffer_discard(stack->base); /* the next call starts at the larger size */
        }
        stack->base = grown;
    }
    if (size > stack->size) stack->size = size;
    return stack->base;
}

void context_release_stacks(Context *context) {
    for (Py_ssize_t number = 0; number < context->stack_count; number++) {
        Stack *stack = context->stacks + number;
        if (!stack->base) continue;
        /* A hint shrinks only when it is far too large, so that trip counts may vary and reuse one block. */
        size_t hint = atomic_load_explicit(context->stack_hints + number, memory_order_relaxed);
        if (!stopped(context) && (stack->size > hint || stack->size < hint / 16))
            atomic_store_explicit(context->stack_hints + number, stack->size, memory_order_relaxed);
        buffer_give(stack->base);
    }
}
