"""Search spaces: which values each hyperparameter may take."""

from rayscreen.search.space.build import make_space, packaged_spaces
from rayscreen.search.space.dimensions import Choices, Dimension, Distribution, Range
from rayscreen.search.space.space import Branch, Edge, Space

__all__ = [
    "Branch",
    "Choices",
    "Dimension",
    "Distribution",
    "Edge",
    "Range",
    "Space",
    "make_space",
    "packaged_spaces",
]
