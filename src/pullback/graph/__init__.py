"""Static graphs: describe a computation on symbolic arrays, compile it, then execute it as the inputs change."""

from pullback.graph.gradients import Autodiff, grad
from pullback.graph.graphs import Graph
from pullback.graph.loops import loop
from pullback.graph.names import rename

__all__ = ["Autodiff", "Graph", "grad", "loop", "rename"]
