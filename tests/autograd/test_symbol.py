from xml.etree import ElementTree

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pullback as pb
from pullback import autograd as ag
from pullback.core import drawing
from pullback.core.staging import stage_closed
from pullback.core.types import FLOAT64, Type

X, NEW = np.array([0.5, 1.0, 2.0]), np.array([3.0, -1.0, 0.25])


def model(xp, a, b):
    return xp.where(a > 0.75, a * a, b) + a[a.argmax()] * xp.floor(b) + X


def test_a_symbol_runs_on_new_inputs(variable, transform):
    a, b = variable(X), variable(X + 1)
    with ag.record():
        y = model(pb, a, b)
    symbol = ag.get_symbol(y)
    y.backward()
    assert symbol.list_arguments() == ["var0", "var1"]
    assert_allclose(transform(symbol)(NEW, var1=-NEW), model(np, NEW, -NEW))
    with pytest.raises(TypeError, match="var0, var1"):
        symbol(NEW)
    with pytest.raises(ValueError, match=r"var1 is float64\[3\]"):
        symbol(NEW, NEW[:2])


def test_loops_calls_and_gradients_are_in_it(variable, transform):
    x = variable(X)
    with ag.record():
        y = pb.jit(pb.sin)(pb.while_loop(lambda v: v.max() < 5, lambda v: v * 2, x))
    with ag.record():
        z = x[x.argmax()] ** 2
    symbol = ag.get_symbol([y, ag.grad(z, x, create_graph=True), x])
    assert symbol.list_arguments() == ["var0"]
    assert_allclose(transform(symbol)(NEW), [np.sin(2 * NEW), [6, 0, 0], NEW])
    assert_allclose(pb.grad(lambda v: symbol(v)[0].sum())(NEW), 2 * np.cos(2 * NEW))


def texts(svg):
    return [node.text for node in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]


def test_printing_and_drawing(variable):
    x = variable(X)
    with ag.record():
        symbol = ag.get_symbol(pb.sin(x) * x)
    assert "sin(var0)" in str(symbol)
    assert symbol.to_dot().count("->") == 3
    assert texts(symbol._repr_svg_())[::2] == ["var0", "sin", "multiply"]


def test_names_stay_text():
    program = stage_closed(lambda x: [-x], [Type((), FLOAT64)])
    names = {program.inputs[0]: '"]<script>\\N&\n'}
    assert texts(drawing.to_svg(program, names))[0] == '"]<script>\\N&\\n'
    assert r'label="&quot;]&lt;script&gt;\\N&amp;\\n\nfloat64[]"' in drawing.to_dot(program, names)
