from pathlib import Path

import pytest

from jobs import run_job, run_tests


@pytest.mark.parametrize("ranks", [0, 2], ids=["without mpiexec", "two ranks"])
def test_collectives(ranks):
    tests = Path(__file__).with_name("on_every_rank.py")
    result = run_tests(ranks, tests)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count(" passed") == max(1, ranks)
    assert ("skipped" in result.stdout) == (not ranks)


def run_code(code, **variables):
    return run_job(
        2, "-c", f"import os, sys, time, pullback as pb\nfirst = os.environ['PMI_RANK'] == '0'\n{code}", **variables
    )


@pytest.mark.parametrize(
    ("failing", "waiting"),
    [
        ("pb.distributed.rank()", "pb.distributed.all_reduce(1.0)"),
        ("pb.distributed.rank()", "pb.jit(pb.distributed.all_reduce)(1.0)"),
        ("pb.distributed.rank()", "pb.distributed.rank(); time.sleep(1000)"),
        ("pass", "pb.distributed.rank()"),
    ],
    ids=["in a collective", "in compiled code", "at other work", "before MPI starts"],
)
def test_a_rank_that_raises_ends_the_job_with_its_message(failing, waiting):
    result = run_code(f"if first: {waiting}\nelse: {failing}; raise ValueError('no ' + 'data')")
    assert result.returncode != 0
    assert "ValueError: no data" in result.stderr


def test_a_rank_that_leaves_early_ends_the_job():
    result = run_code("if pb.distributed.rank(): sys.exit()\npb.distributed.all_reduce(1.0)")
    assert result.returncode != 0
    assert "rank 1 reached the end of the program" in result.stderr


def test_a_missing_mpi4py_is_named():
    result = run_code("sys.modules['mpi4py'] = None; pb.distributed.rank()")
    assert result.returncode != 0
    assert "pullback[mpi]" in result.stderr


def test_a_world_of_one_needs_no_mpi4py():
    code = "import sys, pullback as pb; sys.modules['mpi4py'] = None; print(pb.distributed.all_gather(2.0))"
    assert run_job(0, "-c", code).stdout == "[2.]\n"


def test_a_ranks_children_are_on_their_own_and_a_set_thread_count_stands():
    child = "import pullback as pb; assert pb.distributed.size() == 1"
    code = f"""
import subprocess
from pullback.backends.cpu import _runtime
assert (pb.distributed.size(), _runtime.threads()) == (2, 3)
subprocess.run([sys.executable, "-c", {child!r}], check=True)
"""
    result = run_code(code, PULLBACK_NUM_THREADS="3")
    assert result.returncode == 0, result.stderr
