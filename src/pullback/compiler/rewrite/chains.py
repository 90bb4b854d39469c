"""Runs a chain of products and row-wise operations one block at a time, so that its large arrays stay in the cache.

It starts from an *anchor*, the largest array of a product, such as the scores of attention, and cuts its first axes.
The operations that can be cut alike fall into *phases*: one that needs all blocks of a result, or reaches it by way of
an operation that cannot be cut, is in a later phase than that result. Each phase becomes one `in_blocks` operation.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Collection, Iterator, Mapping

from pullback.compiler.lower import matmul
from pullback.compiler.lower.blocks import Dimensions, Grid, in_blocks
from pullback.compiler.rewrite.cuts import Cut, follow
from pullback.compiler.rewrite.orders import in_wanted_order
from pullback.core.primitive import Work
from pullback.core.program import Atom, Op, Program, Var, with_inner_programs
from pullback.primitives.contraction import contract
from pullback.transforms.control_flow.branch import branch
from pullback.transforms.control_flow.call import shared_call
from pullback.transforms.control_flow.loop import loop

_ANCHOR_BYTES = 2 << 20  # a smaller array stays near enough to the cores as it is
_BLOCK_BYTES = (1 << 18, 1 << 19, 1 << 20, 1 << 21, 1 << 22, 1 << 23)  # of the anchor: the first that pays is taken
_FEWEST_TASKS, _ENOUGH_TASKS = 8, 32
_RECOMPUTED_BYTES = 32 << 20  # from this size, a later phase computes the anchor again instead of reading it,
_RECOMPUTED_TERMS = 128  # if each element is a sum of no more terms than this
_GAIN = 2  # the bytes that stay in the cache, over those that the blocks go through again


def _bytes(x: Atom) -> int:
    return x.type.size * x.type.dtype.itemsize


def _is_product(op: Op) -> bool:
    return op.primitive is contract and matmul.pays(matmul.sides(op))


def _divisors(n: int) -> list[int]:
    return [d for low in range(1, math.isqrt(n) + 1) if n % low == 0 for d in (low, n // low)]


def _grids(anchor: Var) -> Iterator[tuple[Dimensions, Grid]]:
    """Ways to cut it, from the smallest blocks up. Either of its last two axes may be the one that stays whole."""
    shape = anchor.type.shape
    *batch, rows, columns = [d for d, n in enumerate(shape) if n > 1]
    for most in _BLOCK_BYTES:
        for order in ([*batch, rows], [*batch, columns]):
            for count in range(1, len(order) + 1):
                *first, last = (shape[d] for d in order[:count])
                if (each := _bytes(anchor) // math.prod(first) // last) <= most:
                    size = max(d for d in _divisors(last) if d * each <= most)
                    blocks, before = last // size, math.prod(first)
                    trips = max(d for d in _divisors(blocks) if d == 1 or before * blocks >= d * _ENOUGH_TASKS)
                    if before * blocks >= _FEWEST_TASKS:
                        yield tuple(order[:count]), Grid((*first, blocks), (*[1] * len(first), size), trips)


class _Chain:
    """The phases of the operations that have `cuts`. An array is large if it has as many elements as the anchor."""

    def __init__(self, program: Program, anchor: Var, cuts: Mapping[Op, Cut]) -> None:
        self.program, self.size, self.cuts = program, anchor.type.size, cuts
        self.makers: dict[Atom, Op] = {var: op for op in program.ops for var in op.outputs}
        self.phase: dict[Op, int] = {}
        self.follows: set[Op] = set()  # those with a large array, or after such a one in their phase
        self.escaped = set(program.outputs)  # the variables that are needed whole
        for op in program.ops:
            joined = self._joined(op)
            makers = [self.makers[x] for x in op.inputs if x in self.makers]
            apart = [maker for maker in makers if makers.count(maker) > joined.count(maker)]
            phase = max((self.phase[maker] + (maker in cuts and maker in apart) for maker in makers), default=0)
            self.phase[op] = phase
            self.escaped.update(var for maker in apart for var in maker.outputs)
            after = any(maker in self.follows and self.phase[maker] == phase for maker in joined)
            if op in cuts and (after or any(map(self._is_large, [*op.inputs, *op.outputs]))):
                self.follows.add(op)
        for op in reversed(program.ops):
            if op.primitive.work is Work.VIEW and op.outputs[0] in self.escaped:
                self.escaped.update(op.inputs)
        sources = [op for op in cuts if op.primitive is contract and self._is_large(op.outputs[0])]
        cheap = all(matmul.sides(op)[0] <= _RECOMPUTED_TERMS for op in sources)
        self.recomputes = cheap and _bytes(anchor) >= _RECOMPUTED_BYTES
        self.homes: dict[Atom, int] = {}  # the phase that gives each variable, should anything else need it
        self.bodies: dict[int, list[Op]] = {}
        self.left: set[Op] = set()  # to fusion, since their phase has no product
        self._gather()

    def _is_large(self, x: Atom) -> bool:
        return x.type.size >= self.size

    def _joined(self, op: Op) -> list[Op]:
        """The makers of those operands of which it needs just the block that they make."""
        operands = zip(op.inputs, self.cuts[op].operands, strict=True) if op in self.cuts else ()
        made = [(self.makers[x], own) for x, own in operands if x in self.makers and None not in own]
        return [maker for maker, own in made if maker in self.cuts and self.cuts[maker].result == own]

    def _belongs(self, op: Op, phase: int) -> bool:
        """Whether a phase that needs its result computes that itself."""
        out = op.outputs[0]
        if op in self.left:
            return False
        if not self._is_large(out):
            # What is derived from an array is computed again with it, since a maximum must match it to the bit.
            again = self.recomputes and op.primitive is not contract
            return op in self.follows and (self.phase[op] == phase or again)
        return out not in self.homes or (self.recomputes and out not in self.escaped)

    def _gather(self) -> None:
        """Works back from the operations that end a large array: they make a small one of it, or it is needed whole."""
        ends: dict[int, list[Op]] = {}
        for op in self.program.ops:
            if op in self.follows:
                out = op.outputs[0]
                if out in self.escaped if self._is_large(out) else any(map(self._is_large, op.inputs)):
                    ends.setdefault(self.phase[op], []).append(op)
        for phase, pending in sorted(ends.items()):
            body = set()
            while pending:
                if (op := pending.pop()) not in body:
                    body.add(op)
                    pending += [maker for maker in self._joined(op) if self._belongs(maker, phase)]
            computing = [op for op in body if op.primitive.work is not Work.VIEW]
            if not any(map(_is_product, body)):
                self.left.update(computing)
                continue
            self.bodies[phase] = [op for op in self.program.ops if op in body]
            for op in computing:
                if self._is_large(op.outputs[0]) or self.phase[op] == phase:
                    self.homes.setdefault(op.outputs[0], phase)

    def _phase_op(self, phase: int, wanted: Collection[Atom], grid: Grid) -> Op:
        """The operation that gives those of the phase's variables that are `wanted`."""
        blocks: dict[tuple[Atom, Dimensions], Var] = {}
        given: dict[tuple[Atom, Dimensions], Var] = {}

        def block(x: Atom, own: Dimensions) -> Atom:
            if not isinstance(x, Var) and not x.type.shape:
                return x
            if (x, own) not in blocks:
                blocks[x, own] = given[x, own] = Var(grid.block_of(x.type, own))
            return blocks[x, own]

        steps, results = [], []
        for op in self.bodies[phase]:
            (out,), cut = op.outputs, self.cuts[op]
            part = blocks[out, cut.result] = Var(grid.block_of(out.type, cut.result))
            params = {**op.params, "shape": part.type.shape} if "shape" in op.params else op.params
            steps.append(Op(op.primitive, list(map(block, op.inputs, cut.operands)), [part], params, op.place))
            if out in wanted and self.homes.get(out) == phase:
                results.append((out, cut.result))
        body = Program(list(given.values()), steps, [blocks[key] for key in results]).pruned()
        operands = [key for key, var in given.items() if var in body.used]
        params = {
            "body": Program([given[key] for key in operands], body.ops, body.outputs),
            "grid": grid,
            "operands": [own for _, own in operands],
            "results": [own for _, own in results],
        }
        return Op(in_blocks, [x for x, _ in operands], [y for y, _ in results], params, self.bodies[phase][-1].place)

    def _needed(self, grid: Grid) -> tuple[list[Op], dict[int, Op]]:
        """The program's own operations that the outputs still need, and those of the phases."""
        kept, wanted = set(self.program.observables), set[Atom]()
        phases: dict[int, Op] = {}
        pending = [*self.program.outputs, *(x for op in kept for x in op.inputs)]
        while pending:
            while pending:
                if (x := pending.pop()) not in wanted:
                    wanted.add(x)
                    if x in self.makers and x not in self.homes:
                        kept.add(self.makers[x])
                        pending += self.makers[x].inputs
            phases = {phase: self._phase_op(phase, wanted, grid) for phase in self.bodies}
            pending = [x for op in phases.values() for x in op.inputs if x not in wanted]
        return [op for op in self.program.ops if op in kept], {phase: op for phase, op in phases.items() if op.outputs}

    def rewritten(self, grid: Grid) -> Program | None:
        """None if it would not pay, or would change the order of operations that may fail or be seen."""
        if not self._pays(grid, self.escaped):
            return None
        kept, phases = self._needed(grid)
        if not self._pays(grid, {var for op in phases.values() for var in op.outputs}):
            return None
        times = {op: time for time, op in enumerate(self.program.ops)}
        ops = _in_order({op: times[op] for op in kept} | {op: times[self.bodies[n][-1]] for n, op in phases.items()})
        delicate = [times[op] for op in ops if op in times and (op.can_fail or op.primitive.observable)]
        sound = len(ops) == len(kept) + len(phases) and delicate == sorted(delicate)
        return Program(self.program.inputs, ops, self.program.outputs) if sound else None

    def _pays(self, grid: Grid, stored: Collection[Atom]) -> bool:
        """A product has its arrays in memory: one that stays in a block is spared a write and a read."""
        products = [op for body in self.bodies.values() for op in body if _is_product(op)]
        arrays = {x for op in products for x in (*op.inputs, *op.outputs)}
        spared = sum(_bytes(x) for x in arrays if self._is_large(x) and x in self.homes and x not in stored)
        repeated = 0
        for op in products:
            cut = self.cuts[op]
            for x, own in zip([*op.inputs, *op.outputs], [*cut.operands, cut.result], strict=True):
                repeated += _bytes(x) * (math.prod(n for n, d in zip(grid.counts, own, strict=True) if d is None) - 1)
        return 2 * spared > _GAIN * repeated


