"""`Recipe`: the value of an array with a run-time length, as a function from indices to the element.

Nothing is computed until a loop over the true lengths asks for elements. A varying axis gets that loop's counter as its
index, and a fixed axis all its positions at once, so the elements come in blocks and the indices broadcast together.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from pullback.core.errors import error, user_place
from pullback.core.lengths import Varying, needs_fixed_shape
from pullback.core.primitive import Params, Primitive, Work
from pullback.core.trace import Trace, Tracer, thread
from pullback.core.types import INDEX, DType, Shape, Type, Value
from pullback.lengths.bounds import Integer, as_value, bounds, checked, fixed_if_proved, identity, plus, same
from pullback.primitives import elementwise as ops
from pullback.primitives.checks import Refusal
from pullback.primitives.indexing import gather, proven_index, scatter_set
from pullback.primitives.shape import broadcast_to, full, iota, reshape_to, storable
from pullback.transforms.control_flow.loop import run_loop, stack_length
from pullback.transforms.control_flow.ragged import note_buffer
from pullback.transforms.control_flow.stacks import entries_at

Indices: TypeAlias = Sequence[Value]
Lengths: TypeAlias = Sequence[Integer]

ZERO = np.int64(0)
_MAX_DEPTH = 100  # a recipe that is nested deeper is stored
_LARGE = 256  # elements of a buffer
_UNBOUNDED = 2**29  # a bound this high comes from a dtype, and not from the program
_MISMATCH = Refusal(
    ValueError,
    "operands could not be broadcast together: their lengths, known only at run time, differ",
    "From the last axis back, lengths must match or be 1.",
)


class Read(NamedTuple):
    """An ordinary value that a recipe takes elements from. An assignment to that value must know which."""

    table: Value
    picks: Any = None  # the slices of it, if they are known: see `indexing.Pick`
    aligned: bool = False  # whether each element of the recipe needs only the same element of those slices


class Stream(NamedTuple):
    """A stack with a block of elements for each position on a varying axis. Only a loop along that axis can read it."""

    stack: Value
    length: Value


class Visit:
    """What is at hand in one loop body."""

    def __init__(self, outer: Visit | None = None) -> None:
        # By the id of a recipe or stream and the identities of its indices, which each item keeps alive.
        self.elements: dict[tuple[Hashable, ...], tuple[Value, Indices]] = dict(outer.elements) if outer else {}
        # By id, a table's stand-in while it is being assigned to.
        self.tables: dict[int, Value] = dict(outer.tables) if outer else {}


Element: TypeAlias = Callable[[Indices, Visit], Value]


class _Elementwise(Trace):
    """Stands above all other traces, and turns elementwise primitives into recipes."""

    def __init__(self) -> None:
        super().__init__("a run-time length")
        self.level = math.inf

    def process(self, primitive: Primitive, args: Sequence[Value], params: Params) -> Any:
        if primitive.work is not Work.ELEMENTWISE or primitive.multiple:
            raise needs_fixed_shape()
        dtype = primitive.infer(*(Type((), x.dtype) for x in args), **params).dtype

        def apply(*blocks: Value) -> Value:
            if not isinstance(primitive, ops.Elementwise):  # only that kind broadcasts
                blocks = tuple(broadcast_to(x, block_shape(blocks)) for x in blocks)
            return primitive(*blocks, **params)

        return by_element(apply, args, dtype)


_TRACE = _Elementwise()


class Recipe(Varying):
    """`element(indices, visit)` gives a value that broadcasts to the shape of the indices, which are in range.

    It may ask the `sources` for elements. It is `aligned` if it asks only at the same indices.
    """

    __slots__ = ("base", "buffer", "costly", "depth", "element", "place", "reads", "selected", "streams")

    def __init__(
        self, lengths: Lengths, dtype: DType, element: Element, sources: Sequence[Recipe] = (), aligned: bool = False
    ) -> None:
        self.trace, self.stacked, self.dtype = _TRACE, False, dtype
        self.lengths, self.element, self.place = tuple(lengths), element, thread.place or user_place()
        reads = {(id(read.table), id(read.picks), read.aligned): read for x in sources for read in x.reads}
        self.reads: list[Read] = [read._replace(aligned=aligned and read.aligned) for read in reads.values()]
        self.streams: list[Stream] = streams_of(sources)
        self.depth: int = max((x.depth for x in sources), default=0) + aligned
        self.costly: bool = any(x.costly for x in sources)  # whether an element takes a loop
        self.base: Any = None  # the handle that it is a slice of, which must be told of a write that it misses
        self.buffer: Value = None  # an ordinary value whose leading corner this is, if there is one
        self.selected: tuple[Value, Value] | None = None  # `x` and `mask`, if this is `x[mask]` and they are ordinary

    def at(self, indices: Indices, visit: Visit) -> Value:
        key = (id(self), *map(identity, indices))
        if key not in visit.elements:
            place, thread.place = thread.place, self.place
            try:
                visit.elements[key] = self.element(indices, visit), (self, *indices)
            finally:
                thread.place = place
        return visit.elements[key][0]

    def reindexed(self, lengths: Lengths, mapping: Callable[[Indices], Indices], aligned: bool = False) -> Recipe:
        """The recipe whose element at `indices` is this one's at `mapping(indices)`."""
        return Recipe(lengths, self.dtype, lambda indices, visit: self.at(mapping(indices), visit), [self], aligned)


