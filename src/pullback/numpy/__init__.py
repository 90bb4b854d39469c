"""The array functions, under the names of NumPy and the array API standard.

Each reads the values of its arrays, composes primitives on them and wraps the result, so none has a derivative,
batching or compilation rule of its own. Read `conversion` and `promotion` first.
"""

# ruff: noqa: I001, RUF022
# fmt: off
from numpy import (
    bool, bool_, complex64, complex128, e, float16, float32, float64, inf, int8, int16, int32, int64, nan, newaxis, pi,
    uint8, uint16, uint32, uint64,
)

from pullback.numpy.applying import apply_along_axis, piecewise, vectorize
from pullback.numpy.brackets import c_, r_
from pullback.numpy.conversion import array, asarray, astype, copy
from pullback.numpy.coordinates import (
    diag_indices, diag_indices_from, fill_diagonal, ix_, put_along_axis, ravel_multi_index, unravel_index,
)
from pullback.numpy.creation import (
    arange, empty, empty_like, eye, full, full_like, geomspace, identity, linspace, logspace, meshgrid, ones, ones_like,
    tri, zeros, zeros_like,
)
from pullback.numpy.curves import convolve, correlate, gradient, interp, polyfit, polyval, trapezoid, unwrap, vander
from pullback.numpy.elementwise import (
    absolute, add, angle, arccos, arccosh, arcsin, arcsinh, arctan, arctan2, arctanh, cbrt, ceil, clip, conjugate,
    copysign, cos, cosh, deg2rad, divide, divmod, exp, exp2, expm1, fabs, float_power, floor, floor_divide, fmax, fmin,
    fmod, heaviside, hypot, imag, log, log10, log1p, log2, logaddexp, logaddexp2, maximum, minimum, multiply,
    nan_to_num, negative, nextafter, positive, power, rad2deg, real, reciprocal, remainder, rint, round, sign, sin,
    sinc, sinh, sqrt, square, subtract, tan, tanh, trunc,
)
from pullback.numpy.exchange import from_dlpack
from pullback.numpy.gaps import nanargmax, nanargmin, nanmax, nanmean, nanmin, nanprod, nanstd, nansum, nanvar
from pullback.numpy.indexing import take, take_along_axis
from pullback.numpy.joining import (
    array_split, block, column_stack, concatenate, diff, dsplit, dstack, hsplit, hstack, pad, repeat, roll, split,
    stack, tile, unstack, vsplit, vstack,
)
from pullback.numpy.logic import (
    allclose, array_equal, bitwise_and, bitwise_or, bitwise_xor, equal, greater, greater_equal, invert, isclose,
    iscomplex, iscomplexobj, isfinite, isinf, isnan, isneginf, isposinf, isreal, isrealobj, left_shift, less,
    less_equal, logical_and, logical_not, logical_or, logical_xor, not_equal, real_if_close, right_shift, signbit,
    where,
)
from pullback.numpy.matrices import (
    diag, diagonal, trace, tril, tril_indices, tril_indices_from, triu, triu_indices, triu_indices_from,
)
from pullback.numpy.polynomials import polyder, polyint, roots
from pullback.numpy.products import cross, dot, inner, kron, matmul, outer, tensordot, vdot, vecdot
from pullback.numpy.promotion import result_type
from pullback.numpy.reductions import (
    all, any, argmax, argmin, count_nonzero, cumprod, cumsum, cumulative_prod, cumulative_sum, logsumexp, max, mean,
    min, prod, std, sum, var,
)
from pullback.numpy.positions import argwhere, flatnonzero, nonzero
from pullback.numpy.selection import unique, unique_all, unique_counts, unique_inverse, unique_values
from pullback.numpy.shapes import (
    atleast_1d, atleast_2d, atleast_3d, broadcast_arrays, broadcast_to, expand_dims, flip, fliplr, flipud,
    matrix_transpose, moveaxis, ndim, ravel, reshape, rollaxis, rot90, shape, size, squeeze, swapaxes, transpose,
)
from pullback.numpy.sorting import argpartition, argsort, digitize, isin, lexsort, partition, searchsorted, sort
from pullback.numpy.standard import (
    __array_api_version__, __array_namespace_info__, broadcast_shapes, can_cast, finfo, iinfo, isdtype,
)
from pullback.numpy.statistics import (
    average, bincount, corrcoef, cov, histogram, median, nanmedian, nanpercentile, nanquantile, percentile, ptp,
    quantile,
)
from pullback.numpy.subscripts import einsum
from pullback.numpy.updates import append, delete, insert, scatter_add, select

abs, mod, pow, true_divide = absolute, remainder, power, divide
acos, asin, atan, atan2 = arccos, arcsin, arctan, arctan2
acosh, asinh, atanh = arccosh, arcsinh, arctanh
bitwise_invert, bitwise_not = invert, invert
bitwise_left_shift, bitwise_right_shift = left_shift, right_shift
amax, amin, around = max, min, round
concat, permute_dims = concatenate, transpose
conj, degrees, fix, radians = conjugate, rad2deg, trunc, deg2rad

