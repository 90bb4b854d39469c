"""A compiled function sees a change in what it uses from outside, or says that it does not."""

import array
import collections
import contextvars
import dataclasses
import functools
import importlib
import os
import sys
import threading
import time
import types
import warnings
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse

import pullback as pb
from pullback import nn
from pullback.jitted.guards import FREE_AUDITS
from pullback.jitted.survey import Survey

PRELUDE = {"pb": pb, "nn": nn, "np": np, "NS": SimpleNamespace, "one": lambda: pb.asarray(1.0)}
PRELUDE |= {"five": lambda: pb.asarray(5.0)}
PRELUDE |= {
    m.__name__: m for m in (array, scipy, collections, contextvars, dataclasses, functools, threading, types, weakref)
}


def notebook(source):
    """The globals of a cell that defines `f`, and a list with an entry for each time that `counted` runs it."""
    cell, traces = dict(PRELUDE), []
    exec(source, cell)

    def counted(x):
        traces.append(None)
        return cell["f"](x)

    return cell, counted, traces


# After the change, f(1) is 5 and no longer 1. `old` keeps what was replaced alive.
ARRAYS = {
    "much data": (
        "job = NS(data=[{'a': [n]} for n in range(3000)], m={'w': one()})\nf = lambda x: x * job.m['w']",
        "old = job.m['w']; job.m['w'] = five()",
    ),
    "long list": (
        "ws = [one() for _ in range(2500)]; i = 2400\nf = lambda x: x * ws[i]",
        "old = ws[i]; ws[i] = five()",
    ),
    "large dict": (
        "d = dict.fromkeys(range(3000)); k = 'w'; d[k] = one()\nf = lambda x: x * d[k]",
        "old = d[k]; d[k] = five()",
    ),
    "deep": (
        (
            "top = last = [one()]\nfor _ in range(1500): top = [top]\n"
            "def f(x):\n  at = top\n  while type(at) is list: at = at[0]\n  return x * at"
        ),
        "old = last[0]; last[0] = five()",
    ),
    "class": ("class A: w = one()\nf = lambda x: x * A.w", "old = A.w; A.w = five()"),
    "base class": ("class A: w = one()\nclass B(A): pass\nb = B()\nf = lambda x: x * b.w", "B.w = five()"),
    "hidden by instance": ("class A: w = one()\na = A()\nf = lambda x: x * a.w", "a.w = five()"),
    "type of self": (
        "class A:\n  w = one()\n  def __call__(self, x): return x * type(self).w\nf = A()",
        "old = A.w; A.w = five()",
    ),
    "property": (
        "g = one()\nclass A:\n  @property\n  def w(self): return g\na = A()\nf = lambda x: x * a.w",
        "old = g; g = five()",
    ),
    "static method": (
        "g = one()\nclass A:\n  @staticmethod\n  def w(): return g\nf = lambda x: x * A.w()",
        "old = g; g = five()",
    ),
    "class method": (
        "class A:\n  g = one()\n  @classmethod\n  def w(cls): return cls.g\nf = lambda x: x * A().w()",
        "old = A.g; A.g = five()",
    ),
    "super": (
        (
            "g = one()\nclass A:\n  def w(self): return g\nclass B(A):\n  def w(self): return super().w()\n"
            "b = B()\nf = lambda x: x * b.w()"
        ),
        "old = g; g = five()",
    ),
    "module": ("c = types.ModuleType('c'); c.w = one()\nf = lambda x: x * c.w", "old = c.w; c.w = five()"),
    "__getattr__": (
        "d = {'w': one()}\nclass A:\n  def __getattr__(self, name): return d[name]\na = A()\nf = lambda x: x * a.w",
        "old = d['w']; d['w'] = five()",
    ),
    "getattr": ("a = NS(w1=one())\nf = lambda x: x * getattr(a, f'w{1}')", "old = a.w1; a.w1 = five()"),
    "getattr's default": ("a = NS()\nf = lambda x: x * getattr(a, 'w', 1)", "a.w = five()"),
    "hasattr": ("a = NS()\ng = lambda a: a.w if hasattr(a, 'w') else 1\nf = lambda x: x * g(a)", "a.w = five()"),
    "get's default": ("d = {}\nf = lambda x: x * d.get('w', 1)", "d['w'] = five()"),
    "globals": ("w = one()\nf = lambda x: x * globals()['w']", "old = w; w = five()"),
    "partial": ("d = [one()]\nf = functools.partial(lambda x, d: x * d[0], d=d)", "old = d[0]; d[0] = five()"),
    "default": ("d = NS(w=one())\ndef f(x, *, d=d): return x * d.w", "old = d.w; d.w = five()"),
    "nonlocal": (
        (
            "def make(w):\n  def put(v):\n    nonlocal w\n    w = v\n  return put, lambda x: x * w\n"
            "old = one(); put, f = make(old)"
        ),
        "put(five())",
    ),
    "slots": ("class A: __slots__ = ('w',)\na = A(); a.w = one()\nf = lambda x: x * a.w", "old = a.w; a.w = five()"),
    "named tuple": ("P = collections.namedtuple('P', 'w'); old = p = P(one())\nf = lambda x: x * p.w", "p = P(five())"),
    "deque": ("old = one(); q = collections.deque([old], 1)\nf = lambda x: x * q[-1]", "q.append(five())"),
    "ordered": ("old = one(); d = collections.OrderedDict(w=old)\nf = lambda x: x * d['w']", "d['w'] = five()"),
    "UserDict": ("old = one(); d = collections.UserDict(w=old)\nf = lambda x: x * d['w']", "d['w'] = five()"),
    "set": (
        "class A: pass\na = A(); a.w = old = one(); s = {a}\nf = lambda x: x * sum(a.w for a in s)",
        "a.w = five()",
    ),
    "thread's": ("t = threading.local(); t.w = old = one()\nf = lambda x: x * t.w", "t.w = five()"),
    "context": (
        "v = contextvars.ContextVar('v'); old = one(); v.set(old)\nf = lambda x: x * v.get()",
        "v.set(five())",
    ),
    "cache": (
        "ws = iter([1.0, 5.0]); load = functools.cache(lambda: pb.asarray(next(ws))); load()\nf = lambda x: x * load()",
        "load.cache_clear(); load()",
    ),
    "either": ("a = NS(w=one()); b = NS(w=one())\nf = lambda x: x * (a if a else b).w", "old = a.w; a.w = five()"),
    "appended": ("ws = [one()]\nf = lambda x: x * sum(ws)", "ws.append(pb.asarray(4.0))"),
    "was None": ("w = None\nf = lambda x: x if w is None else x * w", "w = five()"),
    "was a number": ("w = 1.0\nf = lambda x: x * w", "w = five()"),
    "shape": ("w = pb.ones(1)\nf = lambda x: x * len(w)", "w = pb.ones(5)"),
}
CODE = {
    "helper": ("def g(x): return x\ndef f(x): return g(x)", "def g(x): return 5 * x"),
    "helper's helper": ("def h(x): return x\ndef g(x): return h(x)\nf = lambda x: g(x)", "def h(x): return 5 * x"),
    "code": ("def f(x): return x", "f.__code__ = (lambda x: 5 * x).__code__"),
    "builtin": ("f = lambda x: abs(x)", "def abs(x): return 5 * x"),
    "ours": ("g = pb.positive\nf = lambda x: 3 - 2 * g(x)", "g = pb.negative"),
    "method": ("class A:\n  def g(self, x): return x\na = A()\nf = lambda x: a.g(x)", "A.g = lambda _, x: 5 * x"),
    "on instance": ("class A:\n  def g(self, x): return x\na = A()\nf = lambda x: a.g(x)", "a.g = lambda x: 5 * x"),
    "class": (
        "class A:\n  def __call__(s, x): return x\nf = A()",
        "class B:\n  def __call__(s, x): return 5 * x\nf = B()",
    ),
    "forward": ("class A(nn.Module):\n  def forward(s, x): return x\nf = A()", "A.forward = lambda _, x: 5 * x"),
    "appended": ("gs = []\ndef f(x):\n  for g in gs: x = g(x)\n  return x", "gs.append(lambda x: 5 * x)"),
    "replaced": ("gs = [abs]\ndef f(x):\n  for g in gs: x = g(x)\n  return x", "gs[0] = lambda x: 5 * x"),
    "reordered": (
        "gs = collections.OrderedDict(a=abs, b=lambda x: 5 * x)\nf = lambda x: next(iter(gs.values()))(x)",
        "gs.move_to_end('a')",
    ),
    "in a sequence": (
        "def g(x): return x\nclass A(nn.Module):\n  def forward(s, x): return g(x)\nf = nn.Sequential(A())",
        "def g(x): return 5 * x",
    ),
    "sequence grows": ("f = nn.Sequential(abs)", "f.append(lambda x: 5 * x)"),
    "sequence changes": ("f = nn.Sequential(abs)", "setattr(f, '0', lambda x: 5 * x)"),
    "compiled method": (
        "def g(x): return x\nclass A(nn.Module):\n  @pb.jit\n  def h(s, x): return g(x)\na = A()\nf = lambda x: a.h(x)",
        "def g(x): return 5 * x",
    ),
    "custom rule": (
        "def g(x): return x\nf = pb.custom_jvp(lambda x: g(x)); f.defjvp(lambda p, t: (p[0], t[0]))",
        "def g(x): return 5 * x",
    ),
    "static method replaced": (
        "class A: g = staticmethod(lambda x: x)\na = A()\nf = lambda x: a.g(x)",
        "A.g = staticmethod(lambda x: 5 * x)",
    ),
    "property replaced": (
        "class A: k = property(lambda s: 1)\na = A()\nf = lambda x: x * a.k",
        "A.k = property(lambda s: 5)",
    ),
    "text that picks an array": ("k = 'a'; w = {'a': one(), 'b': five()}\nf = lambda x: x * w[k]", "k = 'b'"),
    "text": ("mode = 'a'\nf = lambda x: x if mode == 'a' else 5 * x", "mode = 'b'"),
    "nested": ("def g(x): return x\nh = pb.jit(lambda x: g(x))\nf = lambda x: h(x)", "def g(x): return 5 * x"),
    "grad": ("def g(x): return x\nf = pb.grad(lambda x: g(x))", "def g(x): return 5 * x"),
    "loop": ("def g(x): return x\nf = lambda x: pb.fori_loop(0, 1, lambda i, x: g(x), x)", "def g(x): return 5 * x"),
    "decorated": ("def g(x): return x\nf = functools.singledispatch(lambda x: g(x))", "def g(x): return 5 * x"),
}


