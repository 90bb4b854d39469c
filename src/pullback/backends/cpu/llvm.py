"""LLVM as a compiler and a loader: IR text in, object code out, and object code in, an address out.

This is the only module that imports llvmlite, which is slow to import: import it on first use.
"""

from __future__ import annotations

import ctypes
import functools
import os
import queue
import struct
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any

import llvmlite
from llvmlite import binding

from pullback.backends.cpu import _runtime
from pullback.core.caching import cached_property

# With the source and the target, this decides the object code. The last number counts changes to the passes below.
VERSION = llvmlite.__version__, binding.llvm_version_info, 1

binding.initialize_all_targets()
binding.initialize_all_asmprinters()

# This guards the shared target machines and LLVM's symbol table. llvmlite takes its own lock around each of its calls,
# destructors included. Holding both over a fork leaves the child an LLVM that is at rest.
_LOCK = threading.RLock()
for _lock in binding.ffi.lib._lock, _LOCK:  # the last is taken first
    _release = functools.partial(_lock.__exit__, None, None, None)
    os.register_at_fork(before=_lock.__enter__, after_in_parent=_release, after_in_child=_release)

_X86_64_V2 = ("cx16", "popcnt", "sahf", "sse4.2")
_X86_64_V3 = (*_X86_64_V2, "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_X86_64_V4 = (*_X86_64_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")


@dataclass(frozen=True)
class Target:
    """A processor to compile for. The properties read `features`, so it lists them even where `cpu` implies them."""

    triple: str
    cpu: str
    features: str  # as LLVM spells them: "+avx2,-avx512f"
    wide: bool = False  # shape code as for AVX-512, and let LLVM split the vectors

    @cached_property
    def vector_bytes(self) -> int:
        return 64 if self.wide or self._has("avx512f") else 32 if self._has("avx2") else 16

    @property
    def registers(self) -> int:
        """The number of vector registers."""
        return 32 if self.vector_bytes == 64 or self._is_aarch64 else 16

    @cached_property
    def native_half(self) -> bool:
        """Whether there are instructions that convert between float16 and float32."""
        return self._is_aarch64 or self._has("f16c")

    @property
    def _is_aarch64(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    def _has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


def _enable(features: tuple[str, ...]) -> str:
    return ",".join(f"+{feature}" for feature in features)


AVX512 = Target("x86_64-unknown-linux-gnu", "x86-64-v4", _enable(_X86_64_V4))
AARCH64 = Target("aarch64-unknown-linux-gnu", "generic", "+neon")


@functools.cache
def host_target() -> Target:
    """This machine's processor, or the stand-in for it that `PULLBACK_CPU` names."""
    host = Target(binding.get_process_triple(), binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten())
    choice = os.environ.get("PULLBACK_CPU")
    if not choice:
        return host
    if choice == "wide":
        return replace(host, wide=True)
    if choice == "baseline" and host._is_aarch64:
        return replace(AARCH64, triple=host.triple)
    levels = {"avx2": ("x86-64-v3", _X86_64_V3), "baseline": ("x86-64-v2", _X86_64_V2)}
    if choice not in levels:
        raise ValueError(f"PULLBACK_CPU is {choice!r}. Set it to avx2, baseline or wide, or unset it.")
    cpu, features = levels[choice]
    if missing := [feature for feature in features if not host._has(feature)]:
        raise ValueError(f"PULLBACK_CPU is {choice!r}, but this processor lacks {', '.join(missing)}. Unset it.")
    return Target(host.triple, cpu, _enable(features))


def compile_objects(sources: Sequence[str], target: Target) -> list[bytes]:
    """The object code for modules of LLVM IR, compiled side by side. Invalid IR raises `RuntimeError`."""
    workers = min(len(sources), _runtime.threads())
    with _LOCK:
        machines: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for worker in range(workers):
            machines.put(_machine(target, worker))

        def compile_one(source: str) -> bytes:
            machine = machines.get()
            try:
                with _optimised(source, target, machine) as module:
                    return _emit(machine, module)
            finally:
                machines.put(machine)

        if workers < 2:
            return list(map(compile_one, sources))
        with ThreadPoolExecutor(workers) as pool:
            return list(pool.map(compile_one, sources))


def _emit(machine: Any, module: Any) -> bytes:
    """`machine.emit_object(module)` without llvmlite's lock, which a machine and a context of one's own do not need."""
    library = binding.ffi.lib
    with binding.ffi.OutputString() as message:
        buffer = library.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, 1, message)
        if not buffer:
            raise RuntimeError(str(message))
    try:
        return ctypes.string_at(library.LLVMPY_GetBufferStart(buffer), library.LLVMPY_GetBufferSize(buffer))
    finally:
        library.LLVMPY_DisposeMemoryBuffer(buffer)


def assembly(source: str, target: Target) -> str:
    """What `compile_objects` makes of a module, as text."""
    with _LOCK, _optimised(source, target, _machine(target, 0)) as module:
        return str(_machine(target, 0).emit_assembly(module))


@functools.cache
def _machine(target: Target, worker: int) -> Any:
    # The default code model is the large one, so code, constants and callees may lie anywhere in memory.
    return binding.Target.from_triple(target.triple).create_target_machine(target.cpu, target.features, jit=True)


