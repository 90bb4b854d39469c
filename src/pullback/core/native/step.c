/* Records an elementwise primitive in reverse mode, as `process` would with `Elementwise.vjp`. */
#include "native.h"

#include <string.h>
#include <structmember.h>

/* Larger operands of a linear primitive are worth the time that Python takes to leave them out of a step. */
enum { KEPT_ELEMENTS = 256 };

struct Offsets at;
static PyTypeObject *reverse_tracer_type, *step_type;
static PyObject *orders, *scale, *no_params;

static Py_ssize_t offset_of(PyTypeObject *cls, const char *name) {
    for (; cls; cls = PyType_GetSlot(cls, Py_tp_base))
        for (PyMemberDef *member = PyType_GetSlot(cls, Py_tp_members); member && member->name; member++)
            if (!strcmp(member->name, name)) return member->offset;
    PyErr_Format(PyExc_TypeError, "there is no slot %s", name);
    return 0;
}

PyObject *connect_steps(PyObject *Py_UNUSED(module), PyObject *arguments) {
    if (!PyArg_ParseTuple(arguments, "O!O!OO", &PyType_Type, &reverse_tracer_type, &PyType_Type, &step_type,
                          &orders, &scale))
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
static PyObject *split(PyObject *trace, PyObject *args, bool linear,
                       PyObject *primals, PyObject *sources, PyObject *shapes) {
    PyObject *found = NULL;
    for (Py_ssize_t index = 0, count = PyTuple_Size(args); index < count; index++) {
        PyObject *x = AT(args, index), *primal = x, *source = Py_None, *shape = Py_None;
        if (owns(trace, x)) {
            primal = SLOT(x, primal), source = SLOT(x, source);
            if (SLOT(AT(source, 0), active) == Py_True) found = x, shape = SLOT(x, shape);
        }
        if (linear && PyArray_CheckExact(primal) && PyArray_SIZE((PyArrayObject *)primal) > KEPT_ELEMENTS) return NULL;
        PyTuple_SetItem(primals, index, Py_NewRef(primal));
        PyTuple_SetItem(sources, index, Py_NewRef(source));
        PyTuple_SetItem(shapes, index, Py_NewRef(shape));
    }
    return found;
}

static bool are_alike(PyObject *x, PyObject *y) {
    PyArrayObject *a = (PyArrayObject *)x, *b = (PyArrayObject *)y;
    return PyArray_CheckExact(x) && PyArray_CheckExact(y) && PyArray_DESCR(a) == PyArray_DESCR(b) &&
           PyArray_SAMESHAPE(a, b);
}

enum { PRIMITIVE, SHAPES, OUT, PRIMALS }; /* what a step saves */

static PyObject *term_of(PyObject *saved, Py_ssize_t operand, PyObject *partial, PyObject *ct) {
    PyObject *primals = AT(saved, PRIMALS), *shape = AT(AT(saved, SHAPES), operand), *term;
    bool whole = are_alike(ct, AT(primals, operand)); /* the operand was not broadcast */
    PyObject *third = PyTuple_Size(primals) > 2 ? AT(primals, 2) : NULL;
    PyObject *second = PyTuple_Size(primals) > 1 ? AT(primals, 1) : NULL;
    PyObject *factor = PyLong_CheckExact(partial)
                           ? Py_NewRef(partial)
                           : PyObject_CallFunctionObjArgs(partial, AT(saved, OUT), AT(primals, 0), second, third, NULL);
    if (!factor) return NULL;
    if (whole && PyLong_CheckExact(factor) && PyLong_AsLong(factor) == 1)
        term = Py_NewRef(ct);
    else if (whole && are_alike(ct, factor))
        term = PyObject_CallFunctionObjArgs(scale, ct, factor, NULL);
    else
        term = PyObject_CallMethodObjArgs(AT(saved, PRIMITIVE), names.term, ct, factor, shape, NULL);
    Py_DECREF(factor);
    return term;
}

static PyObject *pull(PyObject *saved, PyObject *ct) {
    Py_ssize_t count = PyTuple_Size(AT(saved, SHAPES));
    PyObject *partials = PyObject_GetAttr(AT(saved, PRIMITIVE), names.partials);
    PyObject *terms = partials ? PyTuple_New(count) : NULL;
    for (Py_ssize_t operand = 0; terms && operand < count; operand++) {
        PyObject *partial = AT(partials, operand), *term = NULL;
        if (partial == Py_None || AT(AT(saved, SHAPES), operand) == Py_None)
            term = Py_NewRef(Py_None);
        else if (partial)
            term = term_of(saved, operand, partial, ct);
        if (!term || PyTuple_SetItem(terms, operand, term) < 0) Py_CLEAR(terms);
    }
    Py_XDECREF(partials);
    return terms;
}

static PyMethodDef pull_method = {"pullback", pull, METH_O, NULL};

/* A tracer of the same class and trace as `like`. */
static PyObject *new_tracer(PyObject *like, PyObject *primal, PyObject *step) {
    PyObject *self = PyType_GenericAlloc(Py_TYPE(like), 0);
    if (!self) return NULL;
    SLOT(self, trace) = Py_NewRef(SLOT(like, trace));
    SLOT(self, primal) = Py_NewRef(primal);
    SLOT(self, stacked) = Py_NewRef(PyObject_TypeCheck(primal, tracer_type) ? SLOT(primal, stacked) : Py_False);
    bool same = are_alike(primal, SLOT(like, primal));
    if (!(SLOT(self, shape) = same ? Py_NewRef(SLOT(like, shape)) : PyObject_GetAttr(primal, names.shape)) ||
        !(SLOT(self, dtype) = PyObject_GetAttr(primal, names.dtype)) ||
        !(SLOT(self, source) = PyTuple_Pack(2, step, zero)))
        Py_CLEAR(self);
    return self;
}

static PyObject *record(PyObject *trace, PyObject *primitive, PyObject *args) {
    PyObject *out = NULL, *saved = NULL, *step = NULL, *result = NULL, *like;
    bool linear = has(primitive, names.linear, Py_True);
    PyObject *primals = PyTuple_New(PyTuple_Size(args));
    PyObject *sources = PyTuple_New(PyTuple_Size(args)), *shapes = PyTuple_New(PyTuple_Size(args));
    if (!primals || !sources || !shapes) goto done;
    if (!(like = split(trace, args, linear, primals, sources, shapes))) goto done;
    if (!(out = PyObject_Call(primitive, primals, NULL))) goto done;
    if (!(saved = PyTuple_Pack(4, primitive, shapes, linear ? Py_None : out, primals))) goto done;
    if (!(step = PyType_GenericAlloc(step_type, 0))) goto done;
    SLOT(step, sources) = Py_NewRef(sources);
    SLOT(step, results) = Py_NewRef(Py_None);
    SLOT(step, active) = Py_NewRef(Py_True);
    SLOT(step, primitive) = Py_NewRef(primitive);
    SLOT(step, params) = Py_NewRef(no_params);
    SLOT(step, operands) = Py_NewRef(primals);
    if ((SLOT(step, order) = PyIter_Next(orders)) &&
        (SLOT(step, pullback) = PyCFunction_NewEx(&pull_method, saved, NULL)))
        result = new_tracer(like, out, step);
done:
    Py_XDECREF(primals), Py_XDECREF(sources), Py_XDECREF(shapes);
    Py_XDECREF(out), Py_XDECREF(saved), Py_XDECREF(step);
    return result;
}

PyObject *record_step(PyObject *trace, PyObject *primitive, PyObject *args) {
    bool reverse = false;
    if (PyTuple_Size(args) > 3) return NULL; /* see `term_of` */
    for (Py_ssize_t index = 0; step_type && !reverse && index < PyTuple_Size(args); index++)
        reverse = owns(trace, AT(args, index));
    return reverse && has(primitive, names.chained, Py_True) ? record(trace, primitive, args) : NULL;
}