@pytest.mark.parametrize("name", [*(f"array: {name}" for name in ARRAYS), *(f"code: {name}" for name in CODE)])
def test_a_change_outside_is_seen(name):
    kind, _, case = name.partition(": ")
    source, change = (ARRAYS if kind == "array" else CODE)[case]
    cell, counted, _ = notebook(source)
    f = pb.jit(counted)
    assert [f(1.0), f(1.0)] == [1, 1]
    exec(change, cell)
    assert [f(1.0), f(1.0)] == [5, 5]


def test_a_module_that_is_reloaded(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "edited_helpers.py").write_text("def g(x): return x")
    module = importlib.import_module("edited_helpers")

    def imports(x):
        from edited_helpers import g

        return g(x)

    functions = [pb.jit(lambda x: module.g(x)), pb.jit(imports)]
    assert [f(1.0) for f in functions] == [1, 1]
    (tmp_path / "edited_helpers.py").write_text("def g(x): return 5 * x")
    importlib.reload(module)
    assert [f(1.0) for f in functions] == [5, 5]
    del sys.modules["edited_helpers"]


def test_a_layer_is_appended():
    class Net(nn.Module):
        def forward(self, x):
            return functools.reduce(lambda x, layer: layer(x), self.layers, x)

    model = Net()
    model.layers = [nn.Linear(1, 1)]
    f, x = pb.jit(lambda x: model(x)), np.ones((1, 1), "float32")
    f(x)
    model.layers.append(nn.Linear(1, 1))
    np.testing.assert_allclose(f(x), model(x), rtol=1e-5)