def _in_order(times: Mapping[Op, int]) -> list[Op]:
    """As near to the order of their `times` as their operands allow."""
    ops = sorted(times, key=times.__getitem__)
    made = {var for op in ops for var in op.outputs}
    missing = [made.intersection(op.inputs) for op in ops]
    readers: dict[Atom, list[int]] = {}
    for number, operands in enumerate(missing):
        for x in operands:
            readers.setdefault(x, []).append(number)
    ready, ordered = [number for number, operands in enumerate(missing) if not operands], []
    while ready:
        ordered.append(op := ops[heapq.heappop(ready)])
        for var in op.outputs:
            for number in readers.get(var, ()):
                missing[number].remove(var)
                if not missing[number]:
                    heapq.heappush(ready, number)
    return ordered


def _anchors(program: Program) -> list[Var]:
    """The largest first. The windows of a convolution are none: they overlap, in an array that is far smaller."""
    largest = (max(*op.outputs, *op.inputs, key=_bytes) for op in program.ops if _is_product(op))
    held: dict[Atom, int] = {}  # the bytes that each result takes, or views
    for op in program.ops:
        is_view = op.primitive.work is Work.VIEW
        held.update((x, held.get(op.inputs[0], _bytes(op.inputs[0])) if is_view else _bytes(x)) for x in op.outputs)
    found = [x for x in dict.fromkeys(largest) if isinstance(x, Var) and held.get(x, 0) >= _bytes(x) >= _ANCHOR_BYTES]
    return sorted(found, key=_bytes, reverse=True)


