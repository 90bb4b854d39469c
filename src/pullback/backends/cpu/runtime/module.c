/* The Python module and the call path: from NumPy arrays to generated code and back.
 *
 * An Executable does not change after construction, apart from its stack hints. All that a call writes is on
 * its thread's call stack or comes from the buffer pool, so any number of threads may call at once.
 */
#include "runtime.h"

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>

#include <string.h>

enum {
    POOLED_OUTPUT_BYTES = 64 << 10, /* below this, malloc reuses memory without returning it to the system */
    /* Up to these sizes a call needs no allocation besides its outputs. */
    LOCAL_ARENA_BYTES = 8 << 10,
    LOCAL_BUFFERS = 64,
    LOCAL_STACKS = 16,
};

typedef struct {
    PyArray_Descr *dtype;
    bool pooled;
    int rank;
    npy_intp shape[NPY_MAXDIMS]; /* a first length of -1 stands for any */
} ArrayType;

/* How an array of any length is passed. */
typedef struct {
    int64_t length;
    void *data;
} Span;

static bool is_span(ArrayType *type) { return type->rank && type->shape[0] == -1; }

typedef struct {
    PyObject_HEAD
    Entry entry;
    Py_ssize_t input_count, output_count, stack_count;
    ArrayType *types; /* of the inputs, then the outputs */
    size_t arena_bytes;
    _Atomic size_t *stack_hints;
    PyObject *owner, *on_failure, *callbacks;
} Executable;

/* The buffer pool as a NumPy allocator. Unlike a base object, it leaves each output the owner of its data. */

static void *pooled_malloc(void *Py_UNUSED(state), size_t bytes) { return buffer_take(bytes); }

static void *pooled_calloc(void *Py_UNUSED(state), size_t count, size_t size) {
    void *buffer = buffer_take(count * size);
    return buffer ? memset(buffer, 0, count * size) : NULL;
}

static void *pooled_realloc(void *Py_UNUSED(state), void *old, size_t bytes) {
    void *buffer = buffer_take(bytes);
    if (buffer && old) {
        memcpy(buffer, old, bytes < buffer_capacity(old) ? bytes : buffer_capacity(old));
        buffer_give(old);
    }
    return buffer;
}

static void pooled_free(void *Py_UNUSED(state), void *buffer, size_t Py_UNUSED(bytes)) { buffer_give(buffer); }

static PyDataMem_Handler pooled_handler = {
    .name = "pullback",
    .version = 1,
    .allocator = {NULL, pooled_malloc, pooled_calloc, pooled_realloc, pooled_free},
};
static PyObject *pooled_allocator;

/* Calling */

static PyObject *new_array(ArrayType *type) {
    Py_INCREF((PyObject *)type->dtype);
    return PyArray_NewFromDescr(&PyArray_Type, type->dtype, type->rank, type->shape, NULL, NULL, 0, NULL);
}

static PyObject *new_pooled_array(ArrayType *type) {
    PyObject *previous = PyDataMem_SetHandler(pooled_allocator);
    if (!previous) return NULL;
    PyObject *array = new_array(type), *error_type, *error, *traceback;
    PyErr_Fetch(&error_type, &error, &traceback);
    PyObject *replaced = PyDataMem_SetHandler(previous);
    Py_DECREF(previous);
    if (!replaced) Py_CLEAR(array);
    Py_XDECREF(replaced);
    if (error_type) PyErr_Restore(error_type, error, traceback);
    return array;
}

static bool has_shape(PyArrayObject *array, ArrayType *type) {
    if (PyArray_NDIM(array) != type->rank) return false;
    for (int axis = is_span(type); axis < type->rank; axis++)
        if (PyArray_DIM(array, axis) != type->shape[axis]) return false;
    return true;
}

/* Whether generated code can read the argument where it is. */
static bool is_ready(PyObject *argument, ArrayType *type) {
    PyArrayObject *array = (PyArrayObject *)argument;
    return PyArray_Check(argument) && PyArray_DESCR(array) == type->dtype && has_shape(array, type) &&
           PyArray_CHKFLAGS(array, NPY_ARRAY_IN_ARRAY);
}

