"""The trees that XGBoost has learned: how far measured times depart from the hardware model's.

They are plain JSON and are walked here, as importing XGBoost takes longer than most compiles.
"""

import array
import functools
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

MODELS = Path(__file__).parent / "models"


class Term(NamedTuple):
    """A part of a kernel's estimate, with the features that its correction depends on."""

    seconds: float
    features: Mapping[str, float]


class Trees(NamedTuple):
    """A tree is a leaf's value, or [feature number, threshold, tree below, tree from there]."""

    features: list[str]
    trees: list[Any]

    def factor(self, features: Mapping[str, float]) -> float:
        values = array.array("f", [features.get(name, 0.0) for name in self.features]).tolist()
        total = 0.0
        for node in self.trees:
            while type(node) is list:
                node = node[2] if values[node[0]] < node[1] else node[3]
            total += node
        return math.exp(total)


def path_for(kind: str) -> Path:
    return MODELS / f"{kind}.json"


@functools.cache
def trees_for(kind: str) -> Trees:
    """A kind of target that nothing has been measured on has none."""
    path = path_for(kind)
    return Trees(**json.loads(path.read_bytes())) if path.exists() else Trees([], [])