def _cut_at(program: Program, anchor: Var, tried: set[Atom]) -> Program:
    """Adds to `tried` the anchors that would lead to the same chains."""
    neighbours: dict[Atom, list[Op]] = {}
    for op in program.ops:
        for x in (*op.inputs, *op.outputs):
            neighbours.setdefault(x, []).append(op)
    chains: dict[Dimensions, _Chain] = {}
    for dimensions, grid in dict.fromkeys(_grids(anchor)) if anchor in neighbours else ():
        if dimensions not in chains:
            chains[dimensions] = _Chain(program, anchor, follow(anchor, dimensions, neighbours))
        tried.update(x for x in chains[dimensions].homes if x.type == anchor.type)
        if rewritten := chains[dimensions].rewritten(grid):
            return rewritten
    return program


def chains_in_blocks(program: Program) -> Program:
    """Those in the bodies of loops, branches and functions too."""

    def entered(op: Op) -> Op:
        return with_inner_programs(op, chains_in_blocks) if op.primitive in (loop, branch, shared_call) else op

    def build() -> Program:
        ops = list(map(entered, program.ops))
        result = program if ops == program.ops else Program(program.inputs, ops, program.outputs)
        result = in_wanted_order(result)
        tried: set[Atom] = set()
        for anchor in _anchors(result):
            if anchor not in tried:
                result = _cut_at(result, anchor, tried)
        return result

    return program.derive("chains in blocks", build)
