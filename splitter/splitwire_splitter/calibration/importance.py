"""Spends bits where objects are: a small net predicts from the features how coarse each block may be."""

import functools
from collections.abc import Sequence

import numpy as np

from splitwire_common.tensors import Array
from splitwire_splitter.calibration import small_net
from splitwire_splitter.calibration.examples import Examples
from splitwire_splitter.calibration.layout import Layout
from splitwire_splitter.calibration.small_net import Layer
from splitwire_splitter.calibration.transform import Transform

_WIDTH = 24
# A few hundred views teach what objects look like in a few passes. More passes teach the views.
_PASSES, _FEWEST_STEPS, _BATCH = 7, 60, 8
# Of the mean importance. No block is worth nothing, since an object may appear in it.
_FLOOR = 0.02
# The step falls with this power of the importance.
_STRENGTH = 0.6
_AVERAGE_COARSENESS = 6
# Eight times the average step. Only frames unlike any that the net has seen make it ask for more.
COARSEST = 12


def fit_importance(examples: Examples, transform: Transform) -> tuple[Layer, ...]:
    """From the centred features to the coarseness, before rounding."""
    random = np.random.default_rng(0)
    layers = _new_layers(examples.layout.map_shape[0], examples.layout.block, random)
    variances = np.mean([np.square(f - transform.mean).mean(axis=(1, 2)) for f in examples.features], axis=0)
    scales = (variances + variances.mean() / 1000 + 1e-30)[:, None, None] ** np.float32(-0.5)
    strengths = np.sqrt(examples.energies)
    targets = (strengths / (strengths.mean() or 1) + _FLOOR).astype(np.float32)
    steps = max(_FEWEST_STEPS, round(_PASSES * len(targets) / _BATCH))
    optimiser = small_net.Optimiser(layers, steps)
    for batch in random.integers(len(targets), size=(steps, _BATCH)):
        gradients = [
            small_net.parameter_gradients(
                layers,
                transform.centred(examples.features[i]) * scales,
                functools.partial(_slope, targets[i]),
            )
            for i in batch
        ]
        optimiser.step([np.mean(each, axis=0) for each in zip(*gradients, strict=True)])
    first, *middle, last = layers
    half_octaves = np.float32(-2 * _STRENGTH / np.log(2))
    return (
        Layer((first.weights * scales).astype(np.float32), first.bias, first.stride),
        *middle,
        Layer(last.weights * half_octaves, last.bias * half_octaves + np.float32(_AVERAGE_COARSENESS), 1),
    )


def coarseness(layers: Sequence[Layer], centred: Array) -> Array:
    rounded: Array = np.rint(np.clip(small_net.run(layers, centred)[0], 0, COARSEST))
    return rounded.astype(np.int32)


def importance_macs(layout: Layout) -> int:
    total, cells = 0, layout.padded_cells
    for inputs, outputs, side, stride in _layer_shapes(layout.map_shape[0], layout.block):
        cells //= stride * stride
        total += cells * inputs * outputs * side * side
    return total


def _new_layers(channels: int, block: int, random: np.random.Generator) -> list[Layer]:
    return [Layer.random(*shape, random) for shape in _layer_shapes(channels, block)]


def _layer_shapes(channels: int, block: int) -> list[tuple[int, int, int, int]]:
    """Each layer's channels before and after, its side and its stride."""
    second = min(block, 2)
    first = block // second
    shapes = [(channels, _WIDTH, first, first), (_WIDTH, _WIDTH, second, second)]
    return shapes + [(_WIDTH, _WIDTH, 3, 1)] * 2 + [(_WIDTH, 1, 1, 1)]


def _slope(target: Array, logarithm: Array) -> Array:
    """Of target / estimate + log(estimate), which is least at the target's mean: missing an object costs
    far more than expecting one in vain, and bits are spent by the logarithm."""
    slope: Array = (1 - target * np.exp(-np.clip(logarithm, -8, 8))) / target.size
    return slope