/* A new reference to the argument's values in the layout that generated code reads. */
static PyObject *convert_input(PyObject *argument, ArrayType *type, Py_ssize_t position) {
    PyObject *object;
    if (PyArray_Check(argument))
        object = Py_NewRef(argument);
    else if (PyArray_IsScalar(argument, Generic))
        object = PyArray_FromScalar(argument, NULL);
    else
        return PyErr_Format(PyExc_TypeError, "input %zd must be a NumPy array or scalar, not %R", position,
                            (PyObject *)Py_TYPE(argument));
    if (!object || is_ready(object, type)) return object;

    PyArrayObject *array = (PyArrayObject *)object;
    PyObject *converted = NULL;
    if (!PyArray_CanCastTypeTo(PyArray_DESCR(array), type->dtype, NPY_EQUIV_CASTING)) {
        PyErr_Format(PyExc_TypeError, "input %zd must have dtype %S, not %S", position, type->dtype,
                     PyArray_DESCR(array));
    } else if (!has_shape(array, type)) {
        PyObject *expected = PyArray_IntTupleFromIntp(type->rank, type->shape);
        PyObject *actual = expected ? PyArray_IntTupleFromIntp(PyArray_NDIM(array), PyArray_DIMS(array)) : NULL;
        if (actual) PyErr_Format(PyExc_ValueError, "input %zd must have shape %S, not %S", position, expected, actual);
        Py_XDECREF(expected);
        Py_XDECREF(actual);
    } else {
        Py_INCREF((PyObject *)type->dtype);
        converted = PyArray_FromArray(array, type->dtype, NPY_ARRAY_IN_ARRAY | NPY_ARRAY_ENSUREARRAY);
    }
    Py_DECREF(object);
    return converted;
}

/* Fills in the inputs' pointers. Inputs that had to be converted are kept alive in the list `*converted`. */
static int bind_inputs(Executable *self, PyObject *arguments, void **buffers, Span *spans, PyObject **converted) {
    for (Py_ssize_t index = 0; index < self->input_count; index++) {
        PyObject *array = PyTuple_GetItem(arguments, index);
        if (!is_ready(array, self->types + index)) {
            if (!*converted && !(*converted = PyList_New(0))) return -1;
            if (!(array = convert_input(array, self->types + index, index))) return -1;
            int failed = PyList_Append(*converted, array);
            Py_DECREF(array);
            if (failed) return -1;
        }
        buffers[index] = PyArray_DATA((PyArrayObject *)array);
        if (is_span(self->types + index)) {
            spans[index] = (Span){PyArray_DIM((PyArrayObject *)array, 0), buffers[index]};
            buffers[index] = spans + index;
        }
    }
    return 0;
}

static PyObject *new_outputs(Executable *self, void **buffers, Span *spans) {
    PyObject *outputs = PyTuple_New(self->output_count);
    for (Py_ssize_t index = 0; outputs && index < self->output_count; index++) {
        ArrayType *type = self->types + self->input_count + index;
        if (is_span(type)) {
            buffers[index] = spans + index;
            continue;
        }
        PyObject *array = type->pooled ? new_pooled_array(type) : new_array(type);
        if (array) {
            buffers[index] = PyArray_DATA((PyArrayObject *)array);
            poison(buffers[index], (size_t)PyArray_NBYTES((PyArrayObject *)array));
        }
        if (!array || PyTuple_SetItem(outputs, index, array) < 0) Py_CLEAR(outputs);
    }
    return outputs;
}

/* Makes the outputs whose lengths are now known. */
static int copy_spans(Executable *self, void **buffers, PyObject *outputs) {
    for (Py_ssize_t index = 0; index < self->output_count; index++) {
        if (!is_span(self->types + self->input_count + index)) continue;
        Span *span = buffers[self->input_count + index];
        ArrayType type = self->types[self->input_count + index];
        type.shape[0] = span->length;
        PyArrayObject *array = (PyArrayObject *)new_array(&type);
        if (!array) return -1;
        if (PyArray_SIZE(array)) memcpy(PyArray_DATA(array), span->data, (size_t)PyArray_NBYTES(array));
        if (PyTuple_SetItem(outputs, index, (PyObject *)array) < 0) return -1;
    }
    return 0;
}

