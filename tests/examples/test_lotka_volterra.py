import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.optimize import least_squares

EXAMPLES = Path(__file__).parents[2] / "examples"
demo = SimpleNamespace(**runpy.run_path(EXAMPLES / "lotka_volterra.py"))
TIMES, COUNTS = demo.read_counts(EXAMPLES / "pelts.csv")
BY_SCIPY = np.array([0.54016, 0.027165, 0.79639, 0.023695, 34.602, 5.8445])


def simulate(parameters, times):
    a, b, c, d, *start = parameters
    slope = lambda _, y: [y[0] * (a - b * y[1]), y[1] * (d * y[0] - c)]
    return solve_ivp(slope, times[[0, -1]], start, "DOP853", times, rtol=1e-12, atol=1e-12).y.T


def test_it_prints_the_fit_and_saves_a_plot(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    demo.main([])
    words = capsys.readouterr().out.split()
    assert {"0.5402", "0.0272", "0.7964", "0.0237", "34.6024", "5.8445", "2.0187", "microseconds"} <= set(words)
    assert Path("lotka_volterra.png").read_bytes().startswith(b"\x89PNG")


def test_it_runs_without_matplotlib(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    demo.main([])
    assert "pip install matplotlib" in capsys.readouterr().out


def test_standard_errors_match_finite_differences_of_scipys_integrator():
    theta, squares, errors = demo.fit(TIMES, COUNTS)
    best = np.exp(theta)
    np.testing.assert_allclose([*best, squares], [*BY_SCIPY, 2.01866], rtol=2e-5)

    f = lambda step: np.sum(np.log(simulate(best + step, TIMES) / COUNTS) ** 2)
    steps = np.diag(2e-4 * best)
    hessian = np.zeros((6, 6))
    for i, j in zip(*np.triu_indices(6), strict=True):
        u, v = steps[i], steps[j]
        hessian[i, j] = hessian[j, i] = (f(u + v) - f(u - v) - f(v - u) + f(-u - v)) / (4 * u[i] * v[j])
    np.testing.assert_allclose(errors, np.sqrt(np.diag(np.linalg.inv(hessian / 2)) * squares / (42 - 6)), rtol=1e-3)


@pytest.mark.parametrize(("time_unit", "hare_unit", "lynx_unit"), [(1, 1, 1), (365, 1e6, 1e3), (1e-3, 1e-4, 10)])
def test_it_recovers_parameters_from_uneven_times_in_any_units(time_unit, hare_unit, lynx_unit):
    true = np.array([1.5, 1.0, 3.0, 1.0, 1.0, 1.0])
    times = np.sort(np.random.default_rng(0).uniform(5, 15, 21))
    theta, _, _ = demo.fit(times * time_unit, simulate(true, times) * [hare_unit, lynx_unit])
    units = np.array([*(1 / (time_unit * np.array([1, lynx_unit, 1, hare_unit]))), hare_unit, lynx_unit])
    np.testing.assert_allclose(np.exp(theta), true * units, rtol=1e-4)


@pytest.mark.parametrize("wild", [30.0, 800.0, np.nan])
def test_the_integrator_gives_up_on_wild_rates(wild):
    assert float(demo.value_and_gradient(np.array([wild, 0, wild, 0, 1, 2]), TIMES, COUNTS)[0]) == np.inf


def test_it_fits_around_missing_counts_and_says_so(tmp_path, monkeypatch, capsys):
    cells = COUNTS.astype(object)
    cells[0, 0], cells[3, 1], cells[7], cells[12, 0] = "NA", "", ("NaN", "#N/A"), ""
    path = tmp_path / "counts.csv"
    path.write_text("year,hare,lynx\n" + "".join(f"{t},{h},{x}\n" for t, (h, x) in zip(TIMES, cells, strict=True)))
    seen = np.vectorize(lambda cell: not isinstance(cell, str))(cells)
    misfits = lambda parameters: np.log(simulate(parameters, TIMES) / COUNTS)[seen]
    expected = least_squares(misfits, BY_SCIPY, x_scale=BY_SCIPY, xtol=1e-12, ftol=1e-12)

    theta, squares, errors = demo.fit(*demo.read_counts(path))
    np.testing.assert_allclose([*np.exp(theta), squares], [*expected.x, 2 * expected.cost], rtol=1e-4)
    curvature = np.asarray(demo.hessian(theta, TIMES, np.where(seen, COUNTS, np.nan))) / 2
    np.testing.assert_allclose(errors**2, np.exp(2 * theta) * np.diag(np.linalg.inv(curvature)) * squares / (37 - 6))
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    demo.main([str(path)])
    assert "Fitted around 5 missing counts: hare at 1900, lynx at 1903, hare at 1907" in capsys.readouterr().out


def test_constant_counts_have_no_standard_errors():
    assert np.isnan(demo.fit(TIMES, np.full_like(COUNTS, 5.0))[2]).all()


def table(header, row, end="\n"):
    rows = [(0, 30, 4), (1, 47.25, 6), (2.5, 70, 9.5), (3, 77, 35)]
    return end.join([header, *(row.format(t=t, hare=hare, lynx=lynx) for t, hare, lynx in rows)])


CLEAN = table("year,hare,lynx", "{t},{hare},{lynx}")


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        table("# year, hare and lynx, as counted\nYear, Lynx, Hare", "{t}, {lynx}, {hare}"),
        table("\ufeffsep=;\r\nA title\r\n\r\nPrey;Predators;Time", "{hare};{lynx};{t}", "\r\n").replace(".", ","),
        table('"Site","Day","Hares (per day, mean)","lynx_pelts",', '"Fort, north","{t}","{hare}","{lynx}",') + "\n,,,",
        table("t\thare\tlynx", "{t}\t{hare}\t{lynx}", "\r \r"),
        table("# t hare lynx", "  {t:.18e}  {hare:.18e}  {lynx:.18e} "),
        "year,hare,lynx\n3,77,35\n2.5,70,9.5\n# a note\n0,30,4\n1,47.25,6\n",
    ],
)
def test_files_as_people_save_them(text, tmp_path):
    (tmp_path / "counts.csv").write_bytes(text.encode())
    times, counts = demo.read_counts(tmp_path / "counts.csv")
    assert times.tolist() == [0, 1, 2.5, 3]
    assert counts.tolist() == [[30, 4], [47.25, 6], [70, 9.5], [77, 35]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "No such file"),
        ("", "no line names the three columns"),
        (CLEAN.replace("year,hare,lynx\n", ""), "no line names the three columns"),
        (CLEAN.replace("lynx", "lynx,lynx_sd"), "line 1: the lynx column could be 'lynx' or 'lynx_sd'"),
        (CLEAN.replace("47.25", "0"), "line 3: the hare value is 0, .* above 0"),
        (CLEAN.replace("9.5", "-9.5"), "line 4: the lynx value is -9.5, .* above 0"),
        (CLEAN.replace("2.5", "NA"), "line 4: the time value is missing"),
        (CLEAN.replace("47.25", "").replace(",", " "), "line 3: the lynx value is missing, or one before it"),
        (CLEAN.replace("47.25", "").replace("35", ""), "need 7 counts.* There are 3 hare and 3 lynx"),
        (CLEAN.replace(",35", ""), "line 5: the lynx value is missing"),
        (CLEAN.replace("47.25", "inf"), "line 3: the hare value 'inf' is not a plain number"),
        (CLEAN.replace("47.25", '"47,250"'), "line 3: '47,250' could be thousands or decimals"),
        (CLEAN.replace("47.25", "47.250").replace(",", ";"), "line 3: '47.250' could be thousands or decimals"),
        (CLEAN.replace("47.25", "47,25"), "line 3: 4 values under 3 names"),
        (CLEAN.replace("2.5", "#REF!"), "line 4: the time value '#REF!' is not a plain number"),
        (CLEAN.replace("2.5", "1.0"), "line 4: the time 1.0 appears twice"),
        (CLEAN.replace("3,77,35", ""), "at least 4 rows of counts, and there are 3"),
    ],
)
def test_bad_files_get_a_message(text, message, tmp_path):
    if text is not None:
        (tmp_path / "counts.csv").write_text(text)
    with pytest.raises(SystemExit, match=f"counts.csv: .*{message}"):
        demo.main([str(tmp_path / "counts.csv")])


def test_utf_16_is_named(tmp_path):
    (tmp_path / "counts.txt").write_text(CLEAN.replace(",", "\t"), encoding="utf-16", newline="\r\n")
    with pytest.raises(SystemExit, match=r"counts\.txt: .*UTF-16.*Save it as CSV UTF-8"):
        demo.main([str(tmp_path / "counts.txt")])


def test_a_windows_file_in_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "counts.txt").write_text("Relevés\n" + CLEAN, encoding="cp1252", newline="\r\n")
    assert demo.read_counts(Path("~/counts.txt"))[1].tolist() == [[30, 4], [47.25, 6], [70, 9.5], [77, 35]]
