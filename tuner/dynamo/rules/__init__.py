"""What each of ATen's operators means, as stages."""

from tuner.dynamo.rules import contractions, indexing, pointwise, reductions, views  # noqa: F401
from tuner.dynamo.rules.decompositions import decomposition_of
from tuner.dynamo.rules.table import RULES, Call

__all__ = ["RULES", "Call", "decomposition_of"]
