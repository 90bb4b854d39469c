"""Writes a routine as an LLVM module: one entry function with the user's loops, and a function per kernel."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

from pullback.backends.cpu import speculation
from pullback.backends.cpu.addressing import (
    Memory,
    Position,
    global_constant,
    past_the_caches,
    position_of,
    slot_numbers,
)
from pullback.backends.cpu.builder import Function, Module, Register
from pullback.backends.cpu.expressions import Evaluator
from pullback.backends.cpu.formats import Formats
from pullback.compiler import ir
from pullback.compiler.ir import Axis, Buffer, Failure, Routine, Statement, indices_in, users_of, walk
from pullback.compiler.loops.memory import aligned, is_kernel, plan_memory, private_buffers
from pullback.compiler.loops.twins import are_twins
from pullback.core.types import BOOL

ENTRY = "entry"

_INLINE_CONSTANT_BYTES = 4096  # larger constants are passed to each call
_FRAME_BYTES = 16384  # a larger private buffer goes not on the call stack but to its thread's scratch space
_POLL_WORK = 1_000_000  # simple operations between looks for Ctrl-C
_LONG_WORK = 10**10  # a kernel with this much work takes seconds, and looks for Ctrl-C as it runs
_TWINS_TRIED = 4  # of the kernels that look like a new one, which keeps compile time linear
_LAUNCH_WORK = 20
_NEGLIGIBLE = 20_000  # times less work than the kernels have, which may do hundreds of operations in the time of one
_PEEL_WORK = 60  # a shorter vector loop gets a second copy of its body for the overlapping last vector


def _only_launches(routine: Routine) -> bool:
    """Whether the code outside the kernels runs once and takes no time beside them, so is not worth optimising."""
    outside = inside = 0
    for statement in routine.body:
        for s in statement.body if isinstance(statement, ir.Segment) else [statement]:
            if isinstance(s, (ir.Repeat, ir.If, ir.Invoke)):
                return False
            if is_kernel(s):
                outside, inside = outside + _LAUNCH_WORK, inside + s.work
            elif not isinstance(s, ir.Call):
                outside += s.work
    return outside * _NEGLIGIBLE < inside


class _Frame:
    """What the function of one routine takes: a table of its `constants`, inputs, outputs and arena.

    The arenas of the routines that it calls lie at the end of its own, and the threads' scratch space follows them all.
    """

    def __init__(self, routine: Routine, frames: Mapping[Routine, _Frame]) -> None:
        callees = [frames[s.routine] for s in walk(routine.body) if isinstance(s, ir.Invoke)]
        self.plan, used = plan_memory(routine.body), list(users_of(routine.body))
        self.arena_bytes: int = self.plan.arena_bytes + max((callee.arena_bytes for callee in callees), default=0)
        own = [b for b in used if b.role == "constant" and b.bytes > _INLINE_CONSTANT_BYTES]
        self.constants: list[Buffer] = list(dict.fromkeys([*own, *(b for c in callees for b in c.constants)]))
        self.stacks = [b for b in dict.fromkeys([*used, *routine.stacks.values()]) if b.role == "stack"]
        self.numbers = {b: n for n, b in enumerate([*self.constants, *routine.inputs, *routine.outputs])}
        self.symbol = ENTRY


class Emitted:
    """A module, and what a call of it needs. The entry takes the `constants`, inputs, outputs and arena."""

    def __init__(self, routine: Routine, native_half: bool) -> None:
        self.routine, self.module, self.formats = routine, Module(), Formats(native_half)
        self.uncached = past_the_caches(routine)
        self.only_launches = _only_launches(routine)
        self.outer_attributes = "noinline optnone" if self.only_launches else "noinline"
        self.frames: dict[Routine, _Frame] = {}
        self.stacks: dict[Buffer, int] = {}
        self.routines: set[str] = set()  # those of libraries
        self.callbacks: list[ir.Callback] = []
        self.failures: list[Failure] = []
        self.worker_bytes = 0
        self.scratch_used = 0
        self._kernels: dict[Hashable, list[tuple[object, _Kernel]]] = {}
        for function in routine.with_callees():
            frame = self.frames[function] = _Frame(function, self.frames)
            self.stacks |= {stack: number for number, stack in enumerate(frame.stacks, len(self.stacks))}
            f = _Entry(self, frame, function).f
            if function is routine:
                f.define(ENTRY, "void", self.outer_attributes, linkage="")
            else:
                frame.symbol = f.define_shared("function")
        self.constants, self.arena_bytes = frame.constants, frame.arena_bytes
        self.module.symbols["worker_bytes"] = f"@worker_bytes = constant i64 {self.worker_bytes}"
        self.module.exported["worker_bytes"] = "@worker_bytes = external constant i64"

    def kernel(self, loop: ir.For, buffers: Sequence[Buffer], axes: Sequence[Axis], repeated: bool) -> _Kernel:
        """Written once for all the loops that differ only in what they are passed."""
        outline = loop.work, repeated, self.scratch_used, *((b.shape, b in self.uncached) for b in buffers)
        similar, parts = self._kernels.setdefault(outline, []), [loop, buffers, axes]
        for theirs, kernel in similar[-_TWINS_TRIED:]:
            if are_twins(parts, theirs):
                self.scratch_used = kernel.scratch_used
                return kernel
        kernel = _Kernel(self, loop, buffers, axes, repeated)
        similar.append((parts, kernel))
        return kernel


class _Body:
    """The statements of one function."""

    def __init__(self, emitted: Emitted) -> None:
        self.emitted, self.f = emitted, Function(emitted.module)
        self.context = self.f.parameter("ptr")
        self.pointers: dict[Buffer, Register] = {}
        self.memory = Memory(self.f, emitted.formats, self.locate, emitted.uncached)
        self.values = Evaluator(self.memory, self._fail)
        self.scratch: Register
        self._budget: Register | None = None

    def locate(self, buffer: Buffer) -> Register | None:
        if buffer not in self.pointers and buffer.role == "constant":
            name = "constant." + hashlib.sha256(buffer.value.tobytes()).hexdigest()[:24]
            self.pointers[buffer] = global_constant(self.f, name, buffer)
        return self.pointers.get(buffer)

    def position(self, axis: Axis) -> Register:
        return self.memory.value(self.values.positions[axis])

    def is_outlined(self, loop: ir.For) -> bool:
        return loop.parallel

    def finish(self) -> None:
        if self.memory.needs_fence:
            self.f.effect("fence seq_cst")
        self.f.effect("ret void")
        self.memory.finish()

    def block(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            if isinstance(statement, ir.Assign):
                self.values.assign(statement)
            elif isinstance(statement, ir.For):
                self._launch(statement) if self.is_outlined(statement) else self.loop(statement)
            elif isinstance(statement, ir.Repeat):
                self._repeat(statement) if statement.width == 1 else self._repeat_in_vectors(statement)
            elif isinstance(statement, ir.If):
                self._branch(statement)
            elif isinstance(statement, ir.Prefetch):
                how = [self.f.constant("i32", n) for n in (0, 3, 1)]  # to read, into every cache, as data
                self.f.call("llvm.prefetch.p0", "void", 1, [self.values.pointer(statement.element), *how])
            elif isinstance(statement, ir.Lap):
                self.f.call("pb_lap", "void", 1, [self.f.constant("i64", statement.stretch)])
            else:
                self.other(statement)

    def other(self, statement: Statement) -> None:
        raise AssertionError(f"a kernel cannot hold {statement}")

    def inner(self, statements: Sequence[Statement], looping: bool = True) -> None:
        """A block that runs any number of times."""
        outer, self.values.looping = self.values.looping, self.values.looping or looping
        with self.memory.apart(statements):
            self.block(statements)
        self.values.looping = outer

    def stop_if(self, condition: Register, report: Callable[[], object] = lambda: None) -> None:
        with self.f.when(condition, rare=True):
            report()
            self.f.effect("ret void")
            self.f.start(self.f.name("unreached"))

    def _stop_if_asked(self) -> None:
        self.stop_if(self.f.impure("i64", 1, f"load atomic i64, {self.context} monotonic, align 8").differs(0))

    def _fail(self, refused: Register, failure: Failure, value: Register) -> None:
        f, site = self.f, self.f.constant("i64", len(self.emitted.failures))
        self.emitted.failures.append(failure)

        def report() -> None:
            culprit = value
            if refused.width > 1:
                bits = f.pure(f"i{refused.width}", 1, f"bitcast {refused} to i{refused.width}")
                first = f.call(f"llvm.cttz.{bits.kind}", bits.kind, 1, [bits, f.constant("i1", 0)], pure=True)
                culprit = f.extract(value, first)
            f.call("pb_fail", "void", 1, [self.context, site, culprit])

        self.stop_if(f.any(refused), report)

    def loop(self, loop: ir.For) -> None:
        f, positions = self.f, self.values.positions
        positions.update(dict.fromkeys(loop.zeroed, Position()))
        width = loop.slot.length if loop.slot else 1
        start, stop = f.constant("i64", 0), f.constant("i64", loop.extent)
        if loop.part:
            chunk, size, chunks = self.position(loop.part[0]), *loop.part[1:]
            start = chunk * size
            stop = f.select(chunk.equals(chunks - 1), stop, start + size)

        def iteration(first: Register, fresh: Register | None = None) -> None:
            position = position_of(first)
            position.step = int(width > 1)
            positions.update(dict.fromkeys(loop.axes, position))
            if not loop.slot:
                self.inner(loop.body) if loop.extent > 1 else self.block(loop.body)
            else:
                positions[loop.slot] = Position(step=1)
                self.memory.width, self.values.fresh, self.values.guarded = width, fresh, guarded
                self.inner(loop.body, looping=loop.extent > width)
                self.memory.width, self.values.fresh = 1, None
            if loop.work > _LONG_WORK and loop.extent > 1:
                self._poll(width * (1 + sum(statement.work for statement in loop.body)))

        def overlapping(position: Register) -> None:
            first = f.intrinsic("smin", position, stop - width)
            fresh = slot_numbers(f, "i32", width) >= f.cast("trunc", position - first, "i32") if guarded else None
            iteration(first, fresh)

        whole = loop.extent // width * width
        guarded = _guarded(loop) if whole < loop.extent else set()
        if loop.extent == width:
            iteration(start)
        elif guarded and loop.work <= _PEEL_WORK * (loop.part[1] if loop.part else loop.extent):
            with f.loop(start, f.intrinsic("smin", stop, whole), width) as position:
                iteration(position)
            with f.when(stop.equals(loop.extent)):
                fresh = slot_numbers(f, "i32", width) >= width - (loop.extent - whole)
                iteration(f.constant("i64", loop.extent - width), fresh)
        else:
            with f.loop(start, stop, width) as position:
                iteration(position) if whole == loop.extent else overlapping(position)

    def _repeat(self, loop: ir.Repeat) -> None:
        f, trips = self.f, self.values.evaluate(loop.trips)
        counted, start = loop.trips.dtype != BOOL, self.values.evaluate(loop.start)
        polls = loop.counter.extent is None or loop.work > 10 * _POLL_WORK
        following = trips if counted else functools.partial(self.values.evaluate, loop.trips)
        with f.when(trips > start if counted else trips), f.loop(start, following) as trip:
            self.values.positions[loop.counter] = position_of(trips - 1 + start - trip if loop.reverse else trip)
            self._speculate(loop.body) if speculation.pays(loop.body) else self.inner(loop.body)
            if polls:
                self._poll(1 + sum(statement.work for statement in loop.body))
        self.memory.forget()

    def _repeat_in_vectors(self, loop: ir.Repeat) -> None:
        f, width = self.f, loop.width
        start, stop = self.values.evaluate(loop.start), self.values.evaluate(loop.trips)

        def vector(first: Register, active: Register | None = None) -> None:
            self.values.positions[loop.counter] = position = position_of(first)
            position.step, self.memory.width, self.memory.active = 1, width, active
            self.inner(loop.body)
            self.memory.width, self.memory.active = 1, None

        def whole_vectors() -> None:
            if count == width:
                vector(start)
                return
            with f.when(start < stop - left), f.loop(start, stop - left, width) as first:
                vector(stop - left - width + start - first if loop.reverse else first)
                if loop.counter.extent is None or loop.work > 10 * _POLL_WORK:
                    self._poll(width + sum(statement.work for statement in loop.body))

        def remainder() -> None:
            if left.number != 0:
                with f.when(left > 0):
                    vector(stop - left, slot_numbers(f, "i32", width) < f.cast("trunc", left, "i32"))

        with f.when(start < stop):
            known = start.number is not None and stop.number is not None
            count = int(stop.number or 0) - int(start.number or 0) if known else None
            left = (stop - start) & (width - 1) if count is None else f.constant("i64", count % width)
            for part in (remainder, whole_vectors) if loop.reverse else (whole_vectors, remainder):
                part()
        self.memory.forget()

    def _branch(self, branch: ir.If) -> None:
        """If the slots of a vector disagree, each side runs for those that take it."""
        f, condition, outer = self.f, self.values.evaluate(branch.condition), self.memory.active
        if condition.width == 1:
            sides = (functools.partial(self.inner, block, False) for block in branch.blocks)
            f.either(condition, *sides, rare=branch.rare)
            return
        masks = [self.memory.among_active(taken) for taken in (condition, ~condition)]
        for active, block in zip(masks, branch.blocks, strict=True):
            self.memory.active = active
            with f.when(f.any(active)):
                self.inner(block, False)
        self.memory.active = outer

    def _speculate(self, body: Sequence[Statement]) -> None:
        memory, suspects = self.memory, speculation.Suspects()
        held: dict[Buffer, list[tuple[Position, Register]]] = {}
        memory.held, memory.stale, self.values.suspects = held, False, suspects
        self.inner(body)
        memory.held = self.values.suspects = None

        def commit() -> None:
            for buffer, stores in held.items():
                for at, value in stores:
                    memory.store(buffer, at, value)
            memory.forget()

        def redo() -> None:
            looping, self.values.looping = self.values.looping, False  # rare code is kept short
            self.inner(body, looping=False)
            self.values.looping = looping

        if memory.stale:
            self.inner(body)
        elif failed := suspects.any_nan():
            self.f.either(failed, redo, commit, rare=True)
        else:
            commit()

    def _poll(self, work: int) -> None:
        f = self.f
        if self._budget is None:
            self._budget = f.variable(f.constant("i64", _POLL_WORK))
        left = f.load(self._budget, "i64") - min(work, _POLL_WORK)
        f.store(self._budget, left)
        with f.when(left < 0, rare=True):
            f.store(self._budget, f.constant("i64", _POLL_WORK))
            f.call("pb_poll", "void", 1, [self.context])
            self._stop_if_asked()

    def _launch(self, loop: ir.For) -> None:
        """Calls a kernel, or has the thread pool call it for each position."""
        f, private = self.f, private_buffers(loop)
        buffers = [b for b in users_of([loop]) if b not in private]
        buffers = [b for b in buffers if b.role != "constant" or b.bytes > _INLINE_CONSTANT_BYTES]
        axes = _outer_axes([loop])
        arguments = [self.scratch, *map(self.memory.base, buffers), *map(self.position, axes)]
        kernel = self.emitted.kernel(loop, buffers, axes, self.values.looping)
        if loop.parallel:
            environment = f.alloca("i64", len(arguments))
            for number, argument in enumerate(arguments):
                f.store(f.offset(environment, "i64", number), argument)
            task = Register(f, "ptr", 1, "@" + kernel.task([argument.kind for argument in arguments]))
            f.call("pb_parallel", "void", 1, [self.context, task, environment, f.constant("i64", loop.extent)])
        else:
            f.call(kernel.symbol, "void", 1, [self.context, *arguments, *kernel.private_pointers(f, self.scratch)])
        self.memory.forget()
        self._stop_if_asked()


def _guarded(loop: ir.For) -> set[Buffer]:
    """What an overlapping vector must not store twice: nothing, unless the loop reads what it writes."""
    inner, private = list(walk(loop.body)), private_buffers(loop)
    written = {access.buffer for s in inner for access in s.stores if access.buffer not in private}
    summed = {s.target.buffer for s in inner if isinstance(s, ir.Assign) and s.combine} & written
    return written if any(load.buffer in written for s in inner for load in s.loads) else summed


def _outer_axes(statements: Sequence[Statement]) -> list[Axis]:
    """The axes that the statements use but do not bind."""
    bound: set[Axis | None] = set()
    used: dict[Axis, None] = {}
    for s in walk(statements):
        if isinstance(s, ir.For):
            bound.update(s.axes, s.zeroed, [s.slot])
            used.update(dict.fromkeys(s.part[:1] if s.part else ()))
        bound.update(s.axes if isinstance(s, ir.Assign) else [s.counter] if isinstance(s, ir.Repeat) else ())
        indices = [*(i for e in s.expressions for i in indices_in(e)), *(i for a in s.stores for i in a.indices)]
        used.update(dict.fromkeys(term for index in indices for term, _ in index.terms if isinstance(term, Axis)))
    return [axis for axis in used if axis not in bound]


class _Kernel(_Body):
    """Takes the context, the scratch space, `buffers`, `axes`, a position if parallel, and large private buffers."""

    def __init__(
        self, emitted: Emitted, loop: ir.For, buffers: Sequence[Buffer], axes: Sequence[Axis], repeated: bool
    ) -> None:
        super().__init__(emitted)
        f, positions = self.f, self.values.positions
        self.scratch = f.parameter("ptr")
        self.pointers.update((buffer, f.parameter("ptr", attributes="noalias")) for buffer in buffers)
        positions.update((axis, position_of(f.parameter("i64"))) for axis in axes)
        if loop.parallel:
            task = f.parameter("i64", attributes=f"range(i64 0, {loop.extent})")  # which simplifies its divisions
            positions.update(dict.fromkeys(loop.axes, position_of(task)))
        theirs = {b for s in walk(loop.body) if isinstance(s, ir.For) and s.parallel for b in private_buffers(s)}
        self._offsets = []
        for buffer in private_buffers(loop):
            if buffer.bytes > _FRAME_BYTES and buffer not in theirs:
                self.pointers[buffer] = f.parameter("ptr", attributes="noalias")
                self._offsets.append(emitted.scratch_used)
                emitted.scratch_used += aligned(buffer.bytes)
        emitted.worker_bytes = max(emitted.worker_bytes, emitted.scratch_used)
        self.values.looping = repeated or loop.parallel  # else its own loops tell
        if loop.parallel and loop.work > _LONG_WORK:  # its chunks may be many and short
            f.call("pb_poll", "void", 1, [self.context])
        self.block(loop.body) if loop.parallel else self.loop(loop)
        self.finish()
        self.symbol = f.define_shared("kernel", linkage="internal" if loop.parallel else "")
        self.scratch_used = emitted.scratch_used

    def private_pointers(self, f: Function, scratch: Register) -> list[Register]:
        return [f.offset(scratch, "i8", offset) for offset in self._offsets]

    def task(self, kinds: Sequence[str]) -> str:
        """The function that the thread pool calls, which unpacks the kernel's arguments."""
        f = Function(self.emitted.module)
        context, environment, position, worker = (f.parameter(kind) for kind in ("ptr", "ptr", "i64", "i64"))
        scratch, *rest = (f.load(f.offset(environment, "i64", number), kind) for number, kind in enumerate(kinds))
        own = f.offset(scratch, "i8", worker * f.load(Register(f, "ptr", 1, "@worker_bytes"), "i64"))
        f.call(self.symbol, "void", 1, [context, scratch, *rest, position, *self.private_pointers(f, own)])
        f.effect("ret void")
        return f.define_shared("task")


