"""Checks of a function's values against a reference, and of its derivatives against central differences."""

from pullback.testing.checks import check_backward, check_forward, check_grads

__all__ = ["check_backward", "check_forward", "check_grads"]
