"""Optimisers, schedules, clipping and loss scaling, under PyTorch's names. All of them work inside `jit`."""

from pullback.optim import lr_scheduler
from pullback.optim.clipping import clip_grad_norm, clip_grad_norm_, clip_grad_value_
from pullback.optim.optimizer import Optimizer
from pullback.optim.rules import SGD, Adam, AdamW, RMSprop
from pullback.optim.scaling import GradScaler

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "GradScaler",
    "Optimizer",
    "RMSprop",
    "clip_grad_norm",
    "clip_grad_norm_",
    "clip_grad_value_",
    "lr_scheduler",
]
