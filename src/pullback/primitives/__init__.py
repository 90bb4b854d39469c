"""The primitives, a family to a file. All of a primitive stands in one place; `kinds` turns that into rules."""

from pullback.primitives import contraction, elementary, elementwise, indexing, operators, reduction, shape

__all__ = ["contraction", "elementary", "elementwise", "indexing", "operators", "reduction", "shape"]
