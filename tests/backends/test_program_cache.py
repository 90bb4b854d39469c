"""A long program's code is found on disk before it is lowered."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pullback as pb
from pullback.backends.cpu import _runtime, executable
from pullback.backends.digests import digest
from pullback.core import installation
from pullback.jitted.function import traced_program

X = np.linspace(0, 1, 2000)


@pytest.fixture
def lowered(tmp_path, monkeypatch):
    """The programs that have been lowered, where every one counts as long and the package is as it was."""
    programs, build = [], executable.build_routine
    monkeypatch.setenv("PULLBACK_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(installation, "stamp", lambda: "unchanged")
    monkeypatch.setattr(executable, "_LONG_PROGRAM", 0)
    monkeypatch.setattr(executable, "build_routine", lambda p, *rest: programs.append(p) or build(p, *rest))
    return programs


def test_an_equal_program_is_not_lowered_and_its_data_stay_off_the_disk(lowered, tmp_path):
    data = np.random.default_rng(0).normal(size=2000)
    for own in data, data.copy():
        program = traced_program(lambda x: x * pb.asarray(own.tolist()), [X], {})  # noqa: B023
        np.testing.assert_array_equal(executable.compile_program(program)(X)[0], X * data)
    assert len(lowered) == 1
    assert not any(data[:8].tobytes() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_a_failure_of_code_from_the_disk_names_the_line_of_this_program(lowered):
    first = pb.jit(lambda x, i: x[i])
    second = pb.jit(lambda x, i: x[i])
    assert first(X, pb.asarray(3)) == second(X, pb.asarray(3)) == X[3]
    assert len(lowered) == 1
    with pytest.raises(IndexError, match=rf"2000.*line {second.__wrapped__.__code__.co_firstlineno}\b"):
        second(X, pb.asarray(2000))


def test_the_package_the_threads_and_the_donation_are_in_the_key(lowered, monkeypatch):
    program, threads = traced_program(pb.negative, [X], {}), _runtime.threads()
    executable.compile_program(program)
    executable.compile_program(program, {0: 0})
    monkeypatch.setattr(_runtime, "threads", lambda: threads + 1)
    executable.compile_program(program)
    for stamp in "changed", None, None:
        monkeypatch.setattr(installation, "stamp", lambda stamp=stamp: stamp)
        executable.compile_program(program)
    assert len(lowered) == 6


def test_a_damaged_entry_costs_only_time(lowered, tmp_path):
    program = traced_program(pb.negative, [X], {})
    executable.compile_program(program)
    for path in filter(Path.is_file, tmp_path.rglob("*")):
        path.write_bytes(path.read_bytes()[:-1])
    np.testing.assert_array_equal(executable.compile_program(program)(X)[0], -X)


def test_programs_that_differ_in_anything_have_different_names():
    functions = [
        lambda x, y: x - y,
        lambda x, y: y - x,
        lambda x, y: x - x,
        lambda x, y: x + y,
        lambda x, y: x * 0.0,
        lambda x, y: x * -0.0,
        lambda x, y: x.sum(0),
        lambda x, y: x.sum(1),
        lambda x, y: (x, y),
        lambda x, y: (y, x),
        lambda x, y: x.astype(pb.float16),
        lambda x, y: x.astype(pb.bfloat16),
        lambda x, y: x + pb.asarray([1.0, 2.0]),
        lambda x, y: x + pb.asarray([1.0, 3.0]),
        lambda x, y: pb.fori_loop(0, 9, lambda i, z: z * y, x),
        lambda x, y: pb.fori_loop(0, 9, lambda i, z: z / y, x),
        lambda x, y: pb.fori_loop(0, 8, lambda i, z: z / y, x),
    ]
    arguments = [[np.ones(shape), np.ones(shape)] for shape in [(2, 2), (3, 2)]]
    names = [[digest(traced_program(f, xs, {})).name for f in functions for xs in arguments] for _ in range(2)]
    assert names[0] == names[1]
    assert len(set(names[0])) == len(names[0])


def test_a_program_that_calls_python_has_no_name():
    assert digest(traced_program(lambda x: pb.pure_callback(np.sin, x, x), [X], {})) is None


def test_the_stamp_follows_the_files_and_is_withheld_after_an_edit(tmp_path):
    (tmp_path / "core").mkdir()
    shutil.copy(installation.__file__, tmp_path / "core")
    (source := tmp_path / "rules.py").write_text("one")
    script = "import installation, time; installation._SETTLED = {}; print(installation.stamp())"

    def stamp(imported):
        command = [sys.executable, "-S", "-c", script.format(imported)]
        return subprocess.check_output(command, env={**os.environ, "PYTHONPATH": tmp_path / "core"}, text=True).strip()

    before, status = stamp("time.time_ns()"), source.stat()
    assert stamp("time.time_ns()") == before != "None"
    while source.stat().st_ctime_ns == status.st_ctime_ns:
        source.write_text("two")
        os.utime(source, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert stamp("time.time_ns()") not in (before, "None")
    assert stamp(source.stat().st_ctime_ns - 1) == "None"
