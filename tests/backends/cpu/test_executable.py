import numpy as np
import pytest

from pullback.backends.cpu.executable import compile_program
from pullback.core.staging import stage_closed
from pullback.core.types import FLOAT64, Type
from pullback.transforms.loop import stack_length


@pytest.mark.parametrize("length", [0, 1, 1000])
def test_stacks_go_in_and_out(length):
    program = stage_closed(lambda x: [x * x, x, *stack_length(x)], [Type((3,), FLOAT64, stacked=True)])
    x = np.arange(3.0 * length).reshape(length, 3)
    squares, same, count = compile_program(program)(x)
    np.testing.assert_array_equal(squares, x * x, strict=True)
    np.testing.assert_array_equal(same, x, strict=True)
    assert count == length