def streams_of(recipes: Iterable[Recipe]) -> list[Stream]:
    return list({id(stream): stream for x in recipes for stream in x.streams}.values())


def is_fixed(length: Integer) -> bool:
    return type(length) is int


def varying_axes(lengths: Lengths) -> list[int]:
    return [axis for axis, n in enumerate(lengths) if not is_fixed(n)]


def block_shape(indices: Iterable[Value | None]) -> Shape:
    return np.broadcast_shapes(*(index.shape for index in indices if index is not None))


def _addresses(table: Value, indices: Indices) -> list[Value]:
    shape = block_shape(indices)
    safe = (proven_index(i, size=n) if isinstance(i, Tracer) else i for i, n in zip(indices, table.shape, strict=True))
    return [broadcast_to(index, shape) for index in safe]


def load(table: Value, indices: Indices) -> Value:
    if 0 in table.shape:
        return table.dtype.type(0)
    return gather(table, *_addresses(table, indices)) if indices else table


def store(table: Value, indices: Indices, block: Value, scatter: Primitive = scatter_set, **params: Any) -> Value:
    if 0 in table.shape:
        return table
    return scatter(table, broadcast_to(block, block_shape(indices)), *_addresses(table, indices), **params)


def lift(x: Value, lengths: Lengths | None = None) -> Recipe:
    """Any value as a recipe; with `lengths`, the leading corner of an ordinary one."""
    if isinstance(x, Recipe):
        return x
    element = lambda indices, visit: load(visit.tables.get(id(x), x), indices)
    recipe = Recipe(x.shape if lengths is None else lengths, x.dtype, element)
    recipe.reads, recipe.buffer = [Read(x)], x
    return recipe


def grid(lengths: Lengths, rank: int = 0) -> tuple[list[Value | None], Shape]:
    """Indices for the fixed axes, None for the others, and the block's shape. `rank` axes of length 1 follow it."""
    shape = tuple(n for n in lengths if is_fixed(n))
    lines = (reshape_to(iota(count=n), (n,) + (1,) * (len(shape) - 1 - k + rank)) for k, n in enumerate(shape))
    return [next(lines) if is_fixed(n) else None for n in lengths], shape


Body: TypeAlias = Callable[[Indices, list[Value], Visit], list[Value]]


def sweep(
    lengths: Lengths,
    indices: Sequence[Value | None],
    streams: Sequence[Stream],
    body: Body,
    carry: Sequence[Value] = (),
    visit: Visit | None = None,
) -> list[Value]:
    """Runs `body(indices, carry, visit)` in a loop for each index that is None, and gives the last carry.

    The body gives the next carry. Inside a single loop it may add further values, whose stacks follow the carry.
    """
    axis = next((axis for axis, index in enumerate(indices) if index is None), None)
    if axis is None:
        return body(indices, list(carry), visit or Visit())
    along = [stream for stream in streams if same(stream.length, lengths[axis])]

    def step(counter: Value, state: list[Value], entries: list[Value]) -> tuple[Value, list[Value], list[Value]]:
        inner = Visit(visit)
        for stream, entry in zip(along, entries, strict=True):
            inner.elements[id(stream), identity(counter)] = entry, [counter]
        results = sweep(lengths, [*indices[:axis], counter, *indices[axis + 1 :]], streams, body, state, inner)
        return np.True_, results[: len(state)], results[len(state) :]

    _, final, stacks = run_loop(step, as_value(lengths[axis]), carry, [stream.stack for stream in along], None)
    return [*final, *stacks]


