"""Encoders turn observations into the integer ground states that are counted."""

from voi_torch.encoders.base import Encoder, StateLimitError
from voi_torch.encoders.composite import CompositeEncoder
from voi_torch.encoders.discrete import DiscreteEncoder, MultiDiscreteEncoder
from voi_torch.encoders.function import FunctionEncoder
from voi_torch.encoders.grid import GridEncoder
from voi_torch.encoders.kmeans import KMeansEncoder
from voi_torch.encoders.learned import LearnedEncoder
from voi_torch.encoders.lookup import ArrayLookupEncoder, LookupEncoder
from voi_torch.encoders.tree import TreeEncoder

__all__ = [
    "ArrayLookupEncoder",
    "CompositeEncoder",
    "DiscreteEncoder",
    "Encoder",
    "FunctionEncoder",
    "GridEncoder",
    "KMeansEncoder",
    "LearnedEncoder",
    "LookupEncoder",
    "MultiDiscreteEncoder",
    "StateLimitError",
    "TreeEncoder",
]
