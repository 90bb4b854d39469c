"""Rewrites a function so that its statements and operators are calls of `runtime`, at the user's own lines.

    for i in range(n):              def trip(item):
        if x[i] > 0:                    assign(lambda: i, item)
            continue                    def yes(): frame.jump(CONTINUE)
        s += x[i]                       branch(truth(compare(...)), yes, nothing)
                                        def rest(): assign(lambda: s, augmented("add", read(s), getitem(...)))
                                        frame.unless_jumped(rest)
                                    for_loop(frame, call(range, read(n)), trip, None)

Each variable is a cell, which `lambda: name` hands over, so that `regions` can see it written. A function that is
defined inside stays as it is, and is converted when it is called. The names made here hold a dot, as no user's can.
"""

from __future__ import annotations

import ast
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from pullback.core.errors import Place, error
from pullback.scripting.forms import BREAK, CONTINUE, RETURN
from pullback.scripting.liveness import Liveness, Names, bound_names, own_nodes
from pullback.scripting.source import Definition

RUNTIME, _FRAME, _TAKE = "script.runtime", "script.frame", "script.take"
PART = "<part>"  # ends the name of a function that is made of some statements of another

_OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod",
    ast.Pow: "pow", ast.MatMult: "matmul", ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor",
    ast.LShift: "lshift", ast.RShift: "rshift", ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert", ast.Not: "not",
    ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge",
    ast.Is: "is", ast.IsNot: "is not", ast.In: "in", ast.NotIn: "not in",
}  # fmt: skip
_REFUSED: dict[type[ast.AST], tuple[str, str]] = {
    ast.TryStar: ("`except*`", "Write `except`."),
    ast.Match: ("`match` on anything but values", "Write it with `if` and `elif`."),
    ast.Yield: ("the value of `yield`", "Write `yield` as a statement of its own."),
    ast.YieldFrom: ("the value of `yield from`", "Write `yield from` as a statement of its own."),
    ast.ClassDef: ("a class that is defined inside a function", "Define it outside."),
    ast.AsyncFunctionDef: ("`async def`", "Define it outside."),
}
_PLAIN = (ast.Name, ast.Constant, ast.Subscript, ast.Attribute, ast.Slice, ast.Tuple, ast.expr_context)
_JUMPS = (ast.Return, ast.Raise, ast.Yield)
_TRANSPARENT = (ast.If, ast.With, ast.Expr, ast.Try, ast.ExceptHandler)  # to a jump inside them
_Node = TypeVar("_Node", bound=ast.AST)
_Comprehension = ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp


def _name(text: str) -> ast.Name:
    return ast.Name(text, ast.Load())


def _runtime(name: str) -> ast.expr:
    return ast.Attribute(_name(RUNTIME), name, ast.Load())


def _call(function: str, *args: ast.expr | str | int | None) -> ast.Call:
    return ast.Call(_runtime(function), [x if isinstance(x, ast.expr) else ast.Constant(x) for x in args], [])


def _do(function: str, *args: ast.expr | str | int | None) -> ast.stmt:
    return ast.Expr(_call(function, *args))


