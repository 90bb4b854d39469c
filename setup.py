"""What pyproject.toml cannot say: NumPy's include path for the C extension, and the examples as a subpackage."""

from pathlib import Path

import numpy as np
from setuptools import Extension, find_packages, setup

RUNTIME = Path("src/pullback/backends/cpu/runtime")

setup(
    packages=[*find_packages("src"), "pullback.examples"],
    package_dir={"": "src", "pullback.examples": "examples"},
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
