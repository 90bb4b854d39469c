"""The array functions, under the names of NumPy and the array API standard.

Each reads the values of its arrays, composes primitives on them and wraps the result, so none has a derivative,
batching or compilation rule of its own. Read `conversion` and `promotion` first.
"""

# ruff: noqa: I001, RUF022
# fmt: off
from numpy import (
    bool, bool_, e, finfo, float16, float32, float64, iinfo, inf, int8, int16, int32, int64, nan, newaxis, pi, uint8,
    uint16, uint32, uint64,
)

from pullback.numpy import methods  # noqa: F401  (installs the operators and methods on Array)
from pullback.numpy.conversion import array, asarray, astype, copy
from pullback.numpy.creation import (
    arange, empty, empty_like, eye, full, full_like, identity, linspace, meshgrid, ones, ones_like, tri, zeros,
    zeros_like,
)
from pullback.numpy.elementwise import (
    absolute, add, arccos, arccosh, arcsin, arcsinh, arctan, arctan2, arctanh, cbrt, ceil, clip, cos, cosh, deg2rad,
    divide, divmod, exp, exp2, expm1, fabs, floor, floor_divide, hypot, log, log1p, log2, log10, logaddexp, maximum,
    minimum, multiply, nan_to_num, negative, positive, power, rad2deg, reciprocal, remainder, rint, round, sign, sin,
    sinh, sqrt, square, subtract, tan, tanh, trunc,
)
from pullback.numpy.indexing import take, take_along_axis
from pullback.numpy.joining import (
    column_stack, concatenate, diff, hstack, pad, repeat, roll, split, stack, tile, unstack, vstack,
)
from pullback.numpy.logic import (
    allclose, array_equal, bitwise_and, bitwise_or, bitwise_xor, equal, greater, greater_equal, invert, isclose,
    isfinite, isinf, isnan, left_shift, less, less_equal, logical_and, logical_not, logical_or, logical_xor, not_equal,
    right_shift, where,
)
from pullback.numpy.matrices import diag, diagonal, trace, tril, triu
from pullback.numpy.products import cross, dot, inner, matmul, outer, tensordot, vecdot
from pullback.numpy.promotion import result_type
from pullback.numpy.reductions import (
    all, any, argmax, argmin, count_nonzero, cumprod, cumsum, logsumexp, max, mean, min, prod, std, sum, var,
)
from pullback.numpy.shapes import (
    atleast_1d, atleast_2d, broadcast_arrays, broadcast_to, expand_dims, flip, matrix_transpose, moveaxis, ndim, ravel,
    reshape, shape, size, squeeze, swapaxes, transpose,
)
from pullback.numpy.subscripts import einsum

abs, mod, pow, true_divide = absolute, remainder, power, divide
acos, asin, atan, atan2 = arccos, arcsin, arctan, arctan2
acosh, asinh, atanh = arccosh, arcsinh, arctanh
bitwise_invert, bitwise_not = invert, invert
bitwise_left_shift, bitwise_right_shift = left_shift, right_shift
amax, amin, around = max, min, round
concat, permute_dims = concatenate, transpose

__all__ = [
    # dtypes and constants
    "bool", "bool_", "e", "finfo", "float16", "float32", "float64", "iinfo", "inf", "int8", "int16", "int32", "int64",
    "nan", "newaxis", "pi", "uint8", "uint16", "uint32", "uint64",
    # conversion
    "array", "asarray", "astype", "copy",
    # creation
    "arange", "empty", "empty_like", "eye", "full", "full_like", "identity", "linspace", "meshgrid", "ones",
    "ones_like", "tri", "zeros", "zeros_like",
    # elementwise
    "absolute", "add", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh", "cbrt", "ceil", "clip",
    "cos", "cosh", "deg2rad", "divide", "divmod", "exp", "exp2", "expm1", "fabs", "floor", "floor_divide", "hypot",
    "log", "log1p", "log2", "log10", "logaddexp", "maximum", "minimum", "multiply", "nan_to_num", "negative",
    "positive", "power", "rad2deg", "reciprocal", "remainder", "rint", "round", "sign", "sin", "sinh", "sqrt", "square",
    "subtract", "tan", "tanh", "trunc",
    # indexing
    "take", "take_along_axis",
    # joining
    "column_stack", "concatenate", "diff", "hstack", "pad", "repeat", "roll", "split", "stack", "tile", "unstack",
    "vstack",
    # logic
    "allclose", "array_equal", "bitwise_and", "bitwise_or", "bitwise_xor", "equal", "greater", "greater_equal",
    "invert", "isclose", "isfinite", "isinf", "isnan", "left_shift", "less", "less_equal", "logical_and", "logical_not",
    "logical_or", "logical_xor", "not_equal", "right_shift", "where",
    # matrices
    "diag", "diagonal", "trace", "tril", "triu",
    # products
    "cross", "dot", "inner", "matmul", "outer", "tensordot", "vecdot",
    # promotion
    "result_type",
    # reductions
    "all", "any", "argmax", "argmin", "count_nonzero", "cumprod", "cumsum", "logsumexp", "max", "mean", "min", "prod",
    "std", "sum", "var",
    # shapes
    "atleast_1d", "atleast_2d", "broadcast_arrays", "broadcast_to", "expand_dims", "flip", "matrix_transpose",
    "moveaxis", "ndim", "ravel", "reshape", "shape", "size", "squeeze", "swapaxes", "transpose",
    # subscripts
    "einsum",
    # second names
    "abs", "mod", "pow", "true_divide", "acos", "asin", "atan", "atan2", "acosh", "asinh", "atanh", "bitwise_invert",
    "bitwise_not", "bitwise_left_shift", "bitwise_right_shift", "amax", "amin", "around", "concat", "permute_dims",
]
