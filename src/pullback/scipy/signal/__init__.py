"""The convolutions and the recursive filters of `scipy.signal`. Design a fixed filter with SciPy itself."""

from pullback.scipy.signal.convolutions import convolve, convolve2d, correlate, correlate2d, fftconvolve, oaconvolve
from pullback.scipy.signal.recursive import filtfilt, lfilter, lfilter_zi, sosfilt, sosfilt_zi, sosfiltfilt

# fmt: off
__all__ = [
    "convolve", "convolve2d", "correlate", "correlate2d", "fftconvolve", "filtfilt", "lfilter", "lfilter_zi",
    "oaconvolve", "sosfilt", "sosfilt_zi", "sosfiltfilt",
]
# fmt: on
