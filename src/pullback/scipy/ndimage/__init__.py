"""The linear filters and the spline interpolation of `scipy.ndimage`.

As in SciPy, a result has the dtype of the input unless `output` names another, so convert an image of integers first.
"""

from pullback.scipy.ndimage.filters import (
    convolve,
    convolve1d,
    correlate,
    correlate1d,
    gaussian_filter,
    gaussian_filter1d,
    laplace,
    uniform_filter,
    uniform_filter1d,
)
from pullback.scipy.ndimage.interpolation import affine_transform, map_coordinates, shift, spline_filter

# fmt: off
__all__ = [
    "affine_transform", "convolve", "convolve1d", "correlate", "correlate1d", "gaussian_filter", "gaussian_filter1d",
    "laplace", "map_coordinates", "shift", "spline_filter", "uniform_filter", "uniform_filter1d",
]
# fmt: on
