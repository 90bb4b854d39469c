"""Remedies for errors that Python raises itself, when a habit from another library meets one of our objects.

No code of ours runs for such an error, so what was meant is read from its message and from the user's line.
"""

from __future__ import annotations

import inspect
import linecache
import re
from collections.abc import Iterator
from types import TracebackType
from typing import Any

from pullback.core.spellings import MODULE_METHODS, keyword_advice

# The end of the message, what the line holds, and what to write.
_SLIPS = (
    ("'int' object is not callable", r"\.size\(", "x.shape or x.shape[axis]: x.size counts all the elements"),
    ("'list' object is not an iterator", r"next\(.*\.parameters\(\)", "model.parameters()[0]: it is a list"),
    ("context manager protocol", r"autograd\.(record|pause|train_mode|predict_mode):", "() after it, as in record()"),
    ("'Array' object has no setter", r"\.data *=", "x[...] = v"),
    ("object has no setter", r"\.training *=", "model.train() or model.eval()"),
    ("'pullback.nn.functional'", "", "`from pullback import nn`, which has the functions too, as in nn.relu(x)"),
)


def _is_ours(x: Any) -> bool:
    return str(getattr(x, "__module__", "")).partition(".")[0] == "pullback"


def _called(line: str, entry: TracebackType) -> Iterator[Any]:
    """The functions and classes that the line calls by a dotted name. No property runs to find them."""
    variables = {**entry.tb_frame.f_globals, **entry.tb_frame.f_locals}
    for name in re.findall(r"([\w.]+)\(", line):
        first, *rest = name.split(".")
        found = variables.get(first)
        for attribute in rest:
            found = inspect.getattr_static(found, attribute, None)
        if inspect.isfunction(found) or inspect.isclass(found):
            yield found


def _for_keyword(message: str, line: str, entry: TracebackType) -> str:
    for callee in _called(line, entry):
        function = callee.__init__ if inspect.isclass(callee) else callee
        if _is_ours(function) and message.startswith(f"{function.__qualname__}()"):
            names = ", ".join(name for name in inspect.signature(function).parameters if name != "self")
            return keyword_advice(message) or f"Its arguments are ({names})."
    return ""


def remedy(failure: BaseException, entry: TracebackType) -> str:
    """`entry` is the user's last one in the traceback. The remedy is empty if none is known."""
    if type(failure) not in (TypeError, AttributeError, ModuleNotFoundError):
        return ""
    message, line = str(failure), linecache.getline(entry.tb_frame.f_code.co_filename, entry.tb_lineno)
    if "\n" in message:  # it has a remedy already
        return ""
    if "unexpected keyword argument" in message:
        return _for_keyword(message, line, entry)
    if isinstance(failure, AttributeError) and failure.name in MODULE_METHODS:
        is_module = any(_is_ours(kind) and kind.__name__ == "Module" for kind in type(failure.obj).__mro__)
        return f"Write {MODULE_METHODS[failure.name]}." if is_module else ""
    return next((f"Write {fix}." for end, text, fix in _SLIPS if message.endswith(end) and re.search(text, line)), "")
