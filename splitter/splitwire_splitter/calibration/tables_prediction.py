"""Fits a plane's means, and the integer matrices that predict a block from its neighbours."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from splitwire_common.codecs.bitstream.constants import BAND, OCTAVE, UNIT_BITS, Integers
from splitwire_common.codecs.bitstream.plane import Blocks, Shape
from splitwire_common.codecs.bitstream.prediction import OUTPUT_BITS
from splitwire_common.codecs.bitstream.tables import POSITIONS

Floats = NDArray[np.float32]

# How many components the matrices read and predict. More save under one per cent, and slow each frame.
_LEADING = 128
_PREDICTED = 160
# The inputs' standard deviation is at least this after their shift, and below twice this.
_INPUT_SPREAD = 256
# With few samples, a border's mean stays near the plane's, and the matrices near zero.
_PRIOR_SAMPLES = 30
_RIDGE = 6


def fit_prediction(sources: Sequence[Blocks], shape: Shape) -> dict[str, Integers]:
    """The fields of PlaneTables that do not depend on the step."""
    components, rows, columns = shape
    values = np.stack([source.values for source in sources]).reshape(-1, rows, columns, components)
    leading, predicted = min(_LEADING, components), min(_PREDICTED, components)
    positions = 3 * _border_classes(rows)[:, None] + _border_classes(columns)
    means = _fit_means(values, positions)
    centred = (values - means[positions]).astype(np.float32)
    spread = np.sqrt(np.mean(np.square(centred[..., :leading]), axis=(0, 1, 2)))
    input_shifts = np.log2(np.maximum(spread / _INPUT_SPREAD, 1)).astype(np.int32)
    inputs = centred[..., :leading] / np.exp2(input_shifts).astype(np.float32)
    targets = centred[..., :predicted]
    both = np.concatenate([inputs[:, 1:, :-1], inputs[:, :-1, 1:]], axis=-1)
    matrices = [
        _regress(both, targets[:, 1:, 1:]),
        _regress(inputs[:, :, :-1], targets[:, :, 1:]),
        _regress(inputs[:, :-1], targets[:, 1:]),
    ]
    # `targets` is a view, so this leaves the residuals in `centred`.
    targets[:, 1:, 1:] -= both @ matrices[0].T.astype(np.float32)
    magnitudes = np.maximum(np.mean(np.abs(centred), axis=(0, 1, 2)), 1)
    (from_both, from_left, from_above), shifts = zip(*map(_to_integers, matrices), strict=True)
    band_scales, scale_offsets = _to_scales(magnitudes)
    return {
        "means": means,
        "input_shifts": input_shifts,
        "from_both": from_both,
        "from_left": from_left,
        "from_above": from_above,
        "output_shifts": np.stack(shifts),
        "band_scales": band_scales,
        "scale_offsets": scale_offsets,
    }


def _border_classes(count: int) -> Integers:
    classes = np.ones(count, np.int32)
    classes[-1], classes[0] = 2, 0
    return classes


def _fit_means(values: Integers, positions: Integers) -> Integers:
    by_block = values.mean(axis=0)
    overall = by_block.mean(axis=(0, 1))
    means = np.tile(overall, (POSITIONS, 1))
    for position in np.unique(positions):
        chosen = by_block[positions == position]
        samples = len(chosen) * len(values)
        means[position] += (chosen.mean(axis=0) - overall) * samples / (samples + _PRIOR_SAMPLES)
    return np.asarray(np.round(means), np.int32)


def _regress(inputs: Floats, targets: Floats) -> NDArray[np.float64]:
    inputs, targets = inputs.reshape(-1, inputs.shape[-1]), targets.reshape(-1, targets.shape[-1])
    gram = (inputs.T @ inputs).astype(np.float64)
    ridge = np.diag(gram) * (_RIDGE * len(gram) / max(len(inputs), 1)) + 1
    return np.linalg.solve(gram + np.diag(ridge), inputs.T @ targets).T


def _to_integers(matrix: NDArray[np.float64]) -> tuple[Integers, Integers]:
    """Weights of eight bits, with a shift for each row."""
    scaled = matrix * 2**OUTPUT_BITS
    shifts = np.minimum(np.ceil(np.log2(np.maximum(np.abs(scaled).max(axis=1) / 127, 1))), 31)
    weights = np.clip(np.round(scaled / np.exp2(shifts)[:, None]), -127, 127)
    return np.ascontiguousarray(weights, np.int16), shifts.astype(np.int32)


def _to_scales(magnitudes: Floats) -> tuple[Integers, Integers]:
    bands = np.arange(len(magnitudes)) // BAND
    by_band = np.bincount(bands, magnitudes) / np.bincount(bands)
    offsets = np.clip(np.round(OCTAVE * np.log2(magnitudes / by_band[bands])), -128, 127)
    # The coder counts in 256ths, and its logarithm is three octaves low.
    return np.round(OCTAVE * (np.log2(by_band) + UNIT_BITS - 3)).astype(np.int32), offsets.astype(np.int32)
