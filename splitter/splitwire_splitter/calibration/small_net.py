"""A stack of convolutions and ReLUs that NumPy can train in seconds, so that fitting needs no framework."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from splitwire_common.tensors import Array
from splitwire_splitter.calibration.layout import fold, mix, unfold

_PEAK_RATE, _WARM_UP_PART, _DECAY = 4e-3, 0.3, 0.3
_MOMENTUM, _SQUARE_MOMENTUM = 0.9, 0.999


@dataclass(frozen=True)
class Layer:
    """With a stride of 1 it keeps the map's size. With any other, its side is its stride."""

    # Outputs x inputs x side x side.
    weights: Array
    bias: Array
    stride: int

    @classmethod
    def random(
        cls, inputs: int, outputs: int, side: int, stride: int, random: np.random.Generator
    ) -> "Layer":
        bound = (inputs * side * side) ** -0.5
        weights = random.uniform(-bound, bound, (outputs, inputs, side, side)).astype(np.float32)
        return cls(weights, np.zeros(outputs, np.float32), stride)

    @property
    def padding(self) -> int:
        return 0 if self.stride > 1 else self.weights.shape[2] // 2

    @property
    def matrix(self) -> Array:
        return self.weights.reshape(len(self.weights), -1)

    def patches(self, values: Array) -> Array:
        if not self.padding:
            return fold(values, self.stride)
        padded = np.pad(values, ((0, 0), (self.padding,) * 2, (self.padding,) * 2))
        windows: Array = np.lib.stride_tricks.sliding_window_view(padded, (1, *values.shape[1:]))
        return windows.reshape(-1, *values.shape[1:])

    def spread(self, gradient: Array) -> Array:
        """From the gradient of the outputs to that of the inputs."""
        if not self.padding:
            return unfold(mix(self.matrix.T, gradient), self.stride)
        turned = self.weights[:, :, ::-1, ::-1].swapaxes(0, 1)
        return mix(turned.reshape(len(turned), -1), self.patches(gradient))


def run(layers: Sequence[Layer], values: Array, patches: list[tuple[Array, Array]] | None = None) -> Array:
    """`patches` collects each layer's input, plain and in patches."""
    for index, layer in enumerate(layers):
        values = np.maximum(values, 0) if index else values
        gathered = layer.patches(values)
        if patches is not None:
            patches.append((values, gathered))
        values = mix(layer.matrix, gathered) + layer.bias[:, None, None]
    return values


def parameter_gradients(
    layers: Sequence[Layer], values: Array, slope: Callable[[Array], Array]
) -> list[Array]:
    """Of each layer's weights and bias in turn. `slope` gives the loss's gradient at the net's output."""
    inputs: list[tuple[Array, Array]] = []
    gradient, found = slope(run(layers, values, inputs)), list[Array]()
    for index in reversed(range(len(layers))):
        (plain, gathered), rows = inputs[index], gradient.reshape(len(gradient), -1)
        of_weights = rows @ gathered.reshape(len(gathered), -1).T
        found[:0] = [of_weights.reshape(layers[index].weights.shape), rows.sum(axis=1)]
        if index:
            gradient = layers[index].spread(gradient) * (plain > 0)
    return found


class Optimiser:
    """AdamW, with a rate that rises and falls once. It changes the layers in place."""

    def __init__(self, layers: Sequence[Layer], steps: int) -> None:
        self._parameters = [array for layer in layers for array in (layer.weights, layer.bias)]
        self._means, self._squares = ([np.zeros_like(p) for p in self._parameters] for _ in range(2))
        self._steps, self._done = steps, 0

    def step(self, gradients: Sequence[Array]) -> None:
        self._done += 1
        part = self._done / self._steps
        rate = _PEAK_RATE * min(part / _WARM_UP_PART, (1 - part) / (1 - _WARM_UP_PART))
        corrected = rate * (1 - _SQUARE_MOMENTUM**self._done) ** 0.5 / (1 - _MOMENTUM**self._done)
        for parameter, mean, square, gradient in zip(
            self._parameters, self._means, self._squares, gradients, strict=True
        ):
            mean += (1 - _MOMENTUM) * (gradient - mean)
            square += (1 - _SQUARE_MOMENTUM) * (np.square(gradient) - square)
            parameter -= rate * _DECAY * parameter + corrected * mean / (np.sqrt(square) + 1e-8)
