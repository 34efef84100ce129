"""From a model's class columns to probabilities of real classes."""

from typing import Literal, TypeAlias

import numpy as np

from splitwire_common.errors import SpecError
from splitwire_common.heads.base import sigmoid, softmax
from splitwire_common.heads.probes import look_squashed, require_probabilities
from splitwire_common.tensors import Array

Activation: TypeAlias = Literal["none", "sigmoid", "softmax"]
Background: TypeAlias = Literal["none", "first", "last"]

_REAL_CLASSES = {"none": slice(None), "first": slice(1, None), "last": slice(-1)}


def class_scores(columns: Array, activation: Activation, background: Background = "none") -> Array:
    columns = columns.astype(np.float32, copy=False)
    if activation != "none":
        columns = sigmoid(columns) if activation == "sigmoid" else softmax(columns)
    return columns[..., _REAL_CLASSES[background]]


def count_classes(columns: int, activation: Activation, background: Background) -> int:
    if columns < 2 and (background != "none" or activation == "softmax"):
        raise SpecError(
            "the model gives one score a box, which leaves nothing for a background class or a softmax; "
            'set head.background = "none", and head.activation to "none" or "sigmoid"'
        )
    return columns - (background != "none")


def check_activation(values: Array, name: str, activation: Activation, remedy: str | None = None) -> None:
    if activation == "none":
        require_probabilities(values, name, remedy or 'set head.activation to "sigmoid" or "softmax"')
    elif look_squashed(values):
        raise SpecError(
            f"all values in {name!r} lie between 0 and 1, so they are not logits; "
            'set head.activation = "none"'
        )