def finished(x: Recipe) -> Value:
    """What a handle holds: an ordinary value if no length varies."""
    if varying_axes(x.lengths):
        return stored(x) if x.depth > _MAX_DEPTH else x
    indices, shape = grid(x.lengths)
    return broadcast_to(x.at(indices, Visit()), shape)


def capacity(lengths: Lengths) -> Shape | None:
    """A shape that holds any array of these lengths, if they have bounds."""
    shape = tuple(max(bounds(n)[1], 0) for n in lengths)
    return None if any(shape[axis] >= _UNBOUNDED for axis in varying_axes(lengths)) else shape


def _unbounded() -> Exception:
    return error(
        TypeError,
        "this array must be stored, but its length is a traced value with no known bound",
        "Give the length a bound, as in pb.minimum(n, 1000), or name its argument in jit's static_argnums.",
    )


def bounded(lengths: Lengths) -> Shape:
    """The `capacity`, which there must be."""
    if (shape := capacity(lengths)) is None:
        raise _unbounded()
    return shape


def buffered(x: Recipe, shape: Shape | None = None) -> Value:
    """An ordinary value with `x` in its leading corner, by default as small as the bounds allow."""
    shape = shape or bounded(x.lengths)
    if x.buffer is not None and x.buffer.shape == shape:
        return x.buffer
    for axis in varying_axes(x.lengths) if math.prod(shape) > _LARGE else ():
        note_buffer(x.lengths[axis])
    return written_into(full(storable(shape, x.dtype), 0, x.dtype), x)


def written_into(table: Value, x: Recipe) -> Value:
    """The table with `x` in its leading corner."""

    def write(indices: Indices, carry: list[Value], visit: Visit) -> list[Value]:
        return [store(carry[0], indices, x.at(indices, visit), unique=True)]

    return sweep(x.lengths, grid(x.lengths)[0], x.streams, write, [table])[0]


def streamed(stack: Value, lengths: Lengths, table: Value = None) -> Recipe:
    """The array, with one varying axis, whose blocks are in the stack.

    A loop along that axis reads the stack, at the cost of the true length, and one position is found by such a loop.
    Any other use reads a buffer of the capacity, which a staged program drops if there is no such use. Without a
    capacity it reads the `table`, a stack that begins with the same blocks and is never empty. In reverse mode each
    such read costs the whole length.
    """
    (axis,) = varying_axes(lengths)
    stream, buffer, staging = Stream(stack, lengths[axis]), None, thread.staging

    def element(indices: Indices, visit: Visit) -> Value:
        if entry := visit.elements.get((id(stream), identity(indices[axis]))):
            return load(entry[0], [*indices[:axis], *indices[axis + 1 :]])
        if buffer is None and table is not None:
            last, shape = stack_length(table)[0] - 1, indices[axis].shape
            positions = reshape_to(ops.maximum(ops.minimum(indices[axis], last), 0), (math.prod(shape),))
            numbers = np.arange(math.prod(shape), dtype=INDEX).reshape(shape)
            return load(entries_at(table, positions), [numbers, *indices[:axis], *indices[axis + 1 :]])
        if thread.staging is staging and math.prod(indices[axis].shape) == 1:  # in a loop, a search would be repeated

            def keep(at: Indices, found: list[Value], visit: Visit) -> list[Value]:
                return [ops.where(ops.equal(at[axis], indices[axis]), element(at, visit), found[0])]

            start = full(block_shape(indices), 0, stack.dtype)
            return sweep(lengths, [*indices[:axis], None, *indices[axis + 1 :]], [stream], keep, [start])[0]
        if buffer is None:
            raise _unbounded()
        return load(buffer, indices)

    recipe = Recipe(lengths, stack.dtype, element)
    recipe.streams = [stream]
    if capacity(lengths) is not None:
        buffer = recipe.buffer = buffered(recipe)
    return recipe


