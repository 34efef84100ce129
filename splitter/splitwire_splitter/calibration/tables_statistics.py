"""Learns the context model, the reconstruction points and the probabilities from what the encoder coded."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from splitwire_common.codecs.bitstream import range_coder
from splitwire_common.codecs.bitstream.constants import (
    BAND,
    CONTEXTS,
    FEATURES,
    MAX_EXPERIENCE,
    MIN_PROBABILITY,
    OCTAVE,
    POINT_BITS,
    PROBABILITIES,
    SET_SIZE,
    UNIT_BITS,
    UNITS,
    WEIGHT_BITS,
    Integers,
)
from splitwire_common.codecs.bitstream.passes import PlanePass
from splitwire_common.codecs.bitstream.plane import Blocks, Shape
from splitwire_common.codecs.bitstream.tables import PlaneTables

# A fair estimate for any band. The fit starts here, and stays near where a band has few observations.
DEFAULT_WEIGHTS = np.array([-2.6, 0.5, 0, 0.5, 0, 0.1, 0.1, -0.1, 0, 0, 0.2, 0.3, 0])
_PULL_TO_DEFAULT = 10
_NEWTON_STEPS = 4


class Observations:
    """What the encoder did with some frames under one set of tables."""

    def __init__(self, tables: PlaneTables, shape: Shape, trials: Sequence[tuple[Blocks, int]]) -> None:
        self._tables = tables
        self._tally = np.zeros((PROBABILITIES, 2), np.int64)
        self._overshoots, self._points = np.zeros((2, 4 * CONTEXTS))
        features, sums, ends = [], [], []
        plane_pass = PlanePass(tables, shape)
        for source, step_index in trials:
            coder = range_coder.start_encoding(plane_pass.max_bytes, self._tally)
            state, work = plane_pass.run(coder, source, step_index, None)
            units = UNITS[step_index + 4 * source.coarseness]
            features.append(work.features)
            sums.append(work.activities[:-1, :-1] // units[:, None])
            ends.append(work.ends)
            coded = np.flatnonzero((np.arange(shape[0]) < BAND * work.ends[:, None]) & (work.levels != 0))
            levels = work.levels.take(coded)
            errors = (source.values.take(coded) - state.values.take(coded)) / units[coded // shape[0]]
            points = 2 * work.contexts.take(coded).astype(np.intp) + (np.abs(levels) > 1)
            self._overshoots += np.bincount(points, errors * np.sign(levels), len(self._points))
            self._points += np.bincount(points, minlength=len(self._points))
        self._features, self._sums, self._ends = map(np.concatenate, (features, sums, ends))

    def scale_weights(self) -> Integers:
        components = len(self._tables.scale_offsets)
        weights = []
        for band in range(self._sums.shape[1]):
            reached = self._ends > band
            width = min(BAND, components - band * BAND)
            weights.append(
                _regress(self._features[reached, band] / OCTAVE, self._sums[reached, band] / width)
            )
        return to_fixed_point(np.array(weights))

    def point_offsets(self) -> Integers:
        """Each point moves to the mean of the residuals that it stood for."""
        change = self._overshoots * 2 ** (POINT_BITS + UNIT_BITS) / (self._points + 50)
        return np.asarray(np.clip(np.round(self._tables.point_offsets + change), -31, 31), np.int32)

    def probabilities(self) -> tuple[Integers, Integers]:
        """With their experience. Those that were seldom used stay near what they were."""
        zeros, total = self._tally[:SET_SIZE, 0], self._tally[:SET_SIZE].sum(axis=1)
        chances = (2**16 * zeros + 4 * self._tables.probabilities) // (total + 4)
        return (
            np.clip(chances, MIN_PROBABILITY, 2**16 - MIN_PROBABILITY).astype(np.int32),
            np.minimum(total + 2, MAX_EXPERIENCE).astype(np.int32),
        )


def to_fixed_point(weights: NDArray[np.float64]) -> Integers:
    return np.asarray(np.clip(np.round(weights * 2**WEIGHT_BITS), -(2**15), 2**15 - 1), np.int32)


def _regress(features: NDArray[np.float64], magnitudes: NDArray[np.float64]) -> NDArray[np.float64]:
    """Weights with which 2 ** (features @ weights) is the expected magnitude, by reweighted least squares."""
    weights = DEFAULT_WEIGHTS
    # Starting at the observations keeps the first step tame however wrong the default is.
    expected = magnitudes + 0.05
    for _ in range(_NEWTON_STEPS):
        # Small magnitudes vary as counts do, and large ones in proportion to their size.
        precision = 4 * expected / (1 + expected)
        wanted = np.log2(expected) + np.clip((magnitudes - expected) / expected / np.log(2), -4, 16)
        weighted = features.T * precision
        weights = DEFAULT_WEIGHTS + np.linalg.solve(
            weighted @ features + _PULL_TO_DEFAULT * np.eye(FEATURES),
            weighted @ (wanted - features @ DEFAULT_WEIGHTS),
        )
        expected = np.exp2(np.clip(features @ weights, -10, 30))
    return weights
