import numpy as np
import pytest

import pullback as pb


def test_dlpack_shares_memory_both_ways():
    theirs = np.arange(6.0).reshape(2, 3).T
    ours, copied = pb.from_dlpack(theirs), pb.from_dlpack(theirs, copy=True)
    theirs += 1
    assert ours.tolist() == (copied + 1).tolist() == theirs.tolist()
    assert np.shares_memory(np.from_dlpack(ours), theirs)
    assert not np.from_dlpack(ours).flags.writeable


def test_dlpack_refuses_what_it_cannot_share():
    with pytest.raises(AttributeError, match="a list does not support DLPack"):
        pb.from_dlpack([1.0])
    with pytest.raises(TypeError, match="would drop the derivative"):
        pb.grad(np.from_dlpack)(1.0)