def test_a_class_attribute_that_the_function_binds():
    class Total:
        value = pb.asarray(0.0)

    @pb.jit
    def add(x):
        Total.value = Total.value + x

    for _ in range(3):
        add(2.0)
    assert Total.value == 6


FROZEN = {
    "rate": ("rate = 1.0\nf = lambda x: x * rate", "rate = 5.0"),
    "c.rate": ("c = NS(rate=1.0)\nf = lambda x: x * c.rate", "c = NS(rate=5.0)"),
    'c["rate"]': ("c = {'rate': 1.0}\ng = lambda x, c: x * c['rate']\nf = lambda x: g(x, c)", "c['rate'] = 5.0"),
    "A.rate": ("class A: rate = 1\nf = lambda x: x * A.rate", "A.rate = 5"),
    "table": ("table = np.ones(1)\nf = lambda x: (x * table)[0]", "table[0] = 5"),
    "other": ("other = np.ones(1)\nf = lambda x: (x * other)[0]", "other = np.full(1, 5.0)"),
    "terms": ("terms = [1.0]\nf = lambda x: x * sum(terms)", "terms.append(4.0)"),
    "k": ("k = 0; w = [one(), five()]\nf = lambda x: x * w[k]", "k = 1"),
    "long": ("long = np.ones(100_001)\nf = lambda x: x * long.max()", "long[54_321] = 5"),
    "strided": ("strided = np.ones((50, 50))[::-2, 1:]\nf = lambda x: x * strided.max()", "strided[7, 7] = 5"),
    "column": ("column = np.ones((4, 4))[:, 1]\nf = lambda x: x * column.max()", "column[2] = 5"),
    "shaped": ("shaped = np.ones((1, 5))\nf = lambda x: x * len(shaped)", "shaped.resize(5, 1)"),
    "many[39][59]": ("many = [[1.0] * 60 for _ in range(40)]\nf = lambda x: x * np.max(many)", "many[39][59] = 5.0"),
    "flat": ("flat = [1.0] * 500\nf = lambda x: x * max(flat)", "flat[400] = 5.0"),
    "rows": ("rows = [NS(a=1) for _ in range(500)]\nf = lambda x: x * max(r.a for r in rows)", "rows[400].a = 5"),
    "arrays": (
        "arrays = {n: np.ones(2) for n in range(500)}\nf = lambda x: x * arrays[len(arrays) - 1][0]",
        "arrays[499][0] = 5",
    ),
    "packed": ("packed = array.array('d', [1])\nf = lambda x: x * packed[0]", "packed[0] = 5"),
    "sparse": (
        "sparse = scipy.sparse.csr_array(np.eye(2))\nf = lambda x: x * sparse.toarray().max()",
        "sparse.data[0] = 5",
    ),
    "ratio": ("import fractions\nratio = fractions.Fraction(1)\nf = lambda x: x * float(ratio)", "ratio *= 5"),
    "exact": ("import decimal\nexact = decimal.Decimal(1)\nf = lambda x: x * float(exact)", "exact *= 5"),
    "part": ("part = slice(1)\nf = lambda x: x * pb.ones(9)[part].sum()", "part = slice(5)"),
    "curve": ("curve = np.poly1d([1.0])\nf = lambda x: x * curve(0.0)", "curve[0] = 5"),
    "chain": ("chain = collections.ChainMap({}, {'w': one()})\nf = lambda x: x * chain['w']", "chain['w'] = five()"),
    "view": ("d = {'a': 1.0}; view = d.values()\nf = lambda x: x * sum(view)", "d['a'] = 5.0"),
    "named": ("named = 1.0\nf = lambda x: x * globals()['named']", "named = 5.0"),
    "Meta.k": ("class Meta(type): k = 1\nclass A(metaclass=Meta): pass\nf = lambda x: x * A.k", "Meta.k = 5"),
    "lazy.k": (
        "class A: k = functools.cached_property(lambda s: 1)\nlazy = A()\nf = lambda x: x * lazy.k",
        "lazy.k = 5",
    ),
    "got.k": ("import operator\ngot = NS(k=1); g = operator.attrgetter('k')\nf = lambda x: x * g(got)", "got.k = 5"),
    "case.k": ("case = NS(k=1)\ndef f(x):\n  match case:\n    case NS(k=k): return x * k", "case.k = 5"),
    "layer.negative_slope": ("layer = nn.LeakyReLU(1.0)\nf = lambda x: -layer(-x)", "layer.negative_slope = 5.0"),
    "slope": (
        (
            "slope = 1.0\nclass F(pb.autograd.Function):\n  def forward(s, x): return x\n"
            "  def backward(s, d): return d * slope\nf = pb.grad(lambda x: F()(x))"
        ),
        "slope = 5.0",
    ),
    "zero": ("zero = 0.0\nf = lambda x: 3 - pb.copysign(2 * x, zero)", "zero = -0.0"),
    "inner": ("inner = 1.0\nf = lambda x: pb.fori_loop(0, 1, lambda i, x: x * inner, x)", "inner = 5.0"),
    "nested": ("nested = 1.0\ng = pb.jit(lambda x: x * nested)\nf = lambda x: g(x)", "nested = 5.0"),
}


