"""Of `scipy.spatial`, the distances between points."""

from pullback.scipy.spatial import distance

__all__ = ["distance"]