class _Passes(binding.ModulePassManager):  # type: ignore[misc]
    # llvmlite's class inherits an empty `_dispose` ahead of this one, so it leaks every pass.
    _dispose = binding.newpassmanagers.NewPassManager._dispose


@contextmanager
def _optimised(source: str, target: Target, machine: Any) -> Iterator[Any]:
    # A context keeps every type and constant that it has seen, so each module gets its own.
    with binding.create_context() as context, binding.parse_assembly(source, context) as module:
        module.triple = target.triple
        module.data_layout = str(machine.target_data)
        module.verify()
        # llvmlite leaks 1.5 kB with each builder, but one cannot be reused: it keeps pointers into the run it served.
        with (
            binding.create_pipeline_tuning_options() as options,
            binding.create_pass_builder(machine, options) as builder,
            _Passes() as passes,
        ):
            # The source is vectorised and unrolled already, and the code generator shares subexpressions and hoists
            # invariant arithmetic. LLVM's O1 pipeline takes half as long again overall, for code under a tenth faster.
            passes.add_always_inliner_pass()
            passes.add_global_dead_code_eliminate_pass()
            passes.add_sroa_pass()
            passes.add_instruction_combine_pass()
            passes.add_simplify_cfg_pass()
            passes.add_aggressive_dce_pass()
            passes.run(module, builder)
        yield module


def load(
    objects: Sequence[bytes], symbol: str, externals: Mapping[str, int] = MappingProxyType({})
) -> tuple[int, object]:
    """Links objects and makes them runnable. Returns the address of `symbol` and an owner, whose death frees the code.

    The code may call `externals` (addresses by name), the runtime, libc and libm.
    """
    # LLVM ends the process on a symbol that it cannot resolve, so it is handed every address beforehand.
    tables = list(map(_symbols, objects))
    defined = {name for names, _ in tables for name in names}
    undefined = {name for _, names in tables for name in names} - defined
    if symbol not in defined:
        raise LookupError(f"the object code does not export {symbol!r}")
    addresses = {name: externals.get(name) or _runtime.symbols.get(name) or _system_symbol(name) for name in undefined}
    if missing := sorted(name for name, address in addresses.items() if not address):
        raise LookupError(f"the object code needs symbols that this process lacks: {', '.join(missing)}")
    with _LOCK:
        for name, address in addresses.items():
            binding.add_symbol(name, address)
        # An engine cannot be made without a module, and would compile one that stayed in it.
        placeholder = binding.parse_assembly("")
        machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(jit=True)
        engine = binding.create_mcjit_compiler(placeholder, machine)
        engine.remove_module(placeholder)
        for code in objects:
            engine.add_object_file(binding.ObjectFileRef.from_data(code))
        engine.finalize_object()
        return engine.get_function_address(symbol), engine


@functools.cache
def _system_symbol(name: str) -> int | None:
    """The interpreter itself links libc and libm."""
    try:
        return ctypes.cast(ctypes.CDLL(None)[name], ctypes.c_void_p).value
    except AttributeError:
        return None


def _symbols(object_code: bytes) -> tuple[set[str], set[str]]:
    """The global symbols that an object file defines, and those that it needs. llvmlite does not list them."""
    arm = host_target()._is_aarch64
    if object_code.startswith(b"\x7fELF") and object_code[18:20] == struct.pack("<H", 183 if arm else 62):
        table = list(_elf_symbols(object_code))
    elif object_code.startswith(struct.pack("<II", 0xFEEDFACF, 0x0100000C if arm else 0x01000007)):
        table = list(_mach_o_symbols(object_code))
    else:
        raise ValueError("this is not object code for this machine's architecture")
    return {name for name, defined in table if defined}, {name for name, defined in table if not defined}


def _elf_symbols(data: bytes) -> Iterator[tuple[str, bool]]:
    symbol_table = 2  # SHT_SYMTAB
    headers, count = struct.unpack_from("<40xQ12xH", data)
    sections = [struct.unpack_from("<4xI16xQQII", data, headers + 64 * index) for index in range(count)]
    for kind, start, size, link, local_count in sections:
        if kind == symbol_table:
            strings = sections[link][1]
            for name, section in struct.iter_unpack("<I2xH16x", data[start + 24 * local_count : start + size]):
                yield _string_at(data, strings + name), section != 0


def _mach_o_symbols(data: bytes) -> Iterator[tuple[str, bool]]:
    symbol_table, external, kind_mask = 2, 0x01, 0x0E  # LC_SYMTAB, N_EXT, N_TYPE
    (command_count,) = struct.unpack_from("<16xI", data)
    position = 32
    for _ in range(command_count):
        command, size = struct.unpack_from("<II", data, position)
        if command == symbol_table:
            start, count, strings = struct.unpack_from("<8xIII", data, position)
            for name, flags in struct.iter_unpack("<IB11x", data[start : start + 16 * count]):
                if flags & external:
                    yield _string_at(data, strings + name).removeprefix("_"), flags & kind_mask != 0
        position += size


def _string_at(data: bytes, start: int) -> str:
    return data[start : data.index(0, start)].decode()
