"""Trains the shipped model.

A trial times a whole kernel, but the trees correct each of its terms, such as one loop nest:

    time = sum(estimate of the term * exp(trees(features of the term)))

So each term gets a part of the trial's error, in proportion to its share of that sum.
"""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import xgboost

from adjoint.ir.evaluate import Array
from schedules.learned import Term, Trees

Trials = Sequence[tuple[Sequence[Term], float]]
"""Configs of one kernel on one device, with their seconds."""

SETTINGS = {
    "max_depth": 6,
    "eta": 0.18,
    "min_child_weight": 10,
    "lambda": 6,
    "colsample_bynode": 0.3,
    "base_score": 0.0,
    "nthread": 1,
}
_ROUNDS = 120
_RELATIVE = 0.95  # of a kernel's mean error, which does not change its ranking and is forgiven
_WILD = 0.1  # an error of the logarithm beyond which a trial counts less
_NEGLIGIBLE = 0.004  # share of a term


def train(kernels: Sequence[Trials], rounds: int = _ROUNDS) -> Trees:
    trials = [(n, terms, seconds) for n, own in enumerate(kernels) for terms, seconds in own]
    kernel_of, times = np.array([t[0] for t in trials]), np.array([t[2] for t in trials])
    best = np.array([min(seconds for _, seconds in own) for own in kernels])
    weights = np.maximum(best[kernel_of] / times, 0.1)  # the order of the best matters most
    weights /= np.sqrt(np.maximum(np.bincount(kernel_of)[kernel_of] / 16, 1))
    rows, constant = [], np.zeros(len(trials))
    for n, (_, terms, _) in enumerate(trials):
        least = _NEGLIGIBLE * sum(term.seconds for term in terms)
        rows += [(n, term) for term in terms if term.seconds >= least]
        constant[n] = sum(term.seconds for term in terms if term.seconds < least)
    trial_of, estimates = np.array([n for n, _ in rows]), np.array([t.seconds for _, t in rows])
    names = sorted({name for _, term in rows for name in term.features})

    def slopes(scores: Array, _: Any) -> tuple[Array, Array]:
        parts = estimates * np.exp(scores)
        totals = np.bincount(trial_of, parts) + constant
        errors = np.log(totals / times)
        means = np.bincount(kernel_of, weights * errors) / np.bincount(kernel_of, weights)
        errors -= _RELATIVE * means[kernel_of]
        trusted = weights / np.sqrt(1 + (errors / _WILD) ** 2)
        curvature = trusted[trial_of] * parts / totals[trial_of]
        return curvature * errors[trial_of], curvature

    matrix = np.array([[term.features.get(name, 0.0) for name in names] for _, term in rows], "f")
    booster = xgboost.train(SETTINGS, xgboost.DMatrix(matrix, nthread=1), rounds, obj=slopes)
    return Trees(
        names, [_nested(json.loads(tree)) for tree in booster.get_dump(dump_format="json")]
    )


def _nested(node: dict[str, Any]) -> Any:
    if "leaf" in node:
        return round(float(node["leaf"]), 5)
    children = {child["nodeid"]: _nested(child) for child in node["children"]}
    # Just under the threshold, which is a float32 that may not be written in full.
    threshold = float(f"{node['split_condition'] - 1e-5 * abs(node['split_condition']):.6g}")
    return [
        int(node["split"].removeprefix("f")),
        threshold,
        children[node["yes"]],
        children[node["no"]],
    ]
