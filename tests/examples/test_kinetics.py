import runpy
from pathlib import Path

import numpy as np
import pytest

example = runpy.run_path(Path(__file__).parents[2] / "examples" / "kinetics.py")


def test_the_fit_and_its_errors_are_those_of_scipys_integrator(tmp_path, capsys):
    example["main"](["--times", "12", "--plot", str(tmp_path / "fit.png")])
    truth, rates, errors, scipys_rates, _ = np.loadtxt(capsys.readouterr().out.splitlines()[1:4], usecols=range(1, 6)).T
    assert (abs(rates - truth) < 3 * errors).all()
    assert (abs(rates - scipys_rates) < 0.2 * errors).all()  # SciPy's one-sided differences leave it a little short

    times, seen = example["experiment"](12)
    residuals = lambda shift: example["readings"](times, *np.log(rates) + shift) - seen
    jacobian = np.stack([(residuals(h) - residuals(-h)) / 2e-4 for h in 1e-4 * np.eye(3)], 1)
    step, (squares,), *_ = np.linalg.lstsq(jacobian, residuals(0))
    np.testing.assert_allclose(step, 0, atol=2e-4)
    covariance = squares / (len(seen) - 3) * np.linalg.inv(jacobian.T @ jacobian)
    np.testing.assert_allclose(errors, rates * np.sqrt(np.diag(covariance)), 1e-3)
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")


def test_three_constants_need_readings():
    with pytest.raises(SystemExit, match="at least 10"):
        example["main"](["--times", "1"])
