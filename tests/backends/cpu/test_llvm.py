"""Targets, compiling and loading."""

import ctypes
import math
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from pullback.backends.cpu import llvm

UNARY = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)
ON_X86 = platform.machine() == "x86_64"
MULTIPLY_ADD = """
define void @f(ptr %p, ptr %q) {{
  %x = load <16 x float>, ptr %p
  %y = load <16 x float>, ptr %q
  %product = fmul {flags} <16 x float> %x, %y
  %sum = fadd {flags} <16 x float> %product, %y
  store <16 x float> %sum, ptr %p
  ret void
}}
"""


def calling(name, offset=0.0):
    """The source of f(x) = name(x) + offset."""
    return f"""
declare double @{name}(double)
define double @f(double %x) {{
  %y = call double @{name}(double %x)
  %z = fadd double %y, {offset:.1f}
  ret double %z
}}
"""


def evaluate(source, x, target=None, **externals):
    address, _owner = llvm.load(llvm.compile_objects([source], target or llvm.host_target()), "f", externals)
    return UNARY(address)(x)


@pytest.fixture
def choose_cpu(monkeypatch):
    def choose(choice):
        monkeypatch.setenv("PULLBACK_CPU", choice)
        return llvm.host_target.__wrapped__()

    return choose


def traits(target):
    return target.vector_bytes, target.registers, target.native_half


def test_cross_targets():
    assert traits(llvm.AVX512) == (64, 32, True)
    assert traits(llvm.AARCH64) == (16, 32, True)
    assert llvm.compile_objects([calling("sin")], llvm.AARCH64)[0].startswith(b"\x7fELF")


def test_stand_ins_for_the_host(choose_cpu):
    host, wide, baseline = choose_cpu(""), choose_cpu("wide"), choose_cpu("baseline")
    assert traits(wide) == (64, 32, host.native_half)
    assert wide.features == host.features
    assert traits(baseline) == ((16, 16, False) if ON_X86 else (16, 32, True))
    if host.vector_bytes >= 32:
        assert traits(choose_cpu("avx2")) == (32, 16, True)
    for target in wide, baseline:
        assert evaluate(calling("sqrt", 1), 4, target) == 3


def test_bad_choices_are_named(choose_cpu, monkeypatch):
    with pytest.raises(ValueError, match="PULLBACK_CPU is 'z80'"):
        choose_cpu("z80")
    monkeypatch.setattr(llvm.binding, "get_host_cpu_features", llvm.binding.FeatureMap)
    with pytest.raises(ValueError, match=r"PULLBACK_CPU is 'avx2', but this processor lacks .*fma"):
        choose_cpu("avx2")


@pytest.mark.parametrize("cpu", ["x86-64-v4", "skylake-avx512", "sapphirerapids", "znver4"])
def test_avx512_uses_whole_registers(cpu):
    text = llvm.assembly(MULTIPLY_ADD.format(flags=""), replace(llvm.AVX512, cpu=cpu))
    assert "zmm" in text
    assert "ymm" not in text


@pytest.mark.parametrize(("target", "fused"), [(llvm.AVX512, "vfmadd"), (llvm.AARCH64, "fmla")])
def test_multiply_adds_fuse_only_when_allowed(target, fused):
    assert fused in llvm.assembly(MULTIPLY_ADD.format(flags="contract"), target)
    assert fused not in llvm.assembly(MULTIPLY_ADD.format(flags=""), target)


def test_helpers_are_inlined_and_allocas_promoted():
    source = """
define internal void @helper(ptr %p, double %x) alwaysinline {
  store double %x, ptr %p
  ret void
}
define double @f(double %x) {
  %slot = alloca [4 x double]
  call void @helper(ptr %slot, double %x)
  %y = load double, ptr %slot
  ret double %y
}
"""
    text = llvm.assembly(source, llvm.AVX512)
    assert "helper" not in text
    assert "rsp" not in text


@pytest.mark.parametrize("body", ["nonsense", "%a = add i64 %b, 1\n%b = add i64 1, 1\nret void"])
def test_invalid_source_raises(body):
    with pytest.raises(RuntimeError):
        llvm.compile_objects([f"define void @f() {{\n{body}\n}}"], llvm.host_target())


def test_code_reaches_libm_and_its_constants():
    assert evaluate(calling("tgamma", 2), 0.5) == pytest.approx(math.sqrt(math.pi) + 2)


def test_externals_belong_to_one_load():
    for factor in 2, 3:
        callback = UNARY(lambda x, factor=factor: factor * x)
        assert evaluate(calling("scale"), 5, scale=ctypes.cast(callback, ctypes.c_void_p).value) == 5 * factor
    with pytest.raises(LookupError, match="lacks: scale"):
        evaluate(calling("scale"), 5)


def test_a_missing_entry_point_raises():
    with pytest.raises(LookupError, match="does not export 'g'"):
        llvm.load(llvm.compile_objects([calling("sin")], llvm.host_target()), "g")


def test_foreign_object_code_raises():
    for code in (
        b"",
        b"not an object",
        llvm.compile_objects([calling("sin")], llvm.AARCH64 if ON_X86 else llvm.AVX512)[0],
    ):
        with pytest.raises(ValueError, match="not object code for this machine"):
            llvm.load([code], "f")


@pytest.mark.parametrize("system", ["unknown-linux-gnu", "apple-darwin"])
def test_symbols_are_read_from_elf_and_mach_o(system):
    target = llvm.Target(f"{'x86_64' if ON_X86 else 'aarch64'}-{system}", "generic", "")
    assert llvm._symbols(llvm.compile_objects([calling("other", 3)], target)[0]) == ({"f"}, {"other"})


def test_threads_compile_at_once():
    with ThreadPoolExecutor(8) as threads:
        results = threads.map(lambda offset: evaluate(calling("sqrt", offset), 4), range(32))
    assert list(results) == list(range(2, 34))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_throwaway_functions_leave_memory_flat():
    program = f"""
import pathlib, resource, runpy
globals().update(runpy.run_path({__file__!r}))

def resident_bytes_after(count):
    for offset in range(count):
        evaluate(calling("sqrt", offset), 4)
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

before = resident_bytes_after(50)
print((resident_bytes_after(300) - before) // 300)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert int(result.stdout) < 4096  # leaked code would cost a page each time
