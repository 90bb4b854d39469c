"""Warns when a layer computes in float64 although its weights are narrower, which doubles the cost of a step."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

import numpy as np

from pullback.core.errors import Place, surprise, user_frame, user_place
from pullback.core.types import FLOAT64, DType, is_float
from pullback.nn.module import Module

_first_layers: dict[Place, Place] = {}  # from the line that calls a network to that of the first layer that warned


def _line_that_calls_the_network() -> Place:
    frame: FrameType | None = sys._getframe()
    outermost = sys._getframe()
    while frame:
        if frame.f_code is Module.__call__.__code__:
            outermost = frame
        frame = frame.f_back
    caller = user_frame(outermost)
    return Place(caller.f_code.co_filename, caller.f_lineno)


def check_precision(arithmetic: DType, weight: Any) -> None:
    """Only the first such layer of a network warns, since it passes float64 on to all the others."""
    if arithmetic != FLOAT64 or not isinstance(dtype := getattr(weight, "dtype", None), np.dtype):
        return
    if dtype != FLOAT64 and is_float(dtype):
        cause = f"a {dtype} layer is computing in float64, because of its input's dtype, and so will those after it"
        remedy = (
            f"That takes about twice the time and memory. Cast the input with .astype(pb.{dtype}), and give"
            f" dtype=pb.{dtype} to pb.random and pb.zeros. If you want float64, use model.astype(pb.float64)."
        )
        surprise(cause, remedy, _first_layers.setdefault(_line_that_calls_the_network(), user_place()))
