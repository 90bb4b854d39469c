"""The two products on the way back through `x @ x.T` become one."""

import numpy as np
import pytest

import pullback as pb


@pytest.mark.parametrize(
    ("subscripts", "shape", "products"),
    [
        ("ik,jk->ij", (17, 17), 1),
        ("kbi,kbj->jbi", (16, 2, 16), 1),
        ("ikl,jkl->ij", (5, 4, 4), 1),
        ("ijk,lmk->imlj", (3, 3, 16), 1),
        ("ik,kj->ij", (17, 17), 2),
        ("ikl,jlk->ij", (4, 4, 4), 1),
    ],
)
def test_gradient_of_a_product_with_itself(subscripts, shape, products):
    rng = np.random.default_rng(0)
    (left, right), out = subscripts.split("->")[0].split(","), subscripts.split("->")[1]
    x = rng.standard_normal(shape)
    g = rng.standard_normal(np.einsum(subscripts, x, x).shape)
    gradient = pb.grad(lambda x, g: (g * pb.einsum(subscripts, x, x)).sum() + pb.sin(x).sum())
    expected = np.einsum(f"{out},{right}->{left}", g, x) + np.einsum(f"{out},{left}->{right}", g, x) + np.cos(x)
    np.testing.assert_allclose(pb.jit(gradient)(x, g), expected, atol=1e-12)
    assert pb.inspect(gradient, x, g).program.count("contract(") == products


def test_a_scaled_loss_does_not_overflow_half_precision():
    x, g = np.full((16, 16), 2.0**-10, np.float16), np.full((16, 16), 2.0**15, np.float16)
    gradient = pb.jit(pb.grad(lambda x, g: (g * (x @ x.T)).sum()))
    np.testing.assert_array_equal(gradient(x, g), np.full((16, 16), 2 * 16 * 2**5))


def test_a_squared_product_is_not_computed_again():
    both = pb.value_and_grad(lambda w, x: ((x @ w) ** 2).sum())
    assert pb.inspect(both, np.ones((20, 30)), np.ones((40, 20))).program.count("contract(") == 2
