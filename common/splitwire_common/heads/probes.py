"""Checks of a model's values against its spec. They refuse only what no weights could give."""

import numpy as np

from splitwire_common.errors import SpecError
from splitwire_common.tensors import Array

# Fast sigmoids and float16 overshoot a little.
SLACK = 1e-2


def are_probabilities(values: Array) -> bool:
    return not ((values < -SLACK) | (values > 1 + SLACK)).any()


def require_probabilities(scores: Array, name: str, remedy: str) -> None:
    if not are_probabilities(scores):
        raise SpecError(
            f"the scores in {name!r} run from {scores.min():.3g} to {scores.max():.3g}, "
            f"so they are not probabilities; {remedy}"
        )


def require_whole_numbers(class_ids: Array, name: str, remedy: str) -> None:
    if (odd := class_ids[np.abs(class_ids - np.round(class_ids)) > 0]).size:
        raise SpecError(f"the class IDs in {name!r} are not whole numbers (one is {odd[0]:.4g}); {remedy}")


def has_negative_sizes(sizes: Array) -> bool:
    return bool((sizes < -SLACK).any())
