/* The base class of Primitive: a call goes to the highest trace among the operands, or else to NumPy. */
#include "native.h"

/* NaN if it cannot be read. */
static double level_of(PyObject *trace) {
    PyObject *level = PyObject_GetAttr(trace, names.level);
    double number = level ? PyFloat_AsDouble(level) : Py_NAN;
    Py_XDECREF(level);
    return number;
}

/* Raises `*top` to the tracer's trace, if that is higher. */
static int consider(PyObject *tracer, PyObject **top) {
    PyObject *trace = PyObject_GetAttr(tracer, names.trace);
    PyObject *closed = trace ? PyObject_GetAttr(trace, names.closed) : NULL;
    if (closed == Py_True) {
        PyObject *error = PyObject_CallMethodObjArgs(trace, names.escaped, NULL);
        if (error) PyErr_SetObject((PyObject *)Py_TYPE(error), error);
        Py_XDECREF(error);
    } else if (closed && trace != *top && (*top == Py_None || level_of(trace) > level_of(*top))) {
        replace(top, Py_NewRef(trace));
    }
    Py_XDECREF(closed);
    Py_XDECREF(trace);
    return PyErr_Occurred() ? -1 : 0;
}

static PyObject *dispatch(PyObject *self, PyObject *operands, PyObject *keywords) {
    PyObject *top = PyObject_GetAttr(thread, names.staging), *result = NULL;
    if (!top) return NULL;
    bool watched = top != Py_None && !has(thread, names.watch, Py_None); /* then a step must know its line */
    for (Py_ssize_t index = 0, count = PyTuple_Size(operands); index < count; index++) {
        PyObject *operand = AT(operands, index);
        if (!PyArray_CheckExact(operand) && PyObject_TypeCheck(operand, tracer_type) && consider(operand, &top) < 0)
            break;
    }
    if (top == Py_None && !PyErr_Occurred()) {
        PyObject *ufunc = PyObject_GetAttr(self, names.ufunc);
        if (ufunc && Py_IS_TYPE(ufunc, &PyUFunc_Type)) result = call_loop((PyUFuncObject *)ufunc, operands);
        Py_XDECREF(ufunc);
    }
    if (top != Py_None && !watched && !PyErr_Occurred() && !(keywords && PyDict_Size(keywords)))
        result = record_step(top, self, operands);
    if (!result && !PyErr_Occurred()) {
        PyObject *params = keywords ? Py_NewRef(keywords) : PyDict_New();
        if (params)
            result = top == Py_None ? PyObject_CallMethodObjArgs(self, names.eagerly, operands, params, NULL)
                                    : PyObject_CallMethodObjArgs(top, names.process, self, operands, params, NULL);
        Py_XDECREF(params);
    }
    Py_DECREF(top);
    return result;
}

static PyObject *dispatcher_call(PyObject *self, PyObject *arguments, PyObject *keywords) {
    for (Py_ssize_t index = 0, count = PyTuple_Size(arguments); index < count; index++) {
        PyObject *argument = AT(arguments, index);
        if (PyFloat_CheckExact(argument) || PyLong_CheckExact(argument)) {
            PyObject *operands = PyObject_CallMethodObjArgs(self, names.typed, arguments, NULL);
            PyObject *result = operands ? dispatch(self, operands, keywords) : NULL;
            Py_XDECREF(operands);
            return result;
        }
    }
    return dispatch(self, arguments, keywords);
}

PyType_Spec dispatcher_spec = {
    .name = "pullback.core._native.Dispatcher",
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .slots = (PyType_Slot[]){{Py_tp_call, dispatcher_call}, {0, NULL}},
};
