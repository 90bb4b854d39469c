import numpy as np

from primitives.table import ANY, Case
from pullback.primitives.placement import transfer

CASES = [Case(transfer, [(3, 4), np.False_], lambda x, marker: x, kinds=ANY)]
