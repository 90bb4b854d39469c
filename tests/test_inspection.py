import numpy as np
import pytest

import pullback as pb


def loss(x):
    y = pb.tanh(x)
    return (y * y).sum()


def test_shows_program_kernels_and_buffers(capsys):
    inspection = pb.inspect(pb.value_and_grad(loss), np.ones(10_000, np.float32))
    assert capsys.readouterr().out.strip() == str(inspection)
    assert "tanh(" in inspection.program
    first = loss.__code__.co_firstlineno
    assert f"# kernel 0: test_inspection.py, lines {first + 1}, {first + 2}" in inspection.kernels
    assert inspection.kernels.count("tanh(") == 1
    assert "# kernel 1" not in inspection.kernels
    assert "input0: float32[10000], 40000 bytes" in inspection.buffers
    assert "define" in inspection.source("cpu")


def test_runs_and_writes_nothing():
    count = pb.zeros(())

    def step(n):
        count[...] = count + 1
        return pb.while_loop(lambda x: x > 0, lambda x: x + 1, count) * n

    assert "repeat" in pb.inspect(pb.jit(step, static_argnums=0), 3).kernels
    assert count == 0


def test_unknown_device():
    with pytest.raises(ValueError, match="no back end for 'tpu'"):
        pb.inspect(loss, 1.0).source("tpu")
