"""The loop IR: scalar statements over buffers, and the loops around them.

An `Assign` stands for one store at every point of its own axes. Fusion moves those axes out into `For`
loops, one level at a time, without rewriting anything: a loop binds one axis of each statement in it.
The axes that a statement still has at the end are unrolled.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, cast

from pullback.core.caching import cached_property
from pullback.core.errors import Place
from pullback.core.primitive import PRIMITIVES
from pullback.core.types import BOOL, FLOAT32, FLOAT64, INDEX, DType, Shape, Value
from pullback.primitives.elementwise import Elementwise

_COSTS = {"constant": 0, "index": 1, "load": 1, "require": 1}  # of the expressions that are no primitive
_COMPARISONS = ("equal", "not_equal", "less", "less_equal")


def primitive_of(operation: str) -> Elementwise:
    return cast(Elementwise, PRIMITIVES[operation])


def cost_of(operation: str) -> int:
    return _COSTS[operation] if operation in _COSTS else primitive_of(operation).cost


@dataclass(eq=False, slots=True)
class Axis:
    """A loop variable. That of a `Repeat` has the extent None if only the run can tell."""

    extent: int | None

    @property
    def length(self) -> int:
        assert self.extent is not None
        return self.extent


@functools.lru_cache(maxsize=1024)
def _strides(shape: Shape, *dropped: int) -> Sequence[int]:
    kept = [1 if dimension in dropped else n for dimension, n in enumerate(shape)]
    return tuple(0 if dimension in dropped else math.prod(kept[dimension + 1 :]) for dimension in range(len(shape)))


@dataclass(eq=False, slots=True)
class Buffer:
    """Row-major memory. The first length of a "stack" is not used: `Grow` sets it."""

    shape: Shape
    dtype: DType
    role: str = "temporary"  # or "input", "output", "constant", "stack"
    value: Value = None  # of a constant
    dropped: set[int] = field(default_factory=set)  # dimensions of which one loop iteration needs one entry
    width: int = 1  # above 1, it lives in a vector loop and each element is a vector

    @property
    def strides(self) -> Sequence[int]:
        return _strides(self.shape, *self.dropped)

    @property
    def size(self) -> int:
        kept = [n for d, n in enumerate(self.shape) if d not in self.dropped] if self.dropped else self.shape
        return self.width * math.prod(kept)

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.itemsize


class Index(NamedTuple):
    """A constant plus multiples of axes and of int64 expressions."""

    constant: int = 0
    terms: tuple[tuple[Axis | Expr, int], ...] = ()

    @staticmethod
    def of(x: Axis | Expr) -> Index:
        if isinstance(x, Expr) and x.op in ("index", "constant"):
            return x.detail if x.op == "index" else Index(int(x.detail))
        return Index(0, ((x, 1),))

    def plus(self, other: Index | int, factor: int = 1) -> Index:
        """`self + factor * other`."""
        if isinstance(other, int):
            return Index(self.constant + factor * other, self.terms)
        terms = dict(self.terms)
        for term, coefficient in other.terms:
            terms[term] = terms.get(term, 0) + factor * coefficient
        return Index(self.constant + factor * other.constant, tuple(item for item in terms.items() if item[1]))

    def within(self, size: int) -> bool:
        """Whether it is certain to lie in `range(size)`."""
        low = high = self.constant
        for term, coefficient in self.terms:
            if not isinstance(term, Axis) or term.extent is None:
                return False
            reach = coefficient * (term.extent - 1)
            low, high = low + min(reach, 0), high + max(reach, 0)
        return low >= 0 and high < size

    def expr(self) -> Expr:
        return Expr("index", (), INDEX, self) if self.terms else constant(self.constant, INDEX)


Indices: TypeAlias = tuple[Index, ...]


@dataclass(eq=False, slots=True)
class Access:
    """An element of a buffer. A load gives zero, and touches nothing, unless each index of `bounds` is in its range."""

    buffer: Buffer
    indices: Indices
    bounds: tuple[tuple[Index, int], ...] = ()

    def load(self) -> Expr:
        return Expr("load", (), self.buffer.dtype, self)

    @property
    def computed(self) -> list[Expr]:
        """The terms of its indices that depend on data."""
        return [term for index in self.indices for term, _ in index.terms if isinstance(term, Expr)]

    @property
    def flat(self) -> Index:
        """Its position among all the elements of the buffer."""
        total = Index()
        for index, stride in zip(self.indices, self.buffer.strides, strict=True):
            total = total.plus(index, stride)
        return total

    def stride(self, axes: Collection[Axis]) -> int:
        """How far it moves in memory when the axes advance by one, leaving aside the indices that are computed."""
        total = 0
        for dimension, index in enumerate(self.indices):
            for term, n in index.terms:
                if term in axes:
                    total += n * self.buffer.strides[dimension]
        return total


@dataclass(eq=False, slots=True)
class Expr:
    """`op` is the name of an elementwise primitive, whose `detail` may be the user's line, or one of these:

    "constant", a number; "index", an `Index`; "load", an `Access`; and "require", a `Failure`, which gives
    `args[0]` and stops the program unless `args[1]` holds.
    """

    op: str
    args: tuple[Expr, ...]
    dtype: DType
    detail: Any = None

    def as_multiply_add(self) -> MultiplyAdd | None:
        """A sum with a product in it is fused, but not a difference of two products, which may cancel exactly."""
        if self.op not in ("add", "add_terms", "subtract") or self.dtype not in (FLOAT32, FLOAT64):
            return None
        (a, b), subtracts = self.args, self.op == "subtract"
        if "multiply" not in (a.op, b.op) or (subtracts and a.op == b.op):
            return None
        product, addend, negated = (b, a, "x") if b.op == "multiply" else (a, b, "z")
        return MultiplyAdd(product.args[0], product.args[1], addend, negated if subtracts else None)


Failure: TypeAlias = Callable[[int], Exception]  # from the value that was refused


def constant(number: Any, dtype: DType) -> Expr:
    return Expr("constant", (), dtype, dtype.type(number))


def expression(name: str, *operands: Expr | int) -> Expr:
    """An elementwise primitive, with the dtype of its last operand unless it compares. A bare integer is an int64."""
    args = tuple(constant(x, INDEX) if isinstance(x, int) else x for x in operands)
    return Expr(name, args, BOOL if name in _COMPARISONS else args[-1].dtype)


class Wrapped(NamedTuple):
    """The `detail` of the "where" that counts a negative index from the end of an axis."""

    size: int

    def around(self, index: Expr) -> Expr:
        return Expr("where", (expression("less", index, 0), expression("add", index, self.size), index), INDEX, self)


@dataclass(frozen=True)
class Unhurried:
    """The `detail` of a "require" on which no access depends, and whose turn among other failures does not matter."""

    failure: Failure

    def __call__(self, number: int) -> Exception:
        return self.failure(number)


class MultiplyAdd(NamedTuple):
    """`x * y + z`, which every back end rounds only once. For a difference, "x" or "z" is `negated` first."""

    x: Expr
    y: Expr
    z: Expr
    negated: str | None


def subexpressions(*roots: Expr) -> list[Expr]:
    """Each once, those inside indices too."""
    found: dict[Expr, None] = {}
    pending = list(roots)
    while pending:
        expr = pending.pop()
        if expr not in found:
            found[expr] = None
            pending.extend(expr.args)
            pending.extend(term for index in indices_in(expr) for term, _ in index.terms if isinstance(term, Expr))
    return list(found)


def indices_in(expr: Expr) -> Sequence[Index]:
    if expr.op == "load":
        return [*expr.detail.indices, *(index for index, _ in expr.detail.bounds)]
    return [expr.detail] if expr.op == "index" else ()


@dataclass(eq=False)
class Statement:
    """The defaults describe a statement that only evaluates `operands` and runs `blocks`."""

    @property
    def operands(self) -> Sequence[Expr]:
        return ()

    @property
    def blocks(self) -> Sequence[list[Statement]]:
        return ()

    @property
    def stores(self) -> Sequence[Access]:
        return ()

    @cached_property
    def expressions(self) -> list[Expr]:
        return subexpressions(*self.operands)

    @cached_property
    def loads(self) -> list[Access]:
        return [expr.detail for expr in self.expressions if expr.op == "load"]

    def forget_loads(self) -> None:
        """For a pass that has given its accesses further computed indices."""
        for name in ("expressions", "loads"):
            vars(self).pop(name, None)

    @property
    def accesses(self) -> list[Access]:
        """Its own, without those of inner statements."""
        return [*self.loads, *self.stores]

    @property
    def work(self) -> int:
        """About how many simple operations one run takes."""
        return 1 + sum(statement.work for block in self.blocks for statement in block)


class Enclosing(Statement):
    """A statement with one block."""

    body: list[Statement]

    @property
    def blocks(self) -> Sequence[list[Statement]]:
        return [self.body]


def walk(statements: Sequence[Statement]) -> Iterator[Statement]:
    for statement in statements:
        yield statement
        if type(statement) is not Assign:
            for block in statement.blocks:
                yield from walk(block)


def users_of(statements: Sequence[Statement]) -> dict[Buffer, set[Statement]]:
    """The buffers that these or their inner statements touch, in order of first use, and which statements do."""
    users: dict[Buffer, set[Statement]] = {}
    for statement in walk(statements):
        for access in statement.accesses:
            users.setdefault(access.buffer, set()).add(statement)
    return users


@dataclass(eq=False)
class Assign(Statement):
    """`target = value`, or `target = combine(target, value)`, for each point of `axes` in row-major order.

    A reduction `starts` its target: the first value for each element is stored, not combined.
    """

    target: Access
    value: Expr
    axes: list[Axis]
    combine: str | None = None
    starts: bool = False
    place: Place | None = None

    @property
    def operands(self) -> Sequence[Expr]:
        return [self.value, *self.target.computed]

    @property
    def stores(self) -> Sequence[Access]:
        return [self.target]

    @property
    def result_axes(self) -> list[Axis]:
        """Those that its target runs through."""
        terms = {term for index in self.target.indices for term, _ in index.terms}
        return [axis for axis in self.axes if axis in terms]

    @property
    def rereads(self) -> bool:
        """Whether it loads from the buffer that it stores to."""
        return any(load.buffer is self.target.buffer for load in self.loads)

    @cached_property
    def cost(self) -> int:
        return 1 + sum(cost_of(expr.op) for expr in self.expressions)

    @property
    def size(self) -> int:
        return math.prod([axis.length for axis in self.axes])

    @property
    def work(self) -> int:
        return self.cost * self.size


@dataclass(eq=False)
class For(Enclosing):
    """Runs `body` with all of `axes` at each position of `range(extent)`, and the `zeroed` axes at 0.

    With a `slot` axis, that many run as one vector; the last vector overlaps the one before. With a
    `part`, `(chunk, size, chunks)`, only that chunk's positions run, and the last chunk takes the remainder.
    """

    axes: list[Axis]
    extent: int
    body: list[Statement]
    private: list[Buffer] = field(default_factory=list)  # no value in these outlives an iteration
    zeroed: list[Axis] = field(default_factory=list)
    slot: Axis | None = None
    part: tuple[Axis, int, int] | None = None
    parallel: bool = False
    scheduled: bool = True  # if not, fusion has yet to make the loops inside it, and to find its private buffers

    @property
    def work(self) -> int:
        return super().work * (self.part[1] if self.part else self.extent)


@dataclass(eq=False)
class Repeat(Enclosing):
    """A loop whose trips run in order: `trips` of them or, if that is boolean, while it holds.

    A counted one leaves out the trips below `start`. With a `width`, that many trips run as one vector, and those
    that an `If` or the end of the loop leaves idle touch nothing.
    """

    counter: Axis
    trips: Expr
    body: list[Statement]
    reverse: bool = False
    start: Expr = field(default_factory=lambda: constant(0, INDEX))
    width: int = 1

    @property
    def operands(self) -> Sequence[Expr]:
        return [self.trips, self.start]

    @property
    def likely_trips(self) -> int:
        return 16 if self.counter.extent is None else self.counter.extent

    @property
    def work(self) -> int:
        return super().work * self.likely_trips


@dataclass(eq=False)
class Lanes(Enclosing):
    """Runs `body` at each position of `axis`, in any order. Fusion puts a `For` in its place.

    A lane writes only its own slices of buffers, and buffers that nothing outside uses, of which it has its own copies.
    """

    axis: Axis
    body: list[Statement]

    @property
    def work(self) -> int:
        return super().work * self.axis.length


@dataclass(eq=False)
class If(Statement):
    condition: Expr
    yes: list[Statement]
    no: list[Statement]
    rare: bool = False  # whether the condition seldom holds

    @property
    def operands(self) -> Sequence[Expr]:
        return [self.condition]

    @property
    def blocks(self) -> Sequence[list[Statement]]:
        return [self.yes, self.no]


@dataclass(eq=False)
class Segment(Enclosing):
    """Runs `body` once, as a function of its own."""

    body: list[Statement]


@dataclass(eq=False)
class Grow(Statement):
    """Makes room in a stack for `entries`, keeping those it has."""

    stack: Access
    entries: Expr

    @property
    def operands(self) -> Sequence[Expr]:
        return [self.entries]

    @property
    def stores(self) -> Sequence[Access]:
        return [self.stack]


@dataclass(eq=False)
class Call(Statement):
    """Calls a library routine that takes only pointers, and may read and write through any that is not constant."""

    symbol: str
    pointers: list[Access]
    price: int
    place: Place | None = field(default=None, kw_only=True)

    @property
    def operands(self) -> Sequence[Expr]:
        return [pointer.load() for pointer in self.pointers]

    @property
    def stores(self) -> Sequence[Access]:
        return [pointer for pointer in self.pointers if pointer.buffer.role != "constant"]

    @property
    def work(self) -> int:
        return self.price


@dataclass(eq=False)
class RuntimeCall(Call):
    """Calls a routine of the CPU's runtime, which takes the call's context first, and may use the threads."""


@dataclass(eq=False)
class Callback(Call):
    """Calls Python on the program's own thread. The pointers lead to the operands, the results and a cell for order.

    An operand that is a stack has two: one to its length, and then its own.
    """

    function: Callable[[Sequence[Any]], Sequence[Any]]  # from NumPy arrays to NumPy arrays
    operand_count: int


@dataclass(eq=False)
class Invoke(Call):
    """Runs a routine that is compiled once for all its calls. The pointers are its inputs, then its outputs."""

    routine: Routine

    @property
    def stores(self) -> Sequence[Access]:
        return self.pointers[len(self.routine.inputs) :]


@dataclass(eq=False)
class Prefetch(Statement):
    """Starts to bring an element into the cache. It may lie outside its buffer."""

    element: Access

    @property
    def operands(self) -> Sequence[Expr]:
        return [self.element.load()]


@dataclass(eq=False)
class Swap(Statement):
    """Two temporary buffers of one type trade their contents. No back end meets this."""

    pair: list[Access]

    @property
    def operands(self) -> Sequence[Expr]:
        return [access.load() for access in self.pair]

    @property
    def stores(self) -> Sequence[Access]:
        return self.pair


@dataclass(eq=False)
class Commit(Statement):
    """Nothing after this can fail or be interrupted, and nothing before it writes to these inputs."""

    inputs: list[Access]

    @property
    def stores(self) -> Sequence[Access]:
        return self.inputs


@dataclass(eq=False)
class Lap(Statement):
    """In code that is profiled, counts the time from here to the next one towards this `stretch`."""

    stretch: int

    @property
    def work(self) -> int:
        return 0


@dataclass(eq=False)
class Routine:
    """A whole program. An input or output that is a stack stands as the buffer of its length, a key of `stacks`."""

    inputs: list[Buffer]
    outputs: list[Buffer]
    stacks: dict[Buffer, Buffer]
    body: list[Statement]

    def with_callees(self) -> list[Routine]:
        """Each once, and after all that it calls."""
        ordered: dict[Routine, None] = {}

        def visit(routine: Routine) -> None:
            for statement in walk(routine.body):
                if isinstance(statement, Invoke) and statement.routine not in ordered:
                    visit(statement.routine)
            ordered[routine] = None

        visit(self)
        return list(ordered)


class Machine(NamedTuple):
    """All that the passes know of the target."""

    vector_bytes: int
    registers: int
    threads: int