@pytest.mark.parametrize("name", FROZEN)
def test_a_frozen_value_stays_and_its_change_is_told_once(name, clock, python_calls):
    source, change = FROZEN[name]
    cell, _, _ = notebook(source)
    f = pb.jit(cell["f"])
    assert f(1.0) == 1
    exec(change, cell)
    with pytest.warns(pb.SurpriseWarning, match=r"(test_outside\.py|<string>), line") as caught:
        assert f(1.0) == 1
    assert [str(warning.message).partition(" has changed")[0] for warning in caught] == [f"jit: {name}"]
    exec(change, cell)
    for _ in range(FREE_AUDITS):
        assert f(1.0) == 1
    assert python_calls(f, 1.0) == []


@pytest.mark.parametrize("call", ["np.multiply, x, x, min(k, 2)", "lambda a, by=min(k, 2): a * by, x, x"])
def test_a_number_that_a_callback_keeps_is_told_of_when_it_differs(call):
    cell, _, _ = notebook(f"k = 2\nf = lambda x: pb.pure_callback({call})")
    f = pb.jit(cell["f"])
    assert f(1.0) == 2
    cell["k"] = 3
    assert f(1.0) == 2
    cell["k"] = 1
    with pytest.warns(pb.SurpriseWarning, match="k has changed"):
        f(1.0)


