"""Declares the C extension, which needs NumPy's include path. Everything else is in pyproject.toml."""

from pathlib import Path

import numpy as np
from setuptools import Extension, setup

RUNTIME = Path("src/pullback/backends/cpu/runtime")

setup(
    ext_modules=[
        Extension(
            "pullback.backends.cpu._runtime",
            sources=sorted(map(str, RUNTIME.glob("*.c"))),
            depends=sorted(map(str, RUNTIME.glob("*.h"))),
            include_dirs=[np.get_include()],
            define_macros=[("Py_LIMITED_API", "0x030B0000"), ("_GNU_SOURCE", "1")],
            extra_compile_args=["-std=c11", "-O2", "-pthread", "-fvisibility=hidden"],
            extra_link_args=["-pthread"],
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
