import numpy as np

from primitives.table import Case
from pullback.primitives.correlation import correlate

CASES = [Case(correlate, [(20,), (4,)], np.correlate, dtypes=["bool", "int32", "float16", "float32", "float64"])]
