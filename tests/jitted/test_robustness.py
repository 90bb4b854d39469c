"""Threads, forks, signals and long runs."""

import gc
import os
import signal
import sys
import threading
import tracemalloc
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pullback as pb
from pullback import autograd as ag
from pullback.jitted import function


def test_eight_threads_trace_and_call_at_once():
    scale, start = pb.asarray(2.0), threading.Barrier(8)
    shared = pb.jit(pb.grad(lambda x: (scale * x**2).sum()))

    def work(n):
        w = pb.ones(n + 1)
        w.attach_grad("add")
        own = pb.jit(lambda x: ag.record()(lambda: w * x)().backward())
        start.wait()
        for k in range(300):
            x = np.full(1 + (n + k) % 10, float(k))
            assert shared(x).tolist() == (4 * x).tolist()
            own(1.0)
        return w.grad.tolist()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(work, range(8))) == [[300] * (n + 1) for n in range(8)]
    finally:
        sys.setswitchinterval(interval)


def test_a_name_rebound_by_another_thread_meanwhile_is_left_alone():
    table = {"mine": pb.ones(2), "theirs": pb.ones(2)}

    def f():
        worker = threading.Thread(target=lambda: table.update(theirs=pb.zeros(2)))
        worker.start()
        worker.join()
        return table["mine"] + 1

    f = pb.jit(f)
    f()
    table["theirs"] = theirs = pb.full(2, 5.0)
    f()
    assert table["theirs"] is theirs


def test_a_forked_child_keeps_working():
    f, x = pb.jit(lambda x: pb.sin(x).sum()), np.ones(1 << 20)
    f(x)
    with warnings.catch_warnings(action="ignore"):  # of forking with threads
        child = os.fork()
    if not child:
        right = False
        try:
            signal.alarm(60)
            right = np.allclose([f(x), f(x[1:]) + np.sin(1)], x.size * np.sin(1))
        finally:
            os._exit(not right)
    assert os.waitpid(child, 0)[1] == 0


def test_an_interrupt_stops_a_loop_and_changes_nothing():
    count = pb.asarray(0)

    @pb.jit
    def f(limit):
        count[...] += 1
        return pb.while_loop(lambda x: x < limit, lambda x: pb.sin(x) + 1, 0.0)

    f(1.0)
    timer = threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start() or f(3.0)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert count == 1
    assert_allclose([f(1.5), count], [np.sin(1) + 1, 2])


@pytest.mark.filterwarnings("ignore:jit. .* has been compiled")
def test_the_cache_is_bounded(monkeypatch):
    class Key:
        pass

    monkeypatch.setattr(function, "MAX_SIGNATURES", 10)
    f, alive = pb.jit(lambda key: 1, static_argnums=0), weakref.WeakSet()
    for _ in range(30):
        alive.add(key := Key())
        f(key)
    gc.collect()
    assert len(alive) == 10


def test_nothing_is_kept_of_arguments_or_dropped_functions():
    w, x = pb.ones(3), pb.ones(3) + 1
    f = pb.jit(lambda x, w=w: x * w)
    f(x)
    argument, outside, whole = weakref.ref(x.numpy().base), weakref.ref(w), weakref.ref(f)
    del x, w
    gc.collect()
    assert argument() is None
    del f
    gc.collect()
    assert (outside(), whole()) == (None, None)


def test_repeated_calls_leave_memory_flat():
    w, mode = pb.ones(3), pb.asarray(0)
    w.attach_grad()

    @pb.jit
    def f(x, i, *, named):
        w.backward()
        mode[...] += 1
        return {"a": [x[i] * w, None], "b": (named,)}

    def run(count):
        for n in range(count):
            f(np.ones(2 + n % 2), 0, named=float(n))
            with pytest.raises(IndexError):
                f(np.ones(2), 5, named=0.0)
            with ag.record():
                y = pb.sin(w) * w + 1
            y.backward()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    run(10)
    tracemalloc.start()
    try:
        before = run(200)
        assert run(2000) - before < 2000 * 8
    finally:
        tracemalloc.stop()