static void raise_status(Executable *self, Context *context) {
    if (context->status == STACK_FULL) {
        PyErr_SetString(PyExc_MemoryError,
                        "a loop's saved states do not fit in memory.\n"
                        "Reverse mode keeps the state of every trip: check that the loop ends, "
                        "or give it checkpoints=n to keep only n states.");
    } else if (context->status == FAILED) {
        PyObject *error = PyObject_CallFunction(self->on_failure, "LL", (long long)context->failure_site,
                                                (long long)context->failure_value);
        if (error) PyErr_SetObject((PyObject *)Py_TYPE(error), error);
        Py_XDECREF(error);
    } /* INTERRUPTED: the exception of a signal handler or a callback is set already. */
}

/* Runs the generated code, given `buffers` with all but the arena filled in. */
static int run(Executable *self, void **buffers, PyObject *outputs) {
    _Alignas(ALIGNMENT) char local_arena[LOCAL_ARENA_BYTES];
    Stack local_stacks[LOCAL_STACKS];
    void *arena = self->arena_bytes <= LOCAL_ARENA_BYTES ? local_arena : buffer_take(self->arena_bytes);
    Stack *stacks = self->stack_count <= LOCAL_STACKS ? local_stacks : PyMem_New(Stack, self->stack_count);
    int result = -1;
    if (!arena) {
        PyErr_Format(PyExc_MemoryError, "cannot allocate %zu bytes for a compiled function's intermediate values",
                     self->arena_bytes);
    } else if (!stacks) {
        PyErr_NoMemory();
    } else {
        for (Py_ssize_t n = 0; n < self->stack_count; n++) stacks[n] = (Stack){0};
        poison(arena, self->arena_bytes);
        buffers[self->input_count + self->output_count] = arena;
        Context context = {
            .callbacks = self->callbacks,
            .stack_count = self->stack_count,
            .stacks = stacks,
            .stack_hints = self->stack_hints,
            .failure_lock = ATOMIC_FLAG_INIT,
            .failure_site = INT64_MAX,
        };
        context.thread_state = PyEval_SaveThread();
        self->entry(&context, buffers);
        PyEval_RestoreThread(context.thread_state);
        if (stopped(&context))
            raise_status(self, &context);
        else
            result = copy_spans(self, buffers, outputs);
        context_release_stacks(&context);
    }
    if (arena != local_arena) buffer_give(arena);
    if (stacks != local_stacks) PyMem_Free(stacks);
    return result;
}

static PyObject *executable_call(Executable *self, PyObject *arguments, PyObject *keywords) {
    if (keywords && PyDict_Size(keywords)) return PyErr_Format(PyExc_TypeError, "inputs must be positional");
    if (PyTuple_Size(arguments) != self->input_count)
        return PyErr_Format(PyExc_TypeError, "expected %zd inputs, got %zd", self->input_count,
                            PyTuple_Size(arguments));
    void *local_buffers[LOCAL_BUFFERS];
    Span local_spans[LOCAL_BUFFERS];
    Py_ssize_t count = self->input_count + self->output_count + 1;
    void **buffers = count <= LOCAL_BUFFERS ? local_buffers : PyMem_New(void *, count);
    Span *spans = count <= LOCAL_BUFFERS ? local_spans : PyMem_New(Span, count);

    PyObject *converted = NULL, *outputs = NULL;
    if (!buffers || !spans)
        PyErr_NoMemory();
    else if (bind_inputs(self, arguments, buffers, spans, &converted) == 0)
        outputs = new_outputs(self, buffers + self->input_count, spans + self->input_count);
    if (outputs && run(self, buffers, outputs) < 0) Py_CLEAR(outputs);
    Py_XDECREF(converted);
    if (buffers != local_buffers) PyMem_Free(buffers);
    if (spans != local_spans) PyMem_Free(spans);
    return outputs;
}

/* Construction */

