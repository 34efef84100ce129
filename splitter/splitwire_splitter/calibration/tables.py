"""Fits the entropy coder's tables, by running the real encoder and learning from what it coded."""

from collections.abc import Sequence

import numpy as np

from splitwire_common.codecs.bitstream import Plane
from splitwire_common.codecs.bitstream.constants import (
    CONTEXTS,
    DECISIONS,
    END_AT,
    LEVEL_AT,
    MIN_PROBABILITY,
    RAW_BITS,
    SET_SIZE,
    UNIT_CONTEXT,
    Integers,
)
from splitwire_common.codecs.bitstream.plane import Blocks, Shape, to_blocks
from splitwire_common.codecs.bitstream.tables import PlaneTables, pack_tables
from splitwire_common.fit import MAX_STEP_INDEX
from splitwire_splitter.calibration.sampling import evenly
from splitwire_splitter.calibration.tables_prediction import fit_prediction
from splitwire_splitter.calibration.tables_statistics import DEFAULT_WEIGHTS, Observations, to_fixed_point

# More coefficients than this add time and memory, and almost nothing to the fit.
_MAX_COEFFICIENTS = 32_000_000
# Each round codes this share of the frames, and may refit the context model, on which the rest depends.
_ROUNDS = ((0.1, True), (0.1, False), (0.1, False), (1.0, True), (0.2, False), (1.0, False))
_MIN_TRIALS = 8
# The tables must also serve steps beyond those that are given.
_STEP_MARGIN = 10


def fit_tables(frames: Sequence[Sequence[Plane]], step_indices: Sequence[int]) -> bytes:
    """The tables for a PlaneCoder. They serve any step index, and those near `step_indices` best.

    Raises TensorError for planes that the coder would refuse, or whose shape differs between frames.
    """
    if not len(frames) or not len(step_indices):
        raise ValueError("fitting tables needs at least one frame and one step index")
    if min(step_indices) < 0 or max(step_indices) > MAX_STEP_INDEX:
        raise ValueError(f"the step indices are {list(step_indices)}; expected 0 to {MAX_STEP_INDEX}")
    beyond = [max(min(step_indices) - _STEP_MARGIN, 0), min(max(step_indices) + _STEP_MARGIN, MAX_STEP_INDEX)]
    steps = [int(step) for step in (*step_indices, *step_indices, *beyond)]
    size = sum(plane.coefficients.size for plane in frames[0])
    chosen = evenly(frames, max(_MAX_COEFFICIENTS // size, _MIN_TRIALS))
    return pack_tables([_fit_plane(planes, steps) for planes in zip(*chosen, strict=True)])


def _fit_plane(planes: Sequence[Plane], steps: list[int]) -> PlaneTables:
    components, rows, columns = planes[0].coefficients.shape
    shape = components, rows, columns
    sources = [to_blocks(plane, shape) for plane in planes]
    tables = _first_tables(sources, shape)
    for share, refit_contexts in _ROUNDS:
        count = max(round(share * len(sources)), _MIN_TRIALS, len(steps))
        trials = [
            (sources[index * len(sources) // count], steps[index % len(steps)]) for index in range(count)
        ]
        seen = Observations(tables, shape, trials)
        probabilities, experience = seen.probabilities()
        tables = tables._replace(
            scale_weights=seen.scale_weights() if refit_contexts else tables.scale_weights,
            point_offsets=seen.point_offsets(),
            probabilities=probabilities,
            experience=experience,
        )
    return tables


def _first_tables(sources: Sequence[Blocks], shape: Shape) -> PlaneTables:
    prediction = fit_prediction(sources, shape)
    return PlaneTables(
        **prediction,
        scale_weights=to_fixed_point(np.tile(DEFAULT_WEIGHTS, (len(prediction["band_scales"]), 1))),
        point_offsets=_usual_offsets(),
        probabilities=_usual_probabilities(),
        experience=np.zeros(SET_SIZE, np.int32),
    )


def _usual_probabilities() -> Integers:
    """Near where fits end up. Levels and probabilities follow each other slowly, so the start matters."""
    magnitudes = np.exp2((np.arange(CONTEXTS) - UNIT_CONTEXT) / 4)
    odds_of_more = np.empty((CONTEXTS, 2, DECISIONS))
    rising = (np.arange(DECISIONS) + 1) ** 0.8
    odds_of_more[:] = (magnitudes / np.exp2(RAW_BITS))[:, None, None] ** 1.5 / rising / 3
    odds_of_more[:, 0, 0] = np.minimum(0.85 * magnitudes**2.5, 1.2 * magnitudes)
    odds_of_more[:, 1, 0] = 6 * magnitudes
    chances = np.full(SET_SIZE, 0.5)
    chances[LEVEL_AT:END_AT] = 1 / (1 + odds_of_more.ravel())
    return np.array(np.clip(2**16 * chances, MIN_PROBABILITY, 2**16 - MIN_PROBABILITY), np.int32)


def _usual_offsets() -> Integers:
    """Where levels are rare, the encoder keeps only residuals that lie beyond their point."""
    rarity = np.interp(np.arange(CONTEXTS) - UNIT_CONTEXT, [-6, 12], [1, 0])
    return np.array(np.outer(rarity, [12, 18, 22, 22]).ravel(), np.int32)