class _Outer(_Body):
    """A function outside the kernels. It takes the context and the table of the call's buffers."""

    def __init__(self, emitted: Emitted, frame: _Frame, used: Iterable[Buffer]) -> None:
        super().__init__(emitted)
        f, self._frame = self.f, frame
        self._table = f.parameter("ptr")
        if not emitted.only_launches:  # or else each is loaded where it is used, and needs no register in between
            self.pointers.update((buffer, self._passed(buffer)) for buffer in used if buffer in frame.numbers)
        self._arena = f.load(f.offset(self._table, "ptr", len(frame.numbers)), "ptr")
        self.scratch = f.offset(self._arena, "i8", frame.arena_bytes)
        self._bases: dict[Buffer, Register] = {}  # of the stacks: both are the addresses of variables
        self._capacities: dict[Buffer, Register] = {}

    def _passed(self, buffer: Buffer) -> Register:
        return self.f.load(self.f.offset(self._table, "ptr", self._frame.numbers[buffer]), "ptr")

    def _call(self, segment: ir.Segment) -> None:
        used, axes = users_of(segment.body), _outer_axes(segment.body)
        calls = any(isinstance(s, ir.Invoke) for s in walk(segment.body))
        callee = _Outer(self.emitted, self._frame, [*used, *self._frame.constants * calls])
        arguments = [self.context, self._table, *map(self.position, axes)]
        callee.values.positions.update((axis, position_of(callee.f.parameter("i64"))) for axis in axes)
        for stack in filter(self._bases.__contains__, used):
            arguments += self._bases[stack], self._capacities[stack]
            callee._bases[stack], callee._capacities[stack] = callee.f.parameter("ptr"), callee.f.parameter("ptr")
        callee.block(segment.body)
        callee.finish()
        self.f.call(callee.f.define_shared("segment", self.emitted.outer_attributes), "void", 1, arguments)
        self.memory.forget()
        self._stop_if_asked()

    def _invoke(self, call: ir.Invoke) -> None:
        f, callee = self.f, self.emitted.frames[call.routine]
        arena = f.offset(self.scratch, "i8", -callee.arena_bytes)
        pointers = [*map(self.memory.base, callee.constants), *map(self.values.pointer, call.pointers), arena]
        table = f.alloca("i64", len(pointers))
        for number, pointer in enumerate(pointers):
            f.store(f.offset(table, "ptr", number), pointer)
        f.call(callee.symbol, "void", 1, [self.context, table])
        self.memory.forget()
        if call.work > _POLL_WORK:  # calls can multiply without any loop
            f.call("pb_poll", "void", 1, [self.context])
        self._stop_if_asked()

    def locate(self, buffer: Buffer) -> Register | None:
        if buffer.role == "stack":
            return self.f.load(self._bases[buffer], "ptr")
        if buffer in self._frame.plan.offsets:
            return self.f.offset(self._arena, "i8", self._frame.plan.offsets[buffer])
        if buffer in self._frame.numbers:
            return self.pointers.get(buffer) or self._passed(buffer)
        return super().locate(buffer)

    def is_outlined(self, loop: ir.For) -> bool:
        self.emitted.scratch_used = 0
        return is_kernel(loop)

    def other(self, statement: Statement) -> None:
        f = self.f
        if isinstance(statement, ir.Grow):
            self._grow(statement.stack.buffer, self.values.evaluate(statement.entries))
        elif isinstance(statement, ir.Segment):
            self._call(statement)
        elif isinstance(statement, ir.Commit):
            f.call("pb_commit", "void", 1, [self.context])
        elif isinstance(statement, ir.Callback):
            self._call_python(statement)
        elif isinstance(statement, ir.Invoke):
            self._invoke(statement)
        elif isinstance(statement, ir.RuntimeCall):
            f.call(statement.symbol, "void", 1, [self.context, *map(self.values.pointer, statement.pointers)])
            self.memory.forget()
            self._stop_if_asked()
        elif isinstance(statement, ir.Call):
            self.emitted.routines.add(statement.symbol)
            f.call(statement.symbol, "void", 1, [self.values.pointer(access) for access in statement.pointers])
            self.memory.forget()

    def _call_python(self, call: ir.Callback) -> None:
        f, number = self.f, self.f.constant("i64", len(self.emitted.callbacks))
        self.emitted.callbacks.append(call)
        table = f.alloca("i64", len(call.pointers))
        for position, access in enumerate(call.pointers):
            f.store(f.offset(table, "i64", position), self.values.pointer(access))
        f.call("pb_callback", "void", 1, [self.context, number, table])
        self.memory.forget()
        self._stop_if_asked()

    def _grow(self, stack: Buffer, entries: Register) -> None:
        f, entry_bytes = self.f, max(1, stack.bytes)
        with f.when(entries > f.load(self._capacities[stack], "i64"), rare=True):
            doubled = f.intrinsic("smax", f.load(self._capacities[stack], "i64") * 2, max(1, 4096 // entry_bytes))
            capacity = f.intrinsic("smin", f.intrinsic("smax", entries, doubled), 2**62 // entry_bytes)
            number = f.constant("i64", self.emitted.stacks[stack])
            base = f.call("pb_reserve", "ptr", 1, [self.context, number, capacity * entry_bytes])
            self.stop_if(f.pure("i1", 1, f"icmp eq {base}, null"))
            f.store(self._bases[stack], base)
            f.store(self._capacities[stack], capacity)


class _Entry(_Outer):
    def __init__(self, emitted: Emitted, frame: _Frame, routine: Routine) -> None:
        super().__init__(emitted, frame, frame.numbers)
        f = self.f
        self._bases = {stack: f.variable(Register(f, "ptr", 1, "null")) for stack in frame.stacks}
        self._capacities = {stack: f.variable(f.constant("i64", 0)) for stack in frame.stacks}
        # A stack is passed as its length followed by its address.
        addresses = {length: f.offset(self.memory.base(length), "i64", 1) for length in routine.stacks}
        for length in filter(routine.stacks.__contains__, routine.inputs):
            f.store(self._bases[routine.stacks[length]], f.load(addresses[length], "ptr"))
        self.block(routine.body)
        for length in filter(routine.stacks.__contains__, routine.outputs):
            f.store(addresses[length], self.memory.base(routine.stacks[length]))
        self.finish()
