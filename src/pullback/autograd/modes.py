"""The recording and training flags. Each block here also works as a decorator."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from pullback.core.errors import error
from pullback.core.trace import thread
from pullback.transforms.tape.recording import paused, recording, switch_recording, switched


@contextmanager
def record(train_mode: bool = True) -> Iterator[None]:
    """A block in which this thread records what is computed from variables, with the given training flag.

    >>> x = pb.asarray([1.0, 2.0])
    >>> x.attach_grad()
    >>> with pb.autograd.record():
    ...     y = (x * x).sum()
    >>> y.backward()
    >>> print(x.grad)
    [2. 4.]
    """
    with recording(bool(train_mode)):
        yield


@contextmanager
def pause(train_mode: bool = False) -> Iterator[None]:
    """A block whose results are constants to the tape, and to every transform that is running around it."""
    with paused(bool(train_mode)):
        yield


@contextmanager
def train_mode() -> Iterator[None]:
    """A block with the training flag on, recording or not."""
    with switched(thread.scope, thread.tapes, True):
        yield


@contextmanager
def predict_mode() -> Iterator[None]:
    """A block with the training flag off, recording or not."""
    with switched(thread.scope, thread.tapes, False):
        yield


def is_recording() -> bool:
    """Whether this thread is recording."""
    return bool(thread.tapes)


def is_training() -> bool:
    """Whether this thread's training flag is on."""
    return thread.training


def _refuse_in_transform(who: str, blocks: str) -> None:
    """A transform may run its function once or many times, so a flag that outlasts the function has no meaning."""
    if thread.trace:
        raise error(RuntimeError, f"{who} cannot be called inside {thread.trace.name}", f"Use a block: {blocks}.")


def set_recording(is_recording: bool) -> bool:
    """Switches this thread's recording on or off without a block, and returns whether it was on."""
    _refuse_in_transform("set_recording", "`with autograd.record():` or `with autograd.pause():`")
    before = bool(thread.tapes)
    switch_recording(bool(is_recording))
    return before


def set_training(train_mode: bool) -> bool:
    """Sets this thread's training flag without a block, and returns what it was."""
    _refuse_in_transform("set_training", "`with autograd.train_mode():` or `with autograd.predict_mode():`")
    before, thread.training = thread.training, bool(train_mode)
    return before
