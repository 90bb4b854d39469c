import scipy.special

from primitives.table import Case
from pullback.primitives.special import polygamma


def of_order(order, domain):
    reference = lambda x: scipy.special.polygamma(order, x.astype(float)).astype(x.dtype)
    return Case(polygamma, [(2, 9)], reference, {"order": order}, domain=domain)


CASES = [of_order(0, (0.5, 20)), of_order(1, (-2.8, -2.2))]
