import numpy as np
import pytest

import pullback as pb


@pytest.fixture
def variable():
    def make(values, grad_req="write", dtype=np.float64):
        x = pb.asarray(values, dtype)
        x.attach_grad(grad_req)
        return x

    return make