def stored(x: Recipe) -> Recipe:
    """The same array, computed here and once, so that it reads nothing later."""
    count = len(varying_axes(x.lengths))
    if count == 1:
        indices, shape = grid(x.lengths)
        entry: Body = lambda indices, _, visit: [broadcast_to(x.at(indices, visit), shape)]
        return streamed(sweep(x.lengths, indices, x.streams, entry)[0], x.lengths)
    return lift(buffered(x), x.lengths) if count else lift(finished(x))


def shifting(x: Recipe, window: bool = False) -> Recipe:
    """`x`, fit to be read at other indices. Each such read may double the work, so a chain of them is cut short.

    A chain of windows may be longer, as their indices are often equal, and then share an element.
    """
    if x.costly or (x.depth > _MAX_DEPTH // 2 and capacity(x.lengths)):
        return stored(x)
    shifted = x.reindexed(x.lengths, lambda indices: indices)
    shifted.depth += _MAX_DEPTH // (25 if window else 5) * (x.depth > 0)
    return shifted


def fitted(x: Recipe, lengths: Lengths, refusal: Refusal = _MISMATCH, stretch: bool = True) -> Recipe:
    """`x` broadcast to `lengths`. Unless it may `stretch`, even an axis of length 1 must match."""
    extra = len(lengths) - x.ndim
    result, strides, offsets = list(lengths), [], {}
    for axis, own in enumerate(x.lengths, extra):
        wanted, stride = lengths[axis] if axis >= 0 else 1, 1
        if is_fixed(own) and own == 1 and stretch and not (axis >= 0 and same(own, wanted)):
            stride = 0
        elif is_fixed(own) and is_fixed(wanted):
            if own != wanted:
                raise error(refusal.kind, f"an axis of length {own} meets one of length {wanted}", refusal.remedy)
        elif not same(own, wanted):
            holds = ops.equal(as_value(own), as_value(wanted))
            if stretch and bounds(own)[0] <= 1:
                stride = ops.cast(ops.not_equal(own, 1), INDEX)
                holds = ops.bitwise_or(holds, ops.equal(own, 1))
            if is_fixed(stride):  # a later step may put an equal length in place of this one, so elements check too
                offsets[axis - extra] = checked(0, holds, refusal)
            else:
                stride = checked(stride, holds, refusal)
            if not is_fixed(wanted):
                result[axis] = checked(wanted, holds, refusal)
        strides.append(stride)

    def mapping(indices: Indices) -> Indices:
        own = [ZERO] * -extra + list(indices[max(extra, 0) :])
        own = [(i if n else ZERO) if is_fixed(n) else i * n for i, n in zip(own, strides, strict=True)]
        return [plus(i, offsets.get(axis, 0)) for axis, i in enumerate(own)]

    aligned = extra == 0 and all(is_fixed(n) and n == 1 for n in strides)
    if aligned and not offsets and all(a is b for a, b in zip(result, x.lengths, strict=True)):
        return x
    return (stored(x) if x.costly and not aligned else x).reindexed(result, mapping, aligned)


def by_element(function: Callable[..., Value], args: Sequence[Value], dtype: DType) -> Value:
    """The array whose blocks `function` makes from those of the arguments."""
    operands = broadcast_together([lift(x) for x in args])
    element: Element = lambda indices, visit: function(*(x.at(indices, visit) for x in operands))
    return finished(Recipe(operands[-1].lengths, dtype, element, operands, aligned=True))


def _joint(a: Integer, b: Integer) -> Integer:
    """The length that two broadcast to, if they do."""
    for own, other in ((a, b), (b, a)):
        if is_fixed(own):
            return other if own == 1 else own
    return a if same(a, b) else fixed_if_proved(ops.where(ops.equal(a, 1), b, a))


def broadcast_together(recipes: Sequence[Recipe], refusal: Refusal = _MISMATCH) -> list[Recipe]:
    """The lengths of the last one carry all the checks."""
    lengths: list[Integer] = [1] * max(x.ndim for x in recipes)
    for x in recipes:
        for axis, n in enumerate(x.lengths, len(lengths) - x.ndim):
            lengths[axis] = _joint(lengths[axis], n)
    results: list[Recipe] = []
    for x in recipes:
        results.append(fitted(x, results[-1].lengths if results else lengths, refusal))
    return results
