import os
import subprocess
import sys

import pytest

from pullback.backends import cache


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PULLBACK_CACHE_DIR", str(tmp_path))
    return tmp_path


def cached(source, code):
    """What the cache gives for the source, if building it now would give `code`."""
    return cache.cached("context", [source], lambda sources: [code])[0]


def entries(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_builds_once_for_each_key(folder):
    assert cached("a", b"first") == b"first"
    assert cached("a", b"second") == b"first"
    assert cached("b", b"third") == b"third"
    assert all(path.stat().st_mode & 0o077 == 0 for path in folder.rglob("*"))


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"])
def test_a_damaged_entry_is_built_again(folder, damage):
    cached("a", b"code")
    (path,) = entries(folder)
    path.write_bytes(damage(path.read_bytes()))
    assert cached("a", b"again") == b"again"
    assert cached("a", b"unused") == b"again"


def test_an_entry_under_another_name_is_not_used(folder):
    cached("a", b"code of a")
    (first,) = entries(folder)
    cached("b", b"code of b")
    (second,) = set(entries(folder)) - {first}
    second.write_bytes(first.read_bytes())
    assert cached("b", b"again") == b"again"


def test_a_folder_that_others_can_write_is_not_used(folder):
    cached("a", b"code")
    (root,) = folder.iterdir()
    root.chmod(0o777)
    assert cached("a", b"again") == b"again"


def test_an_unusable_folder_costs_only_time(folder, monkeypatch):
    (folder / "file").touch()
    monkeypatch.setenv("PULLBACK_CACHE_DIR", str(folder / "file"))
    assert cached("a", b"code") == b"code"


def test_a_failed_write_leaves_nothing(folder, monkeypatch):
    def full(*args):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    assert cached("a", b"code") == b"code"
    assert not entries(folder)


def test_size_is_bounded(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 400_000)
    for key in range(200):
        cached(str(key), bytes(10_000))
    assert 200_000 < sum(path.stat().st_size for path in entries(folder)) <= 400_000


def test_a_new_process_does_not_compile(folder):
    program = "import pullback as pb; assert pb.jit(lambda x: x * x)(3.0) == 9"
    no_compiler = "from pullback.backends.cpu import llvm; llvm._emit = None; "
    subprocess.run([sys.executable, "-c", program], check=True)
    subprocess.run([sys.executable, "-c", no_compiler + program], check=True)


def test_builds_only_what_is_missing(folder):
    cached("b", b"old")
    built = cache.cached("context", ["a", "b", "c", "a"], lambda sources: [source.encode() for source in sources])
    assert built == [b"a", b"old", b"c", b"a"]
    assert cache.cached("another processor", ["b"], lambda sources: [b"new"]) == [b"new"]


def test_a_tilde_that_no_shell_expanded_is_the_home_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(folder / "home"))
    monkeypatch.setenv("PULLBACK_CACHE_DIR", "~/cache")
    cached("a", b"code")
    assert [path.relative_to(folder).parts[:2] for path in entries(folder)] == [("home", "cache")]
