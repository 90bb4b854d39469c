"""Differential equations and integrals, as in `scipy.integrate`."""

__all__: list[str] = []
