"""One step of a recurrent layer, for a loop that the user writes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from numpy.typing import ArrayLike, DTypeLike

from pullback import numpy as xp
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.types import FLOAT32
from pullback.nn.activations import relu
from pullback.nn.layers import uniform_weights
from pullback.nn.module import Module
from pullback.nn.products import linear
from pullback.nn.recurrent import GRU, LSTM, State
from pullback.numpy.arguments import check_ndim, check_option


class _Cell(Module):
    _gates: ClassVar[int]

    def __init__(self, input_size: int, hidden_size: int, bias: bool = True, *, dtype: DTypeLike = FLOAT32) -> None:
        self.input_size, self.hidden_size = input_size, hidden_size
        rows = self._gates * hidden_size
        self.weight_ih = uniform_weights((rows, input_size), hidden_size, dtype)
        self.weight_hh = uniform_weights((rows, hidden_size), hidden_size, dtype)
        self.bias_ih = uniform_weights((rows,), hidden_size, dtype) if bias else None
        self.bias_hh = uniform_weights((rows,), hidden_size, dtype) if bias else None

    def _products(self, input: ArrayLike, given: Sequence[ArrayLike | None]) -> tuple[State, Array, Array]:
        """The state, and what the input and the hidden state each add to the gates."""
        who, x = type(self).__name__, xp.asarray(input)
        check_ndim(who, x, 1, 2)
        shape = (*x.shape[:-1], self.hidden_size)
        state = [xp.zeros_like(x, shape=shape) if s is None else xp.asarray(s) for s in given]
        for s in state:
            if s.shape != shape:
                remedy = f"It must be {shape}: the batch if any, then hidden_size."
                raise error(ValueError, f"{who}: the state has the shape {s.shape}", remedy)
        return state, linear(x, self.weight_ih, self.bias_ih), linear(state[0], self.weight_hh, self.bias_hh)


class LSTMCell(_Cell):
    """One step of an `LSTM`, on ([batch,] input_size)."""

    _gates = 4

    def forward(self, input: ArrayLike, hx: Any = None) -> tuple[Array, Array]:
        """Returns the next `(h, c)`. `hx` is the present pair, or zeros."""
        if hx is not None and not (isinstance(hx, tuple | list) and len(hx) == 2):
            raise error(TypeError, "LSTMCell: the state must be a pair", "Pass (h, c).")
        hidden, cell = LSTM._step(*self._products(input, hx or (None, None)))
        return hidden, cell


class GRUCell(_Cell):
    """One step of a `GRU`, on ([batch,] input_size)."""

    _gates = 3

    def forward(self, input: ArrayLike, hx: ArrayLike | None = None) -> Array:
        """Returns the next `h`. `hx` is the present one, or zeros."""
        return GRU._step(*self._products(input, [hx]))[0]


class RNNCell(_Cell):
    """The "tanh" or "relu" of a linear function of the input, of ([batch,] input_size), and of the hidden state."""

    _gates = 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        *,
        dtype: DTypeLike = FLOAT32,
    ) -> None:
        check_option("nonlinearity", nonlinearity, "tanh", "relu")
        super().__init__(input_size, hidden_size, bias, dtype=dtype)
        self.nonlinearity = nonlinearity

    def forward(self, input: ArrayLike, hx: ArrayLike | None = None) -> Array:
        """Returns the next `h`. `hx` is the present one, or zeros."""
        _, from_input, from_hidden = self._products(input, [hx])
        total = from_input + from_hidden
        return xp.tanh(total) if self.nonlinearity == "tanh" else relu(total)
