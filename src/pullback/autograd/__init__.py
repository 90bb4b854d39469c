"""The tape: record what happens to variables, then ask for gradients."""

from pullback.autograd.function import Function, grad_and_loss
from pullback.autograd.modes import (
    is_recording,
    is_training,
    pause,
    predict_mode,
    record,
    set_recording,
    set_training,
    train_mode,
)
from pullback.autograd.symbol import Symbol, get_symbol
from pullback.transforms.tape.backward import backward, grad
from pullback.transforms.tape.variables import mark_variables

__all__ = [
    "Function",
    "Symbol",
    "backward",
    "get_symbol",
    "grad",
    "grad_and_loss",
    "is_recording",
    "is_training",
    "mark_variables",
    "pause",
    "predict_mode",
    "record",
    "set_recording",
    "set_training",
    "train_mode",
]
