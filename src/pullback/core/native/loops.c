/* On small operands a ufunc spends nearly all its time on promotion, broadcasting and error flags. Primitives need
 * none of that, so they call its inner loop themselves.
 */
#include "native.h"

enum {
    MAX_OPERANDS = 2,
    MAX_ELEMENTS = 1 << 14, /* above this the ufunc's overhead is nothing, and it releases the GIL */
};

/* How far apart the elements are, or -1 if they are not evenly spaced. */
static npy_intp step_of(PyArrayObject *array) {
    if (!PyArray_ISALIGNED(array)) return -1;
    if (PyArray_IS_C_CONTIGUOUS(array)) return PyArray_NDIM(array) ? PyArray_ITEMSIZE(array) : 0;
    for (int axis = 0; axis < PyArray_NDIM(array); axis++)
        if (PyArray_STRIDE(array, axis)) return -1;
    return 0;
}

static int find_loop(PyUFuncObject *ufunc, int type) {
    for (int loop = 0; loop < ufunc->ntypes; loop++) {
        const char *types = ufunc->types + loop * ufunc->nargs;
        if (types[0] == type && types[ufunc->nin - 1] == type) return ufunc->functions[loop] ? loop : -1;
    }
    return -1;
}

PyObject *call_loop(PyUFuncObject *ufunc, PyObject *operands) {
    int count = ufunc->nin, type = NPY_NOTYPE;
    if (count > MAX_OPERANDS || ufunc->nout != 1 || ufunc->core_enabled || PyTuple_Size(operands) != count) return NULL;
    char *data[MAX_OPERANDS + 1];
    npy_intp steps[MAX_OPERANDS + 1], size = 1;
    union { double real; npy_int64 integer; } scalars[MAX_OPERANDS];
    PyArrayObject *shaped = NULL; /* an operand that is not a scalar */
    for (int index = 0; index < count; index++) {
        PyObject *operand = AT(operands, index);
        int own;
        if (PyArray_CheckExact(operand)) {
            PyArrayObject *array = (PyArrayObject *)operand;
            if ((steps[index] = step_of(array)) < 0) return NULL;
            if (PyArray_NDIM(array)) {
                if (shaped && !PyArray_SAMESHAPE(shaped, array)) return NULL;
                shaped = array;
            }
            own = PyArray_TYPE(array);
            data[index] = PyArray_DATA(array);
        } else {
            if (Py_IS_TYPE(operand, &PyDoubleArrType_Type)) own = NPY_DOUBLE;
            else if (Py_IS_TYPE(operand, &PyFloatArrType_Type)) own = NPY_FLOAT;
            else if (Py_IS_TYPE(operand, &PyLongArrType_Type)) own = NPY_LONG;
            else if (Py_IS_TYPE(operand, &PyBoolArrType_Type)) own = NPY_BOOL;
            else return NULL;
            PyArray_ScalarAsCtype(operand, data[index] = (char *)(scalars + index));
            steps[index] = 0;
        }
        if (index && own != type) return NULL;
        type = own;
    }
    int loop = PyTypeNum_ISCOMPLEX(type) ? -1 : find_loop(ufunc, type); /* `compute` may know better */
    if (loop < 0 || (shaped && ((size = PyArray_SIZE(shaped)) > MAX_ELEMENTS || !size))) return NULL;
    int result = ufunc->types[loop * ufunc->nargs + count];
    PyArrayObject *out = (PyArrayObject *)PyArray_SimpleNew(
        shaped ? PyArray_NDIM(shaped) : 0, shaped ? PyArray_DIMS(shaped) : NULL, result);
    if (!out) return NULL;
    data[count] = PyArray_DATA(out);
    steps[count] = PyArray_ITEMSIZE(out);
    ufunc->functions[loop](data, &size, steps, ufunc->data ? ufunc->data[loop] : NULL);
    return PyArray_Return(out);
}

/* The loop is spelled out for constant steps so that the compiler vectorises it. */
#define PRODUCTS(type, a_step, b_step, out_step)                                                             \
    for (npy_intp n = 0; n < count; n++) {                                                                   \
        type x = *(type *)(a + n * (a_step)), y = *(type *)(b + n * (b_step)), product = x * y;              \
        *(type *)(out + n * (out_step)) = ((product != product) & ((x == 0) | (y == 0))) ? 0 : product;      \
    }

#define GUARDED_PRODUCT(type)                                                                                \
    static void guarded_##type(char **data, const npy_intp *size, const npy_intp *steps, void *Py_UNUSED(s)) { \
        char *a = data[0], *b = data[1], *out = data[2];                                                     \
        const npy_intp count = *size, unit = sizeof(type);                                                   \
        if (steps[0] == unit && steps[1] == unit && steps[2] == unit) PRODUCTS(type, unit, unit, unit)       \
        else if (steps[0] == unit && steps[1] == 0 && steps[2] == unit) PRODUCTS(type, unit, 0, unit)        \
        else if (steps[0] == 0 && steps[1] == unit && steps[2] == unit) PRODUCTS(type, 0, unit, unit)        \
        else PRODUCTS(type, steps[0], steps[1], steps[2])                                                    \
    }

GUARDED_PRODUCT(float)
GUARDED_PRODUCT(double)

PyObject *new_guarded_product(void) {
    static PyUFuncGenericFunction loops[] = {guarded_float, guarded_double};
    static char types[] = {NPY_FLOAT, NPY_FLOAT, NPY_FLOAT, NPY_DOUBLE, NPY_DOUBLE, NPY_DOUBLE};
    static void *data[] = {NULL, NULL};
    return PyUFunc_FromFuncAndData(loops, data, types, 2, 2, 1, PyUFunc_None, "guarded_product", NULL, 0);
}
