"""Layers without parameters. Each is a function, with the arguments after its inputs kept as attributes."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from pullback import numpy as xp
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.spellings import keyword_advice
from pullback.nn import activations, alignment, losses, noise, pooling, resizing
from pullback.nn.module import Module
from pullback.numpy.arguments import to_axis


class _Wrapper(Module):
    _function: ClassVar[Callable[..., Any]]
    _options: ClassVar[inspect.Signature]

    def __init_subclass__(cls, function: Callable[..., Any] | None = None, inputs: int = 1, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if function:
            options = list(inspect.signature(function).parameters.values())[inputs:]
            cls._function, cls._options = function, inspect.Signature(options)

    @classmethod
    def _signature(cls) -> inspect.Signature:
        return cls._options if cls.__init__ is _Wrapper.__init__ else super()._signature()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        try:
            options = self._options.bind(*args, **kwargs)
        except TypeError as failure:
            names = ", ".join(self._options.parameters)
            usual = f"Its arguments are ({names})." if names else "It takes none."
            remedy = keyword_advice(str(failure)) or f"{usual} Make the layer first, and then call it on its input."
            raise error(TypeError, f"{type(self).__name__}: {failure}", remedy) from None
        options.apply_defaults()
        for name, value in options.arguments.items():
            (self.register_buffer if isinstance(value, Array | np.ndarray) else self.__setattr__)(name, value)

    def forward(self, *inputs: ArrayLike) -> Any:
        return type(self)._function(*inputs, **{name: getattr(self, name) for name in self._options.parameters})


def _flatten(input: ArrayLike, start_axis: int = 1, end_axis: int = -1) -> Array:
    x = xp.asarray(input)
    start, stop = to_axis(start_axis, x.ndim), to_axis(end_axis, x.ndim) + 1
    if start >= stop:
        raise error(ValueError, f"Flatten: start_axis={start_axis} comes after end_axis={end_axis}")
    return x.reshape(*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:])


class Flatten(_Wrapper, function=_flatten):
    """Merges the axes from `start_axis=1` to `end_axis=-1`."""


class Identity(_Wrapper, function=lambda input: input):
    """Returns its input."""


class Tanh(_Wrapper, function=lambda input: xp.tanh(input)):
    """`tanh`."""


class Dropout(_Wrapper, function=lambda input, p=0.5: noise.dropout(input, p)):
    """`dropout`, in the module's own mode."""


class ReLU(_Wrapper, function=activations.relu):
    """`relu`."""


class LeakyReLU(_Wrapper, function=activations.leaky_relu):
    """`leaky_relu`."""


class ELU(_Wrapper, function=activations.elu):
    """`elu`."""


class Sigmoid(_Wrapper, function=activations.sigmoid):
    """`sigmoid`."""


class SiLU(_Wrapper, function=activations.silu):
    """`silu`."""


class GELU(_Wrapper, function=activations.gelu):
    """`gelu`."""


class Softplus(_Wrapper, function=activations.softplus):
    """`softplus`."""


class Softmax(_Wrapper, function=activations.softmax):
    """`softmax`."""


class LogSoftmax(_Wrapper, function=activations.log_softmax):
    """`log_softmax`."""


class MaxPool1d(_Wrapper, function=pooling.max_pool1d):
    """`max_pool1d`."""


class MaxPool2d(_Wrapper, function=pooling.max_pool2d):
    """`max_pool2d`."""


class AvgPool1d(_Wrapper, function=pooling.avg_pool1d):
    """`avg_pool1d`."""


class AvgPool2d(_Wrapper, function=pooling.avg_pool2d):
    """`avg_pool2d`."""


class AdaptiveAvgPool2d(_Wrapper, function=pooling.adaptive_avg_pool2d):
    """`adaptive_avg_pool2d`."""


class MSELoss(_Wrapper, function=losses.mse_loss, inputs=2):
    """`mse_loss`."""


class CrossEntropyLoss(_Wrapper, function=losses.cross_entropy, inputs=2):
    """`cross_entropy`."""


class BCEWithLogitsLoss(_Wrapper, function=losses.binary_cross_entropy_with_logits, inputs=2):
    """`binary_cross_entropy_with_logits`."""


class L1Loss(_Wrapper, function=losses.l1_loss, inputs=2):
    """`l1_loss`."""


class HuberLoss(_Wrapper, function=losses.huber_loss, inputs=2):
    """`huber_loss`."""


class SmoothL1Loss(_Wrapper, function=losses.smooth_l1_loss, inputs=2):
    """`smooth_l1_loss`."""


class NLLLoss(_Wrapper, function=losses.nll_loss, inputs=2):
    """`nll_loss`."""


class KLDivLoss(_Wrapper, function=losses.kl_div, inputs=2):
    """`kl_div`."""


class CTCLoss(_Wrapper, function=alignment.ctc_loss, inputs=4):
    """`ctc_loss`."""


class Upsample(_Wrapper, function=resizing.interpolate):
    """`interpolate`."""