def test_eval_has_the_globals_searched_but_not_their_importer():
    cell, _, _ = notebook("job, __loader__ = NS(w=one()), NS(w=one())\nf = lambda x: eval('x')")
    nodes = Survey(cell["f"], (), {}, ()).nodes
    assert [id(cell[name].w) in nodes for name in ("job", "__loader__")] == [True, False]


def test_a_change_in_the_environment_is_told(monkeypatch):
    monkeypatch.setenv("GAIN", "1")
    f = pb.jit(lambda x: x * float(os.getenv("GAIN")))
    assert f(1.0) == 1
    monkeypatch.setenv("GAIN", "5")
    with pytest.warns(pb.SurpriseWarning, match=r"os\.environ has changed"):
        f(1.0)


def test_a_change_is_told_when_it_comes_to_matter():
    epoch = 0
    f = pb.jit(lambda x: x if epoch < 3 else 5 * x)
    for epoch in range(3):  # noqa: B007
        assert f(1.0) == 1
    epoch = 3
    for _ in range(2):
        with warnings.catch_warnings(action="error"), pytest.raises(pb.SurpriseWarning, match="epoch has changed"):
            f(1.0)


HARMLESS = {
    "counter": ("n = 0\ndef f(x):\n  global n\n  n += 1\n  return x", "n += 1"),
    "log": ("log = []\ndef f(x):\n  log.append('traced')\n  return x", "log.append(one())"),
    "loop variable": ("i = 0\nf = lambda x: x", "i += 1"),
    "printed": ("i = 0; s = ''\ndef f(x):\n  print(f'{i}', s)\n  return x", "i += 1; s += '.'"),
    "printed whole": ("c = {'tag': ''}\ndef f(x):\n  print(c)\n  return x", "c['tag'] += '.'"),
    "field": ("s = NS(step=0, w=one(), rate=1.0)\nf = lambda x: x * s.w * s.rate", "s.step += 1; s.w = one()"),
    "entry": ("s = dict(step=0, rate=1.0)\nf = lambda x: x * s['rate']", "s['step'] += 1; s[s['step']] = 0"),
    "passed on": (
        (
            "@dataclasses.dataclass\nclass S:\n  w: object\n  step: int\ns = S(one(), 0)\n"
            "g = lambda s: s.w\nf = lambda x: x * g(s)"
        ),
        "s = S(one(), s.step + 1)",
    ),
    "trainer": (
        (
            "class T:\n  def __call__(self, x): return x * self.opt.step()\n"
            "f = T(); f.step = 0; f.losses = []; f.opt = NS(step=lambda: 1)"
        ),
        "f.step += 1; f.losses.append(one()); f.status = str(f.step)",
    ),
    "method that is not called": (
        (
            "class M(nn.Module):\n  def forward(self, x): return x\n"
            "  def train(self): self.step += 1\nf = M(); f.step = 0"
        ),
        "f.train()",
    ),
    "equal": ("rate = 1.0; s = 'ab'\nf = lambda x: x * rate * (s == 'ab')", "rate = float('1'); s = ''.join('ab')"),
    "logger": ("import logging\nlog = logging.getLogger('a')\nf = lambda x: log.debug('') or x", "log.info('')"),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_a_change_in_what_is_not_read_costs_nothing(name, python_calls):
    source, change = HARMLESS[name]
    cell, counted, traces = notebook(source)
    f = pb.jit(counted)
    for _ in range(3):
        assert f(1.0) == 1
        exec(change, cell)
    assert (python_calls(f, 1.0), len(traces)) == ([], 1)


@pytest.fixture
def clock(monkeypatch):
    """Stands still, but for what the test adds to its only entry."""
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", functools.partial(now.__getitem__, 0))
    return now


@pytest.mark.on_cpu
def test_a_number_without_effect_is_left_to_audits(clock, python_calls):
    step = 0
    f = pb.jit(lambda x: x if step < 100 else 5 * x)
    for step in range(12):  # noqa: B007
        assert f(1.0) == 1
    step = 12
    assert python_calls(f, 1.0) == []
    step, clock[0] = 100, 1.0
    with pytest.warns(pb.SurpriseWarning, match="step has changed"):
        f(1.0)


def test_a_text_without_effect_is_left_to_audits(clock):
    cell, counted, traces = notebook("tag = ''\nf = lambda x: 5 * x if tag == 'last' else x")
    f = pb.jit(counted)
    for cell["tag"] in map(str, range(50)):
        assert f(1.0) == 1
    assert len(traces) == 9
    clock[0] = 1.0
    for cell["tag"], expected in [("last", 5), ("0", 1), ("last", 5)]:
        assert f(1.0) == expected


@pytest.mark.parametrize(("size", "where", "delay"), [(2000, 1234, 0), (9000, slice(4000, 5000), 0), (9000, 1234, 1.0)])
def test_a_late_change_to_an_array_is_told_at_once_or_by_the_next_audit(size, where, delay, clock):
    data = np.ones(size)
    f = pb.jit(lambda x: x * data.max())
    for _ in range(20):
        f(1.0)
    data[where] = 5
    clock[0] += delay
    with pytest.warns(pb.SurpriseWarning, match="data has changed"):
        f(1.0)


def test_the_objects_that_arguments_hold_are_read_afresh():
    class Options:
        gain = 1.0

    class Net(nn.Module):
        def __init__(self):
            self.options = SimpleNamespace(gain=1.0)

        def forward(self, x):
            return x * self.options.gain

    net, options = Net(), Options()
    f = pb.jit(lambda net, options: net(options.gain), static_argnums=1)
    assert [f(net, options), f(net, options)] == [1, 1]
    net.options.gain = 5.0
    assert f(net, options) == 5
    options.gain = 2.0
    assert f(net, options) == 10
    Net.forward = lambda self, x: -x
    assert f(net, options) == -2


@dataclasses.dataclass(frozen=True)
class Box:
    value: object


@dataclasses.dataclass
class Marked:
    value: object = dataclasses.field(metadata={"static": True})


class Holder(nn.Module):
    def __init__(self, value):
        self.value = value


NESTINGS = [
    (Box, lambda x: x.value, 0),
    (lambda v: (Box((v,)),), lambda x: x[0].value[0], 0),
    (lambda v: frozenset([v]), min, 0),
    (Marked, lambda x: x.value, ()),
    (lambda v: Holder(Marked(v)), lambda x: x.value.value, ()),
    (lambda v: Holder(frozenset([v])), lambda x: min(x.value), ()),
]


@pytest.mark.parametrize(("wrap", "unwrap", "static"), NESTINGS)
def test_settings_that_are_equal_but_not_alike(wrap, unwrap, static):
    values = [1, 1.0, True, 0.0, -0.0]
    f = pb.jit(lambda x: list(map(repr, values)).index(repr(unwrap(x))), static_argnums=static)
    assert [f(wrap(value)) for value in values * 2] == [0, 1, 2, 3, 4] * 2


def test_attributes_that_are_no_fields():
    @dataclasses.dataclass
    class Model:
        w: float
        scale = 1.0

        @functools.cached_property
        def square(self):
            return self.w**2

    model = Model(3.0)
    assert model.square == 9
    slope = pb.grad(lambda m: m.square * m.scale)
    compiled, inside = pb.jit(slope), pb.jit(lambda holder: slope(holder.value))
    for model.scale in (5.0, 2.0, pb.asarray(4.0)):
        assert [slope(model).w, compiled(model).w, inside(Holder(model)).w] == [6 * model.scale] * 3
    assert pb.fori_loop(0, 2, lambda i, m: Model(m.w * 2), model).w == 12


@pytest.mark.parametrize(
    ("argument", "change"),
    [
        ([], lambda c, x: c.append(x)),
        ({"a": {"w": 1.0}}, lambda c, x: c["a"].update(w=x)),
        ([1.0], lambda c, x: c.pop()),
        (Holder(0), lambda c, x: setattr(c, "value", 1)),
    ],
)
def test_a_change_to_the_copy_of_an_argument_is_told_unless_it_is_returned(argument, change):
    with pytest.warns(pb.SurpriseWarning, match=r"(?s)in its argument cache, but has only a copy.*Return cache"):
        pb.jit(lambda cache, x: (change(cache, x), x)[1])(argument, 1.0)
    pb.jit(lambda cache, x: (change(cache, x), cache)[1])(argument, 1.0)


@pytest.mark.parametrize("passed", [False, True])
def test_a_change_to_a_scipy_matrix_that_is_an_operand_is_told(passed):
    layer = nn.Identity()
    layer.graph = scipy.sparse.csr_array(np.eye(2))
    if passed:
        spread = functools.partial(pb.jit(lambda model, x: x @ model.graph), layer)
    else:
        spread = pb.jit(lambda x: x @ layer.graph)
    assert spread(np.ones(2)).tolist() == spread(np.ones(2)).tolist() == [1, 1]
    layer.graph.data[0] = 5
    with pytest.warns(pb.SurpriseWarning, match="csr_array that is part of an argument" if passed else "layer.graph"):
        spread(np.ones(2))
