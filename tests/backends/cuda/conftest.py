import shutil

import pytest

from backends.cuda import emulator


@pytest.fixture(autouse=True)
def gpu():
    """What the host has asked of the emulated GPU so far."""
    pytest.importorskip("cupy", reason="NVRTC comes with CuPy, which is for Linux")
    assert shutil.which("g++"), "the emulator builds kernels with g++"
    with emulator.emulating():
        yield emulator.log
