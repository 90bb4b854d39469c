"""`LSTM` and `GRU`. Each layer multiplies all its inputs at once, and then one `scan` runs the recurrence."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from numpy.typing import ArrayLike, DTypeLike

from pullback import numpy as xp
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.types import FLOAT32
from pullback.functional.control import scan
from pullback.nn.activations import sigmoid
from pullback.nn.layers import uniform_weights
from pullback.nn.module import Module
from pullback.nn.noise import dropout
from pullback.nn.products import linear
from pullback.numpy.arguments import check_ndim

State = list[Array]  # the hidden state, then for an LSTM the cell


class _Recurrent(Module):
    _gates: ClassVar[int]

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        dtype: DTypeLike = FLOAT32,
    ) -> None:
        if min(hidden_size, num_layers) < 1:
            raise error(ValueError, f"{type(self).__name__}: hidden_size and num_layers must be at least 1")
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.batch_first, self.dropout, self.bidirectional = batch_first, dropout, bidirectional
        rows = self._gates * hidden_size
        for layer in range(num_layers):
            for suffix in self._suffixes(layer):
                inputs = hidden_size * len(self._suffixes(layer)) if layer else input_size
                for name, columns in (("ih", inputs), ("hh", hidden_size)):
                    setattr(self, f"weight_{name}{suffix}", uniform_weights((rows, columns), hidden_size, dtype))
                for name in ("ih", "hh"):
                    offsets = uniform_weights((rows,), hidden_size, dtype) if bias else None
                    setattr(self, f"bias_{name}{suffix}", offsets)

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"] if self.bidirectional else [f"_l{layer}"]

    @staticmethod
    def _step(state: State, from_input: Array, from_hidden: Array) -> State:
        raise NotImplementedError

    def _sweep(self, x: Array, state: State, suffix: str) -> tuple[State, Array]:
        def product(values: Array, name: str) -> Array:
            return linear(values, getattr(self, f"weight_{name}{suffix}"), getattr(self, f"bias_{name}{suffix}"))

        def step(state: State, from_input: Array) -> tuple[State, Array]:
            state = self._step(state, from_input, product(state[0], "hh"))
            return state, state[0]

        inputs = product(x, "ih")
        dtype = xp.result_type(inputs, *state)
        return scan(step, [s.astype(dtype) for s in state], inputs, reverse=suffix.endswith("reverse"))

    def _run(self, input: ArrayLike, given: Sequence[ArrayLike | None]) -> tuple[Array, State]:
        who, x = type(self).__name__, xp.asarray(input)
        check_ndim(who, x, 2, 3)
        time = int(self.batch_first and x.ndim == 3)
        x = xp.swapaxes(x, 0, time)
        shape = (self.num_layers * len(self._suffixes(0)), *x.shape[1:-1], self.hidden_size)
        start = [xp.zeros_like(x, shape=shape) if s is None else xp.asarray(s) for s in given]
        for s in start:
            if s.shape != shape:
                remedy = f"It must be {shape}: layers times directions, then the batch if any, then hidden_size."
                raise error(ValueError, f"{who}: the initial state has the shape {s.shape}", remedy)
        finals: list[State] = []
        for layer in range(self.num_layers):
            x, outputs = dropout(x, self.dropout, self.training and layer > 0), []
            for suffix in self._suffixes(layer):
                final, output = self._sweep(x, [s[len(finals)] for s in start], suffix)
                finals.append(final)
                outputs.append(output)
            x = xp.concatenate(outputs, axis=-1)
        return xp.swapaxes(x, 0, time), [xp.stack(parts) for parts in zip(*finals, strict=True)]


class LSTM(_Recurrent):
    """Long short-term memory over (length, [batch,] input_size). The gates are input, forget, cell and output."""

    _gates = 4

    @staticmethod
    def _step(state: State, from_input: Array, from_hidden: Array) -> State:
        enter, keep, candidate, emit = xp.split(from_input + from_hidden, 4, axis=-1)
        cell = sigmoid(keep) * state[1] + sigmoid(enter) * xp.tanh(candidate)
        return [sigmoid(emit) * xp.tanh(cell), cell]

    def forward(self, input: ArrayLike, hx: Any = None) -> tuple[Array, tuple[Array, Array]]:
        """Returns the last layer's output at every step, and the final `(h, c)`. `hx` is the first, or zeros."""
        if hx is not None and not (isinstance(hx, tuple | list) and len(hx) == 2):
            raise error(TypeError, "LSTM: the initial state must be a pair", "Pass (h, c).")
        output, (hidden, cell) = self._run(input, hx or (None, None))
        return output, (hidden, cell)


class GRU(_Recurrent):
    """Gated recurrent units over (length, [batch,] input_size). The gates are reset, update and new."""

    _gates = 3

    @staticmethod
    def _step(state: State, from_input: Array, from_hidden: Array) -> State:
        x, h = xp.split(from_input, 3, axis=-1), xp.split(from_hidden, 3, axis=-1)
        new = xp.tanh(x[2] + sigmoid(x[0] + h[0]) * h[2])
        return [new + sigmoid(x[1] + h[1]) * (state[0] - new)]

    def forward(self, input: ArrayLike, hx: ArrayLike | None = None) -> tuple[Array, Array]:
        """Returns the last layer's output at every step, and the final `h`. `hx` is the first, or zeros."""
        output, (hidden,) = self._run(input, [hx])
        return output, hidden