static int parse_types(PyObject *pairs, Py_ssize_t count, ArrayType *types) {
    for (ArrayType *type = types; type < types + count; type++) {
        PyObject *pair = PySequence_GetItem(pairs, type - types);
        if (!pair) return -1;
        PyObject *shape;
        bool parsed = PyArg_Parse(pair, "(OO&)", &shape, PyArray_DescrConverter, &type->dtype) &&
                      (type->rank = PyArray_IntpFromSequence(shape, type->shape, NPY_MAXDIMS)) >= 0;
        Py_DECREF(pair);
        if (!parsed) return -1;
        if (type->rank > NPY_MAXDIMS) {
            PyErr_Format(PyExc_ValueError, "an array has at most %d axes, not %d", NPY_MAXDIMS, type->rank);
            return -1;
        }
        if (PyDataType_REFCHK(type->dtype) || !PyArray_ISNBO(type->dtype->byteorder)) {
            PyErr_Format(PyExc_TypeError, "generated code cannot use dtype %S", type->dtype);
            return -1;
        }
        /* A double cannot overflow here. NumPy refuses an impossible shape when the output is made. */
        double bytes = (double)PyDataType_ELSIZE(type->dtype);
        for (int axis = 0; axis < type->rank; axis++) bytes *= (double)type->shape[axis];
        type->pooled = bytes >= POOLED_OUTPUT_BYTES;
    }
    return 0;
}

static PyObject *executable_new(PyTypeObject *cls, PyObject *arguments, PyObject *keywords) {
    static char *names[] = {"address", "inputs", "outputs",    "arena_bytes", "worker_bytes",
                            "stacks",  "owner",  "on_failure", "callbacks",   NULL};
    Py_ssize_t address, arena_bytes, worker_bytes, stack_count, input_count, output_count;
    PyObject *inputs, *outputs, *owner, *on_failure, *callbacks = NULL;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "nOOnnnOO|O!:Executable", names, &address, &inputs, &outputs,
                                     &arena_bytes, &worker_bytes, &stack_count, &owner, &on_failure, &PyTuple_Type,
                                     &callbacks))
        return NULL;
    if (address <= 0 || arena_bytes < 0 || worker_bytes < 0 || stack_count < 0)
        return PyErr_Format(PyExc_ValueError, "the address must be positive, and no size negative");
    int threads = threads_count();
    if (threads < 0 || (input_count = PySequence_Size(inputs)) < 0 || (output_count = PySequence_Size(outputs)) < 0)
        return NULL;
    if (worker_bytes > (PY_SSIZE_T_MAX - arena_bytes) / threads) return PyErr_NoMemory();

    Executable *self = (Executable *)PyType_GenericAlloc(cls, 0);
    if (!self) return NULL;
    self->entry = (Entry)address;
    self->input_count = input_count;
    self->output_count = output_count;
    self->stack_count = stack_count;
    self->arena_bytes = (size_t)(arena_bytes + worker_bytes * threads);
    self->owner = Py_NewRef(owner);
    self->on_failure = Py_NewRef(on_failure);
    self->callbacks = Py_XNewRef(callbacks);
    self->types = PyMem_Calloc((size_t)input_count + (size_t)output_count, sizeof *self->types);
    self->stack_hints = PyMem_Calloc((size_t)stack_count, sizeof *self->stack_hints);
    if (!self->types || !self->stack_hints)
        PyErr_NoMemory();
    else if (parse_types(inputs, input_count, self->types) == 0 &&
             parse_types(outputs, output_count, self->types + input_count) == 0)
        return (PyObject *)self;
    Py_DECREF((PyObject *)self);
    return NULL;
}

/* As with a tuple, a cycle through an Executable has a mutable member too, so there is no tp_clear. */
static int executable_traverse(Executable *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE((PyObject *)self));
    Py_VISIT(self->owner);
    Py_VISIT(self->on_failure);
    Py_VISIT(self->callbacks);
    return 0;
}

static void executable_dealloc(Executable *self) {
    PyObject *cls = (PyObject *)Py_TYPE((PyObject *)self);
    PyObject_GC_UnTrack(self);
    for (Py_ssize_t index = 0; self->types && index < self->input_count + self->output_count; index++)
        Py_XDECREF((PyObject *)self->types[index].dtype);
    PyMem_Free(self->types);
    PyMem_Free((void *)self->stack_hints);
    Py_DECREF(self->owner);
    Py_DECREF(self->on_failure);
    Py_XDECREF(self->callbacks);
    PyObject_GC_Del(self);
    Py_DECREF(cls);
}

static PyType_Spec executable_spec = {
    .name = "pullback.backends.cpu._runtime.Executable",
    .basicsize = sizeof(Executable),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_IMMUTABLETYPE,
    .slots = (PyType_Slot[]){
        {Py_tp_doc, "Generated code, callable on NumPy arrays."},
        {Py_tp_new, executable_new},
        {Py_tp_call, executable_call},
        {Py_tp_traverse, executable_traverse},
        {Py_tp_dealloc, executable_dealloc},
        {0, NULL},
    },
};

