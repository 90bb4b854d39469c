"""Loads and stores in one function, for one slot or for a vector of them.

An address is affine in the slot wherever the index is, so it is one scalar access, one vector access
or, failing both, one access per slot. Values are remembered between branches, so a small array that is
written and read in straight-line code never reaches memory.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from pullback.backends.cpu.builder import Function, Register, type_suffix
from pullback.backends.cpu.formats import Formats, memory_kind, register_kind
from pullback.backends.cpu.shuffles import picked, rows_of, transposed
from pullback.compiler.ir import Assign, Buffer, For, Routine, Statement, users_of, walk
from pullback.compiler.loops.vectorise import INTERLEAVED, power_of_two_below
from pullback.core.types import INDEX

_CACHE_LINE = 64
_UNCACHED_BYTES = 24 << 20
_LONG_RUN_BYTES = 1 << 16


@dataclass(slots=True)
class Position:
    """`constant + step * slot`, plus multiples of i64 scalars and vectors."""

    constant: int = 0
    step: int = 0
    terms: list[tuple[Register, int]] = field(default_factory=list)

    def add(self, other: Position, factor: int) -> None:
        if factor:
            self.constant += factor * other.constant
            self.step += factor * other.step
            for value, n in other.terms:
                self.terms.append((value, factor * n))

    @property
    def scattered(self) -> bool:
        return bool(self.terms) and any(value.width > 1 for value, _ in self.terms)

    @property
    def uniform(self) -> bool:
        return not (self.step or self.scattered)

    @property
    def family(self) -> Hashable:
        """The same for positions that differ only by a constant. Those of different families might overlap."""
        return self.step, *[(value.ref, n) for value, n in self.terms]


def position_of(value: Register) -> Position:
    return Position(terms=[(value, 1)]) if value.number is None else Position(int(value.number))


def slot_numbers(f: Function, kind: str, width: int, step: int = 1) -> Register:
    return Register(f, kind, width, "<" + ", ".join(f"{kind} {slot * step}" for slot in range(width)) + ">")


def past_the_caches(routine: Routine) -> set[Buffer]:
    """The large outputs that are written once and never read. A plain store would first fetch what it overwrites.

    A cache line that gets both kinds of store is many times slower, so a vector loop must write whole lines, or so
    many that its ends do not matter.
    """
    large = {buffer for buffer in routine.outputs if buffer.role == "output" and buffer.bytes >= _UNCACHED_BYTES}
    if not large:
        return set()
    users, found = users_of(routine.body), set()
    for loop in walk(routine.body):
        if not (isinstance(loop, For) and loop.slot):
            continue
        for store in walk(loop.body):
            if isinstance(store, Assign) and (buffer := store.target.buffer) in large:
                run = loop.extent * buffer.dtype.itemsize
                is_only_use = users[buffer] == {store} and not store.combine and not store.rereads
                if is_only_use and (run % _CACHE_LINE == 0 or run >= _LONG_RUN_BYTES):
                    found.add(buffer)
    return found


class Memory:
    def __init__(
        self, f: Function, formats: Formats, locate: Callable[[Buffer], Register | None], uncached: Collection[Buffer]
    ) -> None:
        """`locate` gives a buffer's address, or None to have it on the call stack. See `past_the_caches`."""
        self.f, self.formats, self._locate, self._uncached = f, formats, locate, uncached
        self.needs_fence = False  # before another thread may read what this function has stored
        self.width = 1
        self.active: Register | None = None  # if set, only these slots touch memory; there is at least one
        self._known: dict[Buffer, tuple[Hashable, dict[int, Register]]] = {}
        self._local: dict[Buffer, Register] = {}
        self._unread: dict[Buffer, list[int]] = {}  # the stores to local buffers that nothing has loaded yet
        self.held: dict[Buffer, list[tuple[Position, Register]]] | None = None  # if set, stores wait here
        self.stale = False  # whether a load may have missed a store that was held

    def forget(self) -> None:
        """Call wherever control flow splits or joins, or memory changes unseen."""
        self._known.clear()

    @contextmanager
    def apart(self, statements: Sequence[Statement]) -> Iterator[None]:
        """For a block that runs any number of times. Only the local indices that it leaves alone stay known."""
        kept = {b: known for b, known in self._known.items() if b.dtype == INDEX and b.width == 1 and b in self._local}
        for access in (access for statement in walk(statements) for access in statement.stores) if kept else ():
            kept.pop(access.buffer, None)
        kept = {b: known for b, known in kept.items() if known[0] == (0,)}
        self._known = {buffer: (family, dict(values)) for buffer, (family, values) in kept.items()}
        yield
        self._known = kept

    def among_active(self, mask: Register) -> Register:
        return mask if self.active is None else self.f.select(self.active, mask, 0)

    def finish(self) -> None:
        self.f.erase(mark for marks in self._unread.values() for mark in marks)

    def base(self, buffer: Buffer, reading: bool = True) -> Register:
        if buffer not in self._local:
            if pointer := self._locate(buffer):
                return pointer
            self._local[buffer] = self.f.alloca(memory_kind(buffer.dtype), buffer.size, 64 if buffer.bytes >= 64 else 8)
            self._unread[buffer] = []
        if reading:
            self._unread.pop(buffer, None)
        return self._local[buffer]

    def _sum(self, terms: Sequence[tuple[Register, int]], constant: int = 0) -> Register:
        total = None
        for value, n in sorted(terms, key=lambda term: term[0].width):
            term = value if n == 1 else self.f.binary("mul nsw", value, n)
            total = term if total is None else self.f.binary("add nsw", total, term)
        if total is None:
            return self.f.constant("i64", constant)
        return self.f.binary("add nsw", total, constant) if constant else total

    def value(self, position: Position) -> Register:
        total = self._sum(position.terms, position.constant)
        return total + slot_numbers(self.f, "i64", self.width, position.step) if position.step else total

    def pointer(self, buffer: Buffer, at: Position, reading: bool = True) -> Register:
        """The address for the first slot, ignoring vector terms."""
        kind = memory_kind(buffer.dtype)
        f, terms = self.f, [term for term in at.terms if term[0].width == 1]
        fixed = [term for term in terms if f.is_invariant(term[0])]
        if 0 < len(fixed) < len(terms):
            # LLVM reduces the strength of a loop's addresses by trying every way to regroup their terms.
            with f.before_loop():
                start = f.opaque(self._sum(fixed))
            terms = [(start, 1), *(term for term in terms if not f.is_invariant(term[0]))]
        return f.offset(f.offset(self.base(buffer, reading), kind, self._sum(terms)), kind, at.constant)

    def _beside(self, buffer: Buffer, at: Position, distance: int, reading: bool = True) -> Register:
        return self.f.offset(self.pointer(buffer, at, reading), memory_kind(buffer.dtype), distance)

    def _slot_pointers(self, buffer: Buffer, at: Position, reading: bool) -> list[Register]:
        f, kind, first = self.f, memory_kind(buffer.dtype), self.pointer(buffer, at, reading)
        if not at.scattered:
            return [f.offset(first, kind, slot * at.step) for slot in range(self.width)]
        offsets = self.value(Position(0, at.step, [term for term in at.terms if term[0].width > 1]))
        return [f.offset(first, kind, f.extract(offsets, slot)) for slot in range(self.width)]

    def _reversed(self, vector: Register) -> Register:
        return self.f.shuffle(vector, range(vector.width)[::-1])

    def _remembered(self, buffer: Buffer, at: Position) -> dict[int, Register]:
        """The known values at the addresses of one family."""
        family = at.family
        if buffer not in self._known or self._known[buffer][0] != family:
            self._known[buffer] = family, {}
        return self._known[buffer][1]

    def load(self, buffer: Buffer, at: Position) -> Register:
        f, kind = self.f, memory_kind(buffer.dtype)
        if buffer.role == "constant" and not (at.terms or at.step):
            return f.constant(register_kind(buffer.dtype), buffer.value.flat[at.constant])
        known = self._remembered(buffer, at)
        if at.constant not in known:
            if self.held and (stores := self.held.get(buffer)):
                self.stale |= at.scattered or any(s.family != at.family or s.constant == at.constant for s, _ in stores)
            if at.uniform:
                bits = f.load(self.pointer(buffer, at), kind)
            elif self.active and (buffer.width == 1 or at.scattered):
                bits = self._load_masked(buffer, at, self.active)
            elif self._is_interleaved(at):
                reach = (self.width - 1) * at.step + 1
                starts = [min(first, reach - self.width) for first in range(0, reach, self.width)]
                vectors = [f.load(self._beside(buffer, at, first), kind, self.width) for first in starts]
                sources = [(n // self.width, n - starts[n // self.width]) for n in range(0, reach, at.step)]
                bits = picked(vectors, sources)
            elif at.scattered or abs(at.step) != 1:
                bits = f.pack([f.load(pointer, kind) for pointer in self._slot_pointers(buffer, at, True)])
            elif at.step == 1:
                bits = f.load(self.pointer(buffer, at), kind, self.width)
            else:
                bits = self._reversed(f.load(self._beside(buffer, at, 1 - self.width), kind, self.width))
            known[at.constant] = self.formats.loaded(bits, buffer.dtype)
        return known[at.constant]

    def _pointers(self, buffer: Buffer, at: Position) -> Register:
        """A vector of the slots' addresses."""
        text = f"getelementptr {memory_kind(buffer.dtype)}, {self.base(buffer)}, {self.value(at)}"
        return self.f.pure("ptr", self.width, text)

    def _load_masked(self, buffer: Buffer, at: Position, mask: Register) -> Register:
        """The bits, which are zero outside the mask."""
        f, kind, width = self.f, memory_kind(buffer.dtype), self.width
        if at.step == 1 and not at.scattered:
            symbol, where = f"llvm.masked.load.{type_suffix(kind, width)}.p0", self.pointer(buffer, at)
        else:
            symbol, where = f"llvm.masked.gather.{type_suffix(kind, width)}.v{width}p0", self._pointers(buffer, at)
        return f.call(symbol, kind, width, [where, mask, f.constant(kind, 0, width)])

    def _store_masked(self, buffer: Buffer, at: Position, bits: Register, mask: Register) -> None:
        f, suffix = self.f, type_suffix(bits.kind, self.width)
        if at.step != 1 or at.scattered:
            f.call(f"llvm.masked.scatter.{suffix}.v{self.width}p0", "void", 1, [bits, self._pointers(buffer, at), mask])
        elif buffer.width > 1:  # plain accesses let it stay in registers
            pointer = self.pointer(buffer, at)
            f.store(pointer, f.select(mask, bits, f.load(pointer, bits.kind, self.width)))
        else:
            f.call(f"llvm.masked.store.{suffix}.p0", "void", 1, [bits, self.pointer(buffer, at), mask])

    def _is_interleaved(self, at: Position) -> bool:
        return 1 < at.step <= min(INTERLEAVED, self.width // 2) and not at.scattered

    def preload(self, buffer: Buffer, at: Position, count: int) -> None:
        """Loads `count` neighbouring elements for each slot as a block, if the slots are far apart."""
        far = at.scattered or (abs(at.step) > 1 and not self._is_interleaved(at))
        if not far or self.active or at.constant in self._remembered(buffer, at) or buffer in (self.held or ()):
            return
        f, kind = self.f, memory_kind(buffer.dtype)
        known, pointers = self._remembered(buffer, at), self._slot_pointers(buffer, at, True)
        for first, length in self._blocks(count):
            columns = transposed([f.load(f.offset(pointer, kind, first), kind, length) for pointer in pointers])
            for offset, bits in enumerate(columns, at.constant + first):
                known.setdefault(offset, self.formats.loaded(bits, buffer.dtype))

    def load_within(self, buffer: Buffer, at: Position, bounds: Sequence[tuple[Position, int]]) -> Register:
        """Zero in the slots where a position is outside its range."""
        f, mask = self.f, None
        zero = f.constant(register_kind(buffer.dtype), 0)
        for position, size in bounds:
            if position.terms or position.step:
                inside = self._inside(position, size)
                mask = inside if mask is None else mask & inside
            elif not 0 <= position.constant < size:
                return zero
        if mask is None:
            return self.load(buffer, at)
        if at.step == 1 and not at.scattered and mask.width > 1:
            self.stale |= buffer in (self.held or ())
            return self.formats.loaded(self._load_masked(buffer, at, self.among_active(mask)), buffer.dtype)
        if mask.width == 1 and at.step >= 0 and not at.scattered:
            safe = Position(0, at.step, [(f.select(mask, self._sum(at.terms, at.constant), 0), 1)])
        else:
            safe = position_of(f.select(mask, self.value(at), 0))
        return f.select(mask, self.load(buffer, safe), zero)

    def _inside(self, position: Position, size: int) -> Register:
        f = self.f
        if position.step != 1 or position.scattered or size > 2**30:
            return f.compare("ult", self.value(position), size)
        start = self._sum(position.terms, position.constant)
        first = f.intrinsic("smin", f.intrinsic("smax", start, -self.width), size)
        return f.compare("ult", f.cast("trunc", first, "i32") + slot_numbers(f, "i32", self.width), size)

    def store(self, buffer: Buffer, at: Position, value: Register) -> None:
        f, known = self.f, self._remembered(buffer, at)
        if at.scattered:
            known.clear()
        else:
            for slot in range(1 - self.width, self.width) if at.step and buffer.width == 1 else ():
                known.pop(at.constant + slot * at.step, None)  # a vector that overlaps this one
            known[at.constant] = value
        if self.held is not None:
            self.held.setdefault(buffer, []).append((at, value))
            return
        bits = self.formats.storable(value, buffer.dtype)
        if self.active and not at.uniform:
            self._store_masked(buffer, at, f.splat(bits, self.width), self.active)
            return
        if self._is_interleaved(at):
            self._store_spaced(self.pointer(buffer, at), at.step, f.splat(bits, self.width))
            return
        if buffer in self._uncached and at.step == 1 and not at.scattered:
            self._store_uncached(
                self.pointer(buffer, at), f.splat(bits, self.width), self.width * buffer.dtype.itemsize
            )
            return
        if at.uniform:
            stores = [(self.pointer(buffer, at, False), bits)]
        elif at.scattered or abs(at.step) != 1:
            pointers = self._slot_pointers(buffer, at, False)
            stores = [(pointer, f.extract(bits, slot)) for slot, pointer in enumerate(pointers)]
        elif at.step == 1:
            stores = [(self.pointer(buffer, at, False), f.splat(bits, self.width))]
        else:
            stores = [(self._beside(buffer, at, 1 - self.width, False), self._reversed(f.splat(bits, self.width)))]
        for pointer, part in stores:
            self._unread.get(buffer, []).append(f.mark())
            f.store(pointer, part)

    def _store_uncached(self, pointer: Register, bits: Register, size: int) -> None:
        f, self.needs_fence, alignment = self.f, True, min(size, _CACHE_LINE)
        streaming = f"store {bits}, {pointer}, align {alignment}, !nontemporal !{{i32 1}}"
        is_aligned = (f.cast("ptrtoint", pointer, "i64") & (alignment - 1)).equals(0)
        f.either(is_aligned, lambda: f.effect(streaming), lambda: f.store(pointer, bits))

    def _store_spaced(self, pointer: Register, step: int, bits: Register) -> None:
        f, width = self.f, self.width
        for first in range(0, step * width, width):
            places = range(first, first + width)
            mask = Register(f, "i1", width, "<" + ", ".join(f"i1 {int(n % step == 0)}" for n in places) + ">")
            arguments = [f.shuffle(bits, [n // step for n in places]), f.offset(pointer, bits.kind, first), mask]
            f.call(f"llvm.masked.store.{type_suffix(bits.kind, width)}.p0", "void", 1, arguments)

    def store_all(self, buffer: Buffer, stores: Sequence[tuple[Position, Register]]) -> None:
        """Strided stores at different positions. Those at neighbouring ones go to memory together."""
        runs: list[tuple[Position, list[Register]]] = []
        for at, value in sorted(stores, key=lambda store: store[0].constant):
            first, values = runs[-1] if runs else (at, [])
            if values and (at.family, at.constant) == (first.family, first.constant + len(values)):
                values.append(value)
            else:
                runs.append((at, [value]))
        for at, values in runs:
            self._store_run(buffer, at, [self.f.splat(value, self.width) for value in values])

    def _store_run(self, buffer: Buffer, at: Position, values: Sequence[Register]) -> None:
        width, count = self.width, len(values)
        if count == 1 or count > at.step or self.held is not None or self.active:
            for n, value in enumerate(values):
                self.store(buffer, Position(at.constant + n, at.step, at.terms), value)
            return
        if count == at.step and self._is_interleaved(at):
            for first in range(0, count * width, width):
                whole = picked(values, [(n % count, n // count) for n in range(first, first + width)])
                self.store(buffer, Position(at.constant + first, 1, at.terms), whole)
        else:
            columns = [self.formats.storable(x, buffer.dtype) for x in values]
            pointers = self._slot_pointers(buffer, at, True)
            for first, length in self._blocks(count):
                for pointer, row in zip(pointers, rows_of(columns[first : first + length]), strict=True):
                    self.f.store(self.f.offset(pointer, row.kind, first), row)
        self._known.pop(buffer, None)

    def _blocks(self, count: int) -> list[tuple[int, int]]:
        """The starts and lengths, which are powers of two, of blocks that cover `count` elements and may overlap."""
        blocks, done = [], 0
        while done < count:
            length = min(self.width, power_of_two_below(count), power_of_two_below(2 * (count - done) - 1))
            blocks.append((min(done, count - length), length))
            done += length
        return blocks


def global_constant(f: Function, name: str, buffer: Buffer) -> Register:
    data = buffer.value.tobytes()
    text = "\\" + data.hex("\\")
    f.module.symbols[name] = f'@{name} = private unnamed_addr constant [{len(data)} x i8] c"{text}", align 64'
    return Register(f, "ptr", 1, f"@{name}")
