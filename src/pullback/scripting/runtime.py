"""The names that a rewritten function calls."""

import builtins

from pullback.scripting.absent import IRRELEVANT, UNSET
from pullback.scripting.access import (
    assign,
    attribute,
    augment_attribute,
    augment_item,
    forget,
    getitem,
    iterable,
    listed,
    made,
    made_function,
    read,
    set_attribute,
    setitem,
    spread,
)
from pullback.scripting.branches import Frame, all_of, any_of, branch, check, choose, fail, negated, nothing, truth
from pullback.scripting.calls import call, context, decorator
from pullback.scripting.catching import Handler, attempt
from pullback.scripting.iteration import Generator as generator
from pullback.scripting.loops import for_loop, while_loop
from pullback.scripting.operators import augmented, binary, compare, unary
from pullback.scripting.text import formatted, joined

__all__ = [
    "IRRELEVANT", "KEY", "UNSET", "Frame", "Handler", "all_of", "any_of", "assign", "attempt", "attribute",
    "augment_attribute", "augment_item", "augmented",
    "binary", "branch", "builtins", "call", "check", "choose", "compare", "context", "decorator", "fail", "for_loop",
    "forget", "formatted", "generator", "getitem", "iterable", "joined", "listed", "made", "made_function",
    "negated", "nothing", "read",
    "set_attribute", "setitem", "spread", "truth", "unary", "while_loop",
]  # fmt: skip


class _Key:
    """`KEY[i, :j]` is the key itself."""

    def __getitem__(self, key: object) -> object:
        return key


KEY = _Key()
