/* Records an elementwise primitive in reverse mode, as `process` would with `Elementwise.vjp`. */
#include "native.h"

#include <string.h>
#include <structmember.h>

/* Larger operands of a linear primitive are worth the time that Python takes to leave them out of a step. */
enum { KEPT_ELEMENTS = 256 };

struct Offsets at;
static PyTypeObject *reverse_tracer_type, *step_type;
static PyObject *orders, *no_params;

static Py_ssize_t offset_of(PyTypeObject *cls, const char *name) {
    for (; cls; cls = PyType_GetSlot(cls, Py_tp_base))
        for (PyMemberDef *member = PyType_GetSlot(cls, Py_tp_members); member && member->name; member++)
            if (!strcmp(member->name, name)) return member->offset;
    PyErr_Format(PyExc_TypeError, "there is no slot %s", name);
    return 0;
}

PyObject *connect_steps(PyObject *Py_UNUSED(module), PyObject *arguments) {
    if (!PyArg_ParseTuple(arguments, "O!O!O", &PyType_Type, &reverse_tracer_type, &PyType_Type, &step_type, &orders))
        return NULL;
    if (!(no_params = PyDict_New())) return NULL;
    Py_INCREF(arguments); /* keeps them for good */
#define FIND_IN_TRACER(name) if (!(at.name = offset_of(reverse_tracer_type, #name))) return NULL;
#define FIND_IN_STEP(name) if (!(at.name = offset_of(step_type, #name))) return NULL;
    TRACER_SLOTS(FIND_IN_TRACER)
    STEP_SLOTS(FIND_IN_STEP)
    Py_RETURN_NONE;
}

static bool owns(PyObject *trace, PyObject *x) {
    return !PyArray_CheckExact(x) && PyObject_TypeCheck(x, reverse_tracer_type) && SLOT(x, trace) == trace;
}

/* Fills three new tuples. Returns one of the trace's tracers, or NULL if the step is not for this file. */
static PyObject *split(PyObject *trace, PyObject *args, bool linear, PyObject *primals, PyObject *sources, PyObject *shapes) {
    PyObject *found = NULL;
    for (Py_ssize_t index = 0, count = PyTuple_Size(args); index < count; index++) {
        PyObject *x = PyTuple_GetItem(args, index), *primal = x, *source = Py_None, *shape = Py_None;
        if (owns(trace, x)) {
            primal = SLOT(x, primal), source = SLOT(x, source);
            if (SLOT(PyTuple_GetItem(source, 0), active) == Py_True) found = x, shape = SLOT(x, shape);
        }
        if (linear && PyArray_CheckExact(primal) && PyArray_SIZE((PyArrayObject *)primal) > KEPT_ELEMENTS) return NULL;
        PyTuple_SetItem(primals, index, Py_NewRef(primal));
        PyTuple_SetItem(sources, index, Py_NewRef(source));
        PyTuple_SetItem(shapes, index, Py_NewRef(shape));
    }
    return found;
}

/* A tracer of the same class and trace as `like`. */
static PyObject *new_tracer(PyObject *like, PyObject *primal, PyObject *step) {
    PyObject *self = PyType_GenericAlloc(Py_TYPE(like), 0);
    if (!self) return NULL;
    SLOT(self, trace) = Py_NewRef(SLOT(like, trace));
    SLOT(self, primal) = Py_NewRef(primal);
    SLOT(self, stacked) = Py_NewRef(PyObject_TypeCheck(primal, tracer_type) ? SLOT(primal, stacked) : Py_False);
    PyObject *other = SLOT(like, primal);
    bool same = PyArray_CheckExact(primal) && PyArray_CheckExact(other) &&
                PyArray_SAMESHAPE((PyArrayObject *)primal, (PyArrayObject *)other);
    if (!(SLOT(self, shape) = same ? Py_NewRef(SLOT(like, shape)) : PyObject_GetAttr(primal, names.shape)) ||
        !(SLOT(self, dtype) = PyObject_GetAttr(primal, names.dtype)) ||
        !(SLOT(self, source) = PyTuple_Pack(2, step, zero)))
        Py_CLEAR(self);
    return self;
}

static PyObject *record(PyObject *trace, PyObject *primitive, PyObject *args, PyObject *pull) {
    PyObject *out = NULL, *saved = NULL, *step = NULL, *result = NULL, *like;
    PyObject *linear = PyObject_GetAttr(primitive, names.linear), *primals = PyTuple_New(PyTuple_Size(args));
    PyObject *sources = PyTuple_New(PyTuple_Size(args)), *shapes = PyTuple_New(PyTuple_Size(args));
    if (!linear || !primals || !sources || !shapes) goto done;
    if (!(like = split(trace, args, linear == Py_True, primals, sources, shapes))) goto done;
    if (!(out = PyObject_Call(primitive, primals, NULL))) goto done;
    if (!(saved = PyTuple_Pack(4, primitive, shapes, linear == Py_True ? Py_None : out, primals))) goto done;
    if (!(step = PyType_GenericAlloc(step_type, 0))) goto done;
    SLOT(step, sources) = Py_NewRef(sources);
    SLOT(step, results) = Py_NewRef(Py_None);
    SLOT(step, active) = Py_NewRef(Py_True);
    SLOT(step, primitive) = Py_NewRef(primitive);
    SLOT(step, params) = Py_NewRef(no_params);
    SLOT(step, operands) = Py_NewRef(primals);
    descrgetfunc bind = (descrgetfunc)PyType_GetSlot(Py_TYPE(pull), Py_tp_descr_get);
    if ((SLOT(step, order) = PyIter_Next(orders)) && (SLOT(step, pullback) = bind(pull, saved, NULL)))
        result = new_tracer(like, out, step);
done:
    Py_XDECREF(linear), Py_XDECREF(primals), Py_XDECREF(sources), Py_XDECREF(shapes);
    Py_XDECREF(out), Py_XDECREF(saved), Py_XDECREF(step);
    return result;
}

PyObject *record_step(PyObject *trace, PyObject *primitive, PyObject *args) {
    bool reverse = false;
    for (Py_ssize_t index = 0; step_type && !reverse && index < PyTuple_Size(args); index++)
        reverse = owns(trace, PyTuple_GetItem(args, index));
    PyObject *pull = reverse ? PyObject_GetAttr(primitive, names.pull) : NULL;
    PyObject *result = pull && pull != Py_None ? record(trace, primitive, args, pull) : NULL;
    Py_XDECREF(pull);
    return result;
}
