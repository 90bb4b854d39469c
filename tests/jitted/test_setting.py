import copy
import types

import pullback as pb
from pullback.core.setting import Setting


def test_a_function_compiles_once_for_each_value_of_a_setting():
    holder, traces = types.SimpleNamespace(mode=Setting(None)), []
    inner = pb.jit(lambda: {None: 0, False: 1, True: 2}[holder.mode.get()])
    outer = pb.jit(lambda: traces.append(None) or inner())
    for value, expected in [(None, 0), (True, 2), (False, 1)] * 2:
        holder.mode.set(value)
        assert (inner(), outer()) == (expected, expected)
    holder.mode = copy.deepcopy(Setting(True))
    assert outer() == 2
    assert len(traces) == 3


def test_what_a_function_sets_is_set_at_each_call():
    mode = Setting(False)
    flip = pb.jit(lambda: mode.set(not mode.get()))
    assert [flip() or mode.get() for _ in range(4)] == [True, False] * 2
