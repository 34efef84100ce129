"""What the fit learns from: each view's feature maps, and their gradients."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import cv2
import numpy as np

from splitwire_common.tensors import Array
from splitwire_splitter.calibration.layout import Layout, fold

# Agreement falls with the size of an error, not with its square. So where the gradients are strong they are
# divided by this power of their strength, and the most sensitive objects do not decide everything.
_TEMPERING = 0.7
_NEIGHBOURHOOD_CELLS = 2.0
_TINY = np.float32(1e-30)


class HalfMaps:
    """A list of maps in half the memory: 16 bits over the range of each channel."""

    def __init__(self) -> None:
        self._items: list[tuple[Array, Array]] = []

    def append(self, values: Array) -> None:
        steps = np.maximum(np.abs(values).max(axis=(1, 2), keepdims=True) / np.float32(32000), _TINY)
        self._items.append((np.rint(values / steps).astype(np.int16), steps))

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> Array:
        codes, steps = self._items[index]
        values: Array = codes * steps
        return values

    def __iter__(self) -> Iterator[Array]:
        return (self[index] for index in range(len(self)))


@dataclass
class Examples:
    """Of one crossing tensor."""

    layout: Layout
    features: HalfMaps = field(default_factory=HalfMaps)
    gradients: HalfMaps = field(default_factory=HalfMaps)
    # For each view, the mean square of the gradients in each block.
    energies: list[Array] = field(default_factory=list)

    def add(self, features: Array, gradients: Array) -> None:
        self.features.append(features)
        self.gradients.append(gradients)
        energy = np.square(gradients, dtype=np.float64).mean(axis=0, keepdims=True)
        self.energies.append(fold(self.layout.padded(energy), self.layout.block).mean(axis=0))

    def tempered_gradients(self) -> Iterator[Array]:
        floor = float(np.mean(self.energies)) / 100
        for gradients in self.gradients if floor else ():
            energy = np.square(gradients, dtype=np.float64).mean(axis=0) / floor
            nearby = cv2.GaussianBlur(energy, (0, 0), _NEIGHBOURHOOD_CELLS)
            yield gradients * ((nearby + 1) ** (-_TEMPERING / 2) / np.sqrt(floor)).astype(np.float32)


def tensor_weights(examples: list[Examples]) -> Array:
    """What a unit of squared error costs in each tensor, on one scale for all."""
    means = np.array([[energy.mean() for energy in each.energies] for each in examples])
    totals = np.array([each.layout.tensor.size for each in examples]) @ means
    weights: Array = (means / np.maximum(totals, 1e-300) ** _TEMPERING).mean(axis=1)
    # A tensor that seems not to matter at all may still do so on other frames.
    return np.maximum(weights / weights.max(), 1e-6) if weights.any() else np.ones(len(examples))
