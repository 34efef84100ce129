"""What a head is: the step from a model's raw outputs to scored boxes."""

import abc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from splitwire_common.errors import SpecError
from splitwire_common.tensors import Array, Tensors, TensorSpec


@dataclass(frozen=True)
class Candidates:
    """One frame's boxes before NMS, in the pixels of the network's input."""

    boxes_xyxy: Array
    # Boxes x classes.
    scores: Array


class Head(abc.ABC):
    """Made once for a model. Raises SpecError if the options or the model's outputs do not fit it."""

    class_count: int

    @abc.abstractmethod
    def __init__(
        self, options: Mapping[str, Any], outputs: Sequence[TensorSpec], input_size: tuple[int, int]
    ) -> None: ...

    @abc.abstractmethod
    def decode(self, outputs: Tensors, min_score: float) -> Candidates:
        """May leave out the boxes that reach `min_score` in no class. Must be thread-safe."""


def find_output(outputs: Sequence[TensorSpec], name: str | None, key: str) -> TensorSpec:
    """The output that the spec names under `key`. A model's only output needs no name."""
    found = [output for output in outputs if name in (None, output.name)]
    if len(found) != 1:
        problem = f"has no output {name!r}" if name else "has several outputs"
        raise SpecError(f"the model {problem}; set head.{key} to one of {', '.join(map(str, outputs))}")
    return found[0]


def corners(centers: Array, sizes: Array) -> Array:
    boxes: Array = np.concatenate([centers - sizes / 2, centers + sizes / 2], axis=-1)
    return boxes


def softmax(logits: Array) -> Array:
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    probabilities: Array = powers / powers.sum(axis=-1, keepdims=True)
    return probabilities


def bounded_exp(exponents: Array) -> Array:
    """For box sizes: the bound is far beyond any picture, and keeps areas finite."""
    powers: Array = np.exp(np.minimum(exponents, 20))
    return powers


def grid_cells(input_size: tuple[int, int], stride: int) -> Array:
    """Column and row of each cell of a feature map, row by row."""
    columns, rows = (np.arange(-(-side // stride), dtype=np.float32) for side in input_size)
    cells: Array = np.stack(np.meshgrid(columns, rows), axis=-1).reshape(-1, 2)
    return cells