/* The module */

static PyObject *count_laps(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_ssize_t address, stretches;
    if (!PyArg_ParseTuple(args, "nn", &address, &stretches)) return NULL;
    laps_count_into((void *)address, stretches);
    Py_RETURN_NONE;
}

static PyObject *empty(PyObject *Py_UNUSED(module), PyObject *arguments) {
    ArrayType type = {0};
    PyObject *pairs = PyTuple_Pack(1, arguments), *array = NULL;
    if (pairs && parse_types(pairs, 1, &type) == 0) array = type.pooled ? new_pooled_array(&type) : new_array(&type);
    if (array) poison(PyArray_DATA((PyArrayObject *)array), (size_t)PyArray_NBYTES((PyArrayObject *)array));
    Py_XDECREF((PyObject *)type.dtype);
    Py_XDECREF(pairs);
    return array;
}

static PyObject *run_chunks(PyObject *Py_UNUSED(module), PyObject *arguments) {
    intptr_t table[LOCAL_BUFFERS]; /* the task, the number of chunks, and then the task's own table */
    Py_ssize_t count = PyTuple_Size(arguments);
    if (count < 2 || count > LOCAL_BUFFERS) return PyErr_Format(PyExc_TypeError, "cannot take %zd arguments", count);
    for (Py_ssize_t index = 0; index < count; index++) {
        PyObject *argument = PyTuple_GetItem(arguments, index);
        table[index] =
            PyArray_Check(argument) ? (intptr_t)PyArray_DATA((PyArrayObject *)argument) : PyLong_AsSsize_t(argument);
        if (PyErr_Occurred()) return NULL;
    }
    if (threads_count() < 0) return NULL;
    Context context = {.committed = true}; /* like an operation of NumPy, it ends before a signal is handled */
    Py_BEGIN_ALLOW_THREADS
    pb_parallel(&context, (Task)table[0], table + 2, table[1]);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *threads(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    int count = threads_count();
    return count < 0 ? NULL : PyLong_FromLong(count);
}

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "pullback.backends.cpu._runtime",
    .m_doc = "The native runtime of compiled programs.",
    .m_size = -1,
    .m_methods = (PyMethodDef[]){
        {"count_laps", count_laps, METH_VARARGS, "Has pb_lap on this thread add to the table at an address."},
        {"empty", empty, METH_VARARGS, "An uninitialised array, from the buffer pool if it is large."},
        {"run_chunks", run_chunks, METH_VARARGS, "Runs the chunks of the task at an address on the thread pool."},
        {"threads", threads, METH_NOARGS, "How many threads run a parallel loop, the caller included."},
        {NULL, NULL, 0, NULL},
    },
};

/* Steals the reference to `value`, which may be NULL. */
static int add_to_module(PyObject *module, const char *name, PyObject *value) {
    int result = PyModule_AddObjectRef(module, name, value);
    Py_XDECREF(value);
    return result;
}

static PyObject *new_symbols(void) {
#define SYMBOL(function) #function, (Py_ssize_t)function
    return Py_BuildValue("{snsnsnsnsnsnsnsnsn}", SYMBOL(pb_parallel), SYMBOL(pb_poll), SYMBOL(pb_commit),
                         SYMBOL(pb_fail), SYMBOL(pb_reserve), SYMBOL(pb_callback), SYMBOL(pb_lap), SYMBOL(pb_argsort),
                         SYMBOL(pb_select));
}

PyMODINIT_FUNC PyInit__runtime(void) {
    if (PyArray_ImportNumPyAPI() < 0) return NULL;
    if (buffers_init() < 0 || context_init() < 0) return PyErr_NoMemory();
    if (!(pooled_allocator = PyCapsule_New(&pooled_handler, "mem_handler", NULL))) return NULL;
    PyObject *module = PyModule_Create(&definition);
    if (module && (add_to_module(module, "Executable", PyType_FromSpec(&executable_spec)) < 0 ||
                   add_to_module(module, "symbols", new_symbols()) < 0))
        Py_CLEAR(module);
    return module;
}
