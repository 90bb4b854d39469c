import numpy as np

from primitives.table import Case
from pullback.primitives.threefry import threefry

# The known answers of Threefry-2x32-20 for a key and a counter of all zeros, and of all ones. The first word is low.
KNOWN = {0: 0x99BA4EFE_6B200159, 2**64 - 1: 0xBB002BE7_1CB996FC}
WORDS = np.array([*KNOWN] * 10, np.uint64)

CASES = [
    Case(
        threefry, [WORDS, WORDS], lambda key, _: np.array([*map(KNOWN.get, key.tolist())], np.uint64), dtypes=["uint64"]
    )
]