def _parameters(*names: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def _later(value: ast.expr) -> ast.expr:
    return ast.Lambda(_parameters(), value)


def _cells(names: Iterable[str]) -> ast.expr:
    return _later(ast.Tuple(list(map(_name, sorted(names))), ast.Load()))


def _on_frame(method: str, *args: ast.expr) -> ast.expr:
    return ast.Call(ast.Attribute(_name(_FRAME), method, ast.Load()), list(args), [])


def _shallow(node: _Node) -> _Node:
    """A copy that a transformer may change."""
    twin = copy.copy(node)
    vars(twin).update({name: list(value) for name, value in ast.iter_fields(node) if isinstance(value, list)})
    return twin


def _placed(new: _Node, old: ast.AST) -> _Node:
    return ast.fix_missing_locations(ast.copy_location(new, old))


def _set(name: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def _define(name: str, parameters: ast.arguments, body: list[ast.stmt]) -> ast.FunctionDef:
    node: Any = ast.parse("def f(): pass").body[0]  # which has the fields of this version of Python
    node.name, node.args, node.body = name, parameters, body or [ast.Pass()]
    del node.lineno, node.col_offset, node.end_lineno, node.end_col_offset
    return node  # type: ignore[no-any-return]


def _may_jump(node: ast.AST) -> bool:
    """Whether the statement may end without reaching the next one."""
    if isinstance(node, ast.For | ast.While):
        return any(isinstance(x, _JUMPS) for x in own_nodes(node.body)) or any(map(_may_jump, node.orelse))
    if isinstance(node, (*_JUMPS, ast.Break, ast.Continue)):
        return True
    return isinstance(node, _TRANSPARENT) and any(map(_may_jump, ast.iter_child_nodes(node)))


def _matches(subject: str, pattern: ast.pattern) -> ast.expr | None:
    """The test for a pattern of values."""
    if isinstance(pattern, ast.MatchValue):
        return ast.Compare(_name(subject), [ast.Eq()], [pattern.value])
    if isinstance(pattern, ast.MatchSingleton):
        return ast.Compare(_name(subject), [ast.Is()], [ast.Constant(pattern.value)])
    if isinstance(pattern, ast.MatchOr):
        tests = [test for x in pattern.patterns if (test := _matches(subject, x))]
        return ast.BoolOp(ast.Or(), tests) if len(tests) == len(pattern.patterns) else None
    return ast.Constant(True) if isinstance(pattern, ast.MatchAs) and not (pattern.name or pattern.pattern) else None


class _Simplifier(ast.NodeTransformer):
    """Spells out `yield from` and `match`. A `return` is left nothing to compute, so that it can wait for the end."""

    def __init__(self, fresh: Callable[[], str]) -> None:
        self._fresh, self._is_in_with = fresh, False

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.stmt:
        return node

    def visit_With(self, node: ast.With | ast.Try) -> ast.stmt:
        outside, self._is_in_with = self._is_in_with, True
        self.generic_visit(node)
        self._is_in_with = outside
        return node

    visit_Try = visit_With

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> ast.ExceptHandler:
        """The error gets a name that no user's has, which a bare `raise` uses."""
        self.generic_visit(node)
        caught = self._fresh()
        for x in own_nodes(node.body):
            if isinstance(x, ast.Raise) and not x.exc:
                x.exc = _placed(_name(caught), x)
        node.body[:0] = [_placed(_set(node.name, _name(caught)), node)] if node.name else []
        node.name = caught
        return node

    def visit_Match(self, node: ast.Match) -> list[ast.stmt]:
        self.generic_visit(node)
        subject, rest = self._fresh(), list[ast.stmt]()
        for case in reversed(node.cases):
            if not (test := _matches(subject, case.pattern)):
                return [node]
            test = ast.BoolOp(ast.And(), [test, case.guard]) if case.guard else test
            rest = [_placed(ast.If(test, case.body, rest), case.pattern)]
        return [_placed(_set(subject, node.subject), node), *rest]

    def visit_Expr(self, node: ast.Expr) -> ast.stmt:
        if not isinstance(node.value, ast.YieldFrom):
            return node
        item = self._fresh()
        loop = ast.For(ast.Name(item, ast.Store()), node.value.value, [ast.Expr(ast.Yield(_name(item)))], [])
        return _placed(loop, node)

    def visit_Return(self, node: ast.Return) -> list[ast.stmt]:
        if not node.value or (not self._is_in_with and all(isinstance(x, _PLAIN) for x in ast.walk(node.value))):
            return [node]
        result = self._fresh()
        return [_placed(_set(result, node.value), node), _placed(ast.Return(_name(result)), node)]


class _Rewriter(ast.NodeTransformer):
    """For one function. Visiting an expression gives its replacement, and visiting a statement emits some."""

    _liveness: Liveness
    _own: Names  # its variables

    def __init__(self, file: str, title: str, owner: str, numbers: Iterator[int], first_parameter: str) -> None:
        self._file, self._title, self._owner, self._numbers = file, title, owner, numbers
        self._first_parameter = first_parameter
        self._emitted: list[ast.stmt] = []
        self._globals: set[str] = set()
        self._ways_out = itertools.count(RETURN)

    def function(
        self, name: str, parameters: ast.arguments, body: Sequence[ast.stmt], borrowed: Names = frozenset()
    ) -> ast.FunctionDef:
        """The `borrowed` names are those of the function around it. A generator gets a first parameter, `take`."""
        simplified = _Simplifier(self._fresh).visit(ast.Module([*body, _placed(ast.Return(None), body[-1])], []))
        body, nodes = simplified.body, list(own_nodes(simplified.body))
        self._globals = {name for x in nodes if isinstance(x, ast.Global) for name in x.names}
        borrowed = borrowed.union(self._globals, *(x.names for x in nodes if isinstance(x, ast.Nonlocal)))
        given = [x.arg for x in ast.walk(parameters) if isinstance(x, ast.arg)]
        self._own, self._liveness = bound_names(body).union(given) - borrowed, Liveness(body)
        for variable in sorted(self._own.difference(given)):
            self._emit(_set(variable, _runtime("UNSET" if variable in self._liveness.at_start else "IRRELEVANT")))
        self._emit(_set(_FRAME, _call("Frame", _cells(self._own))))
        if parameters.kwarg:
            self._emit(_do("made", _name(parameters.kwarg.arg)))
        if any(isinstance(x, ast.Yield) for x in nodes):
            parameters.posonlyargs.insert(0, ast.arg(_TAKE))
        end = _placed(ast.Return(_on_frame("returned")), body[-1])
        return _define(name, parameters, [*self._emitted, *self._block(body), end])

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Call | ast.List | ast.Tuple | ast.Dict | ast.Set | ast.Slice | ast.keyword):
            node = _shallow(node)
        if type(node) in _REFUSED:
            what, remedy = _REFUSED[type(node)]
            raise error(NotImplementedError, f"script: {what} is not supported", remedy, self._place(node))
        emitted = len(self._emitted)
        result = super().visit(node)
        for new in (*self._emitted[emitted:], result):
            if isinstance(new, ast.expr | ast.stmt) and not hasattr(new, "lineno"):
                ast.copy_location(new, node)
        return result

    def _place(self, node: Any) -> Place:
        return Place(self._file, node.lineno)

    def _emit(self, statement: ast.stmt) -> None:
        self._emitted.append(statement)

    def _fresh(self) -> str:
        return f"script.{next(self._numbers)}"

    def _kept(self, value: ast.expr) -> ast.expr:
        self._emit(_set(name := self._fresh(), value))
        return _name(name)

    def _block(self, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        outside, self._emitted = self._emitted, []
        for position, statement in enumerate(statements):
            self.visit(statement)
            if _may_jump(statement) and (rest := statements[position + 1 :]):
                guard = ast.Expr(_on_frame("unless_jumped", self._thunk(rest)))
                self._emit(ast.copy_location(guard, statement))
                break
        inside, self._emitted = self._emitted, outside
        return inside

    def _thunk(self, statements: Sequence[ast.stmt], *parameters: str) -> ast.expr:
        """A function that runs the statements, and then forgets the variables that will not be read."""
        if not statements:
            return _runtime("nothing")
        body = self._block(statements)
        if finished := (bound_names(statements) & self._own) - self._liveness.needed(statements):
            body.append(_do("forget", _cells(finished)))
        self._emit(_define(name := f"{self._title}.{next(self._numbers)}{PART}", _parameters(*parameters), body))
        return _name(name)

    def _attribute(self, name: str) -> str:
        private = self._owner and name.startswith("__") and not name.endswith("__")
        return f"_{self._owner.lstrip('_')}{name}" if private else name

    def _key(self, node: ast.Subscript) -> ast.expr:
        return ast.Subscript(_runtime("KEY"), self.visit(node.slice), ast.Load())

    def _assignment(self, target: ast.Name, value: ast.expr) -> ast.expr:
        if target.id in self._globals:
            cause, remedy = f"script: the function assigns to the global {target.id}", "Return the new value instead."
            raise error(NotImplementedError, cause, remedy, self._place(target))
        return _call("assign", _later(_name(target.id)), value)

    def _store(self, target: ast.expr, value: ast.expr) -> None:
        if isinstance(target, ast.Name):
            self._emit(ast.Expr(self._assignment(target, value)))
        elif isinstance(target, ast.Attribute):
            self._emit(_do("set_attribute", self.visit(target.value), self._attribute(target.attr), value))
        elif isinstance(target, ast.Subscript):
            self._emit(_do("setitem", self.visit(target.value), self._key(target), value))
        else:
            assert isinstance(target, ast.Tuple | ast.List)
            parts = {self._fresh(): part for part in target.elts}
            names: list[ast.expr] = [ast.Name(name, ast.Store()) for name in parts]
            for position, part in enumerate(target.elts):
                if isinstance(part, ast.Starred):
                    names[position] = ast.Starred(names[position], ast.Store())
            self._emit(ast.Assign([ast.Tuple(names, ast.Store())], _call("listed", value)))
            for name, part in parts.items():
                if isinstance(part, ast.Starred):
                    self._store(part.value, _call("made", _name(name)))
                else:
                    self._store(part, _name(name))

    # Statements

    def visit_Expr(self, node: ast.Expr) -> None:
        if isinstance(node.value, ast.Yield):
            has_enough = ast.Call(_name(_TAKE), [self.visit(node.value.value or _placed(ast.Constant(None), node))], [])
            self._emit(_do("branch", has_enough, _later(self._leave(None)), _runtime("nothing")))
        else:
            self._emit(ast.Expr(self.visit(node.value)))

    def visit_Pass(self, node: ast.stmt) -> None:
        pass

    visit_Global = visit_Nonlocal = visit_Pass

    def visit_Assign(self, node: ast.Assign) -> None:
        value = self._kept(self.visit(node.value))
        for target in node.targets:
            self._store(target, value)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value:
            self._store(node.target, self._kept(self.visit(node.value)))

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        target, operator = node.target, _OPERATORS[type(node.op)]
        if isinstance(target, ast.Subscript):
            holder, key = self.visit(target.value), self._key(target)
            self._emit(_do("augment_item", holder, key, operator, _later(self.visit(node.value))))
        elif isinstance(target, ast.Attribute):
            holder, name = self.visit(target.value), self._attribute(target.attr)
            self._emit(_do("augment_attribute", holder, name, operator, _later(self.visit(node.value))))
        else:
            self._store(target, _call("augmented", operator, self.visit_Name(target), self.visit(node.value)))

    def visit_Delete(self, node: ast.Delete) -> None:
        for target in node.targets:
            if isinstance(target, ast.Name):
                self._store(target, _runtime("UNSET"))
            elif isinstance(target, ast.Subscript):
                self._emit(_do("call", _call("attribute", self.visit(target.value), "__delitem__"), self._key(target)))
            else:
                remedy = "Delete one name or item at a time, or assign None."
                raise error(NotImplementedError, "script: this `del` is not supported", remedy, self._place(node))

    def visit_If(self, node: ast.If) -> None:
        self._emit(_do("branch", self._test(node.test), self._thunk(node.body), self._thunk(node.orelse)))

    def visit_While(self, node: ast.While) -> None:
        test, otherwise = _later(self._test(node.test)), self._thunk(node.orelse) if node.orelse else None
        is_endless = isinstance(node.test, ast.Constant) and node.test.value
        self._emit(_do("while_loop", _name(_FRAME), None if is_endless else test, self._thunk(node.body), otherwise))

    def visit_For(self, node: ast.For) -> None:
        item, otherwise = self._fresh(), self._thunk(node.orelse) if node.orelse else None
        first = ast.copy_location(ast.Assign([node.target], _name(item)), node.target)
        body = self._thunk([first, *node.body], item)
        self._emit(_do("for_loop", _name(_FRAME), _call("iterable", self.visit(node.iter)), body, otherwise))

    def visit_Break(self, node: ast.Break) -> None:
        self._emit(ast.Expr(_on_frame("jump", ast.Constant(BREAK))))

    def visit_Continue(self, node: ast.Continue) -> None:
        self._emit(ast.Expr(_on_frame("jump", ast.Constant(CONTINUE))))

    def visit_Return(self, node: ast.Return) -> None:
        self._emit(ast.Expr(self._leave(node.value)))

    def _leave(self, value: ast.expr | None) -> ast.expr:
        result = _later(self.visit(value)) if value else _runtime("nothing")
        return _on_frame("jump", ast.Constant(next(self._ways_out)), result)

    def visit_Raise(self, node: ast.Raise) -> None:
        self._emit(_do("fail", self.visit(node.exc) if node.exc else _name("RuntimeError")))

    def visit_Try(self, node: ast.Try) -> None:
        if node.finalbody or any(isinstance(x, ast.Yield) for x in own_nodes(node.body)):
            cause = f"script: {'`finally`' if node.finalbody else '`yield` in a `try`'} is not supported"
            raise error(NotImplementedError, cause, "Put it after the `try`.", self._place(node))
        handlers: list[ast.expr] = []
        for x in node.handlers:
            kinds = _later(
                self.visit(x.type) if x.type else ast.Attribute(_runtime("builtins"), "Exception", ast.Load())
            )
            jumps = any(isinstance(y, ast.Return | ast.Break | ast.Continue | ast.Yield) for y in own_nodes(x.body))
            carries_on = jumps or not isinstance(x.body[-1], ast.Raise)
            handlers.append(_call("Handler", kinds, self._thunk(x.body, str(x.name)), carries_on))
        blocks = self._thunk(node.body), self._thunk(node.orelse)
        self._emit(_do("attempt", _name(_FRAME), *blocks, ast.Tuple(handlers, ast.Load())))

    def visit_Assert(self, node: ast.Assert) -> None:
        if __debug__:
            self._emit(_do("check", self._test(node.test), node.msg and _later(self.visit(node.msg))))

    def visit_With(self, node: ast.With) -> None:
        items, bindings = [], []
        for item in node.items:
            items.append(
                ast.withitem(
                    _call("context", self.visit(item.context_expr)), ast.Name(name := self._fresh(), ast.Store())
                )
            )
            if item.optional_vars:
                bindings.append(ast.copy_location(ast.Assign([item.optional_vars], _name(name)), node))
        self._emit(ast.With(items, self._block([*bindings, *node.body]) or [ast.Pass()]))

    def visit_FunctionDef(self, node: ast.FunctionDef) -> None:
        target, decorators = ast.copy_location(ast.Name(node.name), node), list(map(self.visit, node.decorator_list))
        node = copy.copy(node)
        node.name, node.args, node.returns = f"{node.name}.{next(self._numbers)}", self.visit(node.args), None
        node.decorator_list = [ast.copy_location(_call("decorator", x), x) for x in decorators]
        node.decorator_list.append(ast.copy_location(_runtime("made_function"), node))
        self._emit(node)
        self._store(target, _name(node.name))

    def visit_Import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            target, single = (
                ast.copy_location(ast.Name(alias.asname or alias.name.partition(".")[0]), node),
                copy.copy(node),
            )
            single.names = [ast.alias(alias.name, name := self._fresh())]
            if "." in alias.name and not alias.asname:  # `import a.b` binds `a`
                single.names.append(ast.alias(target.id, name))
            self._emit(single)
            self._store(target, _name(name))

    visit_ImportFrom = visit_Import

    # Expressions

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return _call("read", _name(node.id), node.id)

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.expr:
        return self._assignment(node.target, self.visit(node.value))

    def visit_Lambda(self, node: ast.Lambda) -> ast.expr:
        return _call("made_function", ast.copy_location(ast.Lambda(self.visit(node.args), node.body), node))

    def visit_arg(self, node: ast.arg) -> ast.arg:
        return ast.copy_location(ast.arg(node.arg), node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        return _call("attribute", self.visit(node.value), self._attribute(node.attr))

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        return _call("getitem", self.visit(node.value), self._key(node))

    def visit_Starred(self, node: ast.Starred) -> ast.expr:
        return ast.Starred(_call("listed", self.visit(node.value)), ast.Load())

    def visit_List(self, node: ast.List | ast.Set) -> ast.expr:
        self.generic_visit(node)
        return _call("made", node)

    visit_Set = visit_List

    def visit_Dict(self, node: ast.Dict) -> ast.expr:
        self.generic_visit(node)
        node.values = [x if key else _call("spread", x) for key, x in zip(node.keys, node.values, strict=True)]
        return _call("made", node)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        if isinstance(node.func, ast.Name) and node.func.id == "super" and not node.args:
            return ast.Call(node.func, [_name("__class__"), _name(self._first_parameter)], [])
        self.generic_visit(node)
        return ast.Call(_runtime("call"), [node.func, *node.args], node.keywords)

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        return _call("binary", _OPERATORS[type(node.op)], self.visit(node.left), self.visit(node.right))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        if isinstance(node.op, ast.Not):
            return _call("negated", self._test(node.operand))
        return _call("unary", _OPERATORS[type(node.op)], self.visit(node.operand))

    def _test(self, node: ast.expr) -> ast.expr:
        """An expression of which only the truth matters, so that the operands of `and` and `or` may differ in type."""
        if not isinstance(node, ast.BoolOp):
            return ast.copy_location(_call("truth", self.visit(node)), node)
        return ast.copy_location(self._short_circuit(node, list(map(self._test, node.values))), node)

    def _short_circuit(self, node: ast.BoolOp, operands: list[ast.expr]) -> ast.expr:
        return _call("all_of" if isinstance(node.op, ast.And) else "any_of", *map(_later, operands))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        return self._short_circuit(node, list(map(self.visit, node.values)))

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        return _call("choose", self._test(node.test), _later(self.visit(node.body)), _later(self.visit(node.orelse)))

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        operators = [_OPERATORS[type(operator)] for operator in node.ops]
        steps: Iterable[Any] = zip(operators, (_later(self.visit(x)) for x in node.comparators), strict=True)
        return _call("compare", self.visit(node.left), *itertools.chain.from_iterable(steps))

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.expr:
        return _call("joined", *map(self.visit, node.values))

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.expr:
        spec = self.visit(node.format_spec) if node.format_spec else ""
        return _call("formatted", self.visit(node.value), node.conversion, spec)

    def visit_ListComp(self, node: _Comprehension) -> ast.expr:
        """Becomes a function whose loops yield, or append to a list."""
        items, first = self._fresh(), self._fresh()
        item = ast.Tuple([node.key, node.value], ast.Load()) if isinstance(node, ast.DictComp) else node.elt
        is_lazy = isinstance(node, ast.GeneratorExp)
        append = ast.Call(ast.Attribute(_name(items), "append", ast.Load()), [item], [])
        loop: ast.stmt = ast.Expr(ast.Yield(item) if is_lazy else append)
        for position, clause in reversed(list(enumerate(node.generators))):
            for test in reversed(clause.ifs):
                loop = ast.If(test, [loop], [])
            loop = ast.For(clause.target, clause.iter if position else _name(first), [loop], [])
        body: list[ast.stmt] = (
            [loop] if is_lazy else [_set(items, ast.List([], ast.Load())), loop, ast.Return(_name(items))]
        )
        inner = _Rewriter(self._file, self._title, self._owner, self._numbers, self._first_parameter)
        name = f"{self._title}.{next(self._numbers)}{PART}"
        self._emit(inner.function(name, _parameters(first), [_placed(x, node) for x in body], bound_names([node])))
        iterable = self.visit(node.generators[0].iter)
        if is_lazy:
            return _call("generator", _name(name), iterable)
        made = ast.Call(_name(name), [iterable], [])
        kind = {ast.SetComp: "set", ast.DictComp: "dict"}.get(type(node))
        return _call("call", ast.Attribute(_runtime("builtins"), kind, ast.Load()), made) if kind else made

    visit_SetComp = visit_GeneratorExp = visit_DictComp = visit_ListComp


def rewritten(node: Definition, file: str, name: str, owner: str, free: Sequence[str]) -> ast.Module:
    """A module with one function, whose parameters are the `free` variables of the rewritten function inside it.

    `owner` is the class that the function was defined in, if any.
    """
    node = copy.deepcopy(node)
    body = node.body if isinstance(node.body, list) else [ast.copy_location(ast.Return(node.body), node.body)]
    parameters = node.args
    parameters.defaults, parameters.kw_defaults = [], [None] * len(parameters.kwonlyargs)  # the original's values serve
    for parameter in ast.walk(parameters):
        if isinstance(parameter, ast.arg):
            parameter.annotation = None
    first = "".join(x.arg for x in [*parameters.posonlyargs, *parameters.args][:1])
    function = _Rewriter(file, name, owner, itertools.count(), first).function(f"{name}.", parameters, body)
    outer = _define("outer", _parameters(RUNTIME, *free), [ast.copy_location(function, node)])
    module = ast.fix_missing_locations(ast.Module([ast.copy_location(outer, node)], []))
    for part in ast.walk(module):
        if isinstance(part, ast.Attribute):  # or Python would place a call at the last line of its statement
            part.end_lineno, part.end_col_offset = part.lineno, part.col_offset
    return module