__all__ = [
    # dtypes and constants
    "bool", "bool_", "complex64", "complex128", "e", "finfo", "float16", "float32", "float64", "iinfo", "inf", "int8",
    "int16", "int32", "int64", "nan", "newaxis", "pi", "uint8", "uint16", "uint32", "uint64",
    # applying
    "apply_along_axis", "piecewise", "vectorize",
    # brackets
    "c_", "r_",
    # conversion
    "array", "asarray", "astype", "copy",
    # coordinates
    "diag_indices", "diag_indices_from", "fill_diagonal", "ix_", "put_along_axis", "ravel_multi_index", "unravel_index",
    # creation
    "arange", "empty", "empty_like", "eye", "full", "full_like", "geomspace", "identity", "linspace", "logspace",
    "meshgrid", "ones", "ones_like", "tri", "zeros", "zeros_like",
    # curves
    "convolve", "correlate", "gradient", "interp", "polyfit", "polyval", "trapezoid", "unwrap", "vander",
    # elementwise
    "absolute", "add", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh", "cbrt", "ceil", "clip",
    "conjugate", "copysign", "cos", "cosh", "deg2rad", "divide", "divmod", "exp", "exp2", "expm1", "fabs",
    "float_power", "floor", "floor_divide", "fmax", "fmin", "fmod", "from_dlpack",
    "heaviside", "hypot", "imag", "log", "log10",
    "log1p", "log2", "logaddexp", "logaddexp2", "maximum", "minimum", "multiply", "nan_to_num", "negative", "nextafter",
    "positive", "power", "rad2deg", "real", "reciprocal", "remainder", "rint", "round", "sign", "sin", "sinc", "sinh",
    "sqrt", "square", "subtract", "tan", "tanh", "trunc", "angle",
    # gaps
    "nanargmax", "nanargmin", "nanmax", "nanmean", "nanmin", "nanprod", "nanstd", "nansum", "nanvar",
    # indexing
    "take", "take_along_axis",
    # joining
    "array_split", "block", "column_stack", "concatenate", "diff", "dsplit", "dstack", "hsplit", "hstack", "pad",
    "repeat", "roll", "split", "stack", "tile", "unstack", "vsplit", "vstack",
    # logic
    "allclose", "array_equal", "bitwise_and", "bitwise_or", "bitwise_xor", "equal", "greater", "greater_equal",
    "invert", "isclose", "isfinite", "isinf", "isnan", "isneginf", "isposinf", "left_shift", "less", "less_equal",
    "logical_and", "logical_not", "logical_or", "logical_xor", "not_equal", "right_shift", "signbit", "where",
    "iscomplex", "iscomplexobj", "isreal", "isrealobj", "real_if_close",
    # matrices
    "diag", "diagonal", "trace", "tril", "tril_indices", "tril_indices_from", "triu", "triu_indices",
    "triu_indices_from",
    # polynomials
    "polyder", "polyint", "roots",
    # products
    "cross", "dot", "inner", "kron", "matmul", "outer", "tensordot", "vdot", "vecdot",
    # promotion
    "result_type",
    # reductions
    "all", "any", "argmax", "argmin", "count_nonzero", "cumprod", "cumsum", "cumulative_prod", "cumulative_sum",
    "logsumexp", "max", "mean", "min", "prod", "std", "sum", "var",
    # positions
    "argwhere", "flatnonzero", "nonzero",
    # selection
    "unique", "unique_all", "unique_counts", "unique_inverse", "unique_values",
    # shapes
    "atleast_1d", "atleast_2d", "atleast_3d", "broadcast_arrays", "broadcast_to", "expand_dims", "flip", "fliplr",
    "flipud", "matrix_transpose", "moveaxis", "ndim", "ravel", "reshape", "rollaxis", "rot90", "shape", "size",
    "squeeze", "swapaxes", "transpose",
    # sorting
    "argpartition", "argsort", "digitize", "isin", "lexsort", "partition", "searchsorted", "sort",
    # standard
    "__array_api_version__", "__array_namespace_info__", "broadcast_shapes", "can_cast", "isdtype",
    # statistics
    "average", "bincount", "corrcoef", "cov", "histogram", "median", "nanmedian", "nanpercentile", "nanquantile",
    "percentile", "ptp", "quantile",
    # subscripts
    "einsum",
    # updates
    "append", "delete", "insert", "scatter_add", "select",
    # second names
    "abs", "mod", "pow", "true_divide", "acos", "asin", "atan", "atan2", "acosh", "asinh", "atanh", "bitwise_invert",
    "bitwise_not", "bitwise_left_shift", "bitwise_right_shift", "amax", "amin", "around", "concat", "permute_dims",
    "conj", "degrees", "fix", "radians",
]
