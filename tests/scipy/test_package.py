import inspect
import subprocess
import sys

import numpy as np
import pytest
import scipy.linalg
import scipy.special

import pullback as pb


def test_nothing_is_imported_before_it_is_used():
    script = """if True:
        import sys
        import pullback as pb
        loaded = lambda: {name for name in sys.modules if name.startswith(("scipy", "pullback.scipy"))}
        assert not loaded()
        import pullback.scipy.linalg
        assert not any(name.startswith(("scipy", "pullback.scipy.sp")) for name in loaded())
        assert pb.scipy.special.erf is pb.special.erf
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", pb.scipy.__all__)
def test_names_and_the_order_of_optional_arguments_are_scipys(name):
    ours, theirs = getattr(pb.scipy, name), getattr(scipy, name)
    assert set(ours.__all__) <= set(theirs.__all__)
    for function in (name for name in ours.__all__ if inspect.isfunction(getattr(theirs, name))):
        known = list(inspect.signature(getattr(theirs, function)).parameters.values())
        for n, p in enumerate(inspect.signature(getattr(ours, function)).parameters.values()):
            if p.kind is p.POSITIONAL_OR_KEYWORD:
                default = None if type(known[n].default) is object else known[n].default  # which stands for "not given"
                assert (p.name, p.default) == (known[n].name, default), function


def test_what_is_lacking_is_refused_by_name():
    with pytest.raises(AttributeError, match="odr"):
        _ = pb.scipy.odr
    with pytest.raises(NotImplementedError, match="`out`"):
        pb.scipy.special.zeta(2.0, out=np.ones(()))


def test_logsumexp():
    options = {"a": np.arange(6.0).reshape(2, 3), "axis": 1, "keepdims": True}
    np.testing.assert_allclose(pb.scipy.special.logsumexp(**options), scipy.special.logsumexp(**options), rtol=1e-15)
