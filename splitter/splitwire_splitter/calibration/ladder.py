"""Finds the quantiser steps that give wanted agreements, from a few noisy measurements."""

from collections.abc import Callable, Sequence

import numpy as np

from splitwire_common.fit import MAX_STEP_INDEX, Level
from splitwire_common.tensors import Array

_OCTAVE = 8
# Levels closer than this would hardly differ in bytes.
_LEAST_GAP = 2
# In points of agreement.
_NEGLIGIBLE_GAIN = 1.0


def climb(measure: Callable[[int], Level], start: int, lowest: float, highest: float) -> list[Level]:
    """Measures at steps an octave apart until they span both agreements or end. The coarsest is first."""
    rungs = [measure(start)]
    while rungs[0].agreement > lowest and rungs[0].step_index + _OCTAVE <= MAX_STEP_INDEX:
        rungs.insert(0, measure(rungs[0].step_index + _OCTAVE))
    while rungs[-1].agreement < highest and rungs[-1].step_index >= _OCTAVE and not _has_stalled(rungs):
        rungs.append(measure(rungs[-1].step_index - _OCTAVE))
    best = max(rung.agreement for rung in rungs)
    if best < highest:
        # The curve has levelled off short of the aim, and the steps beyond its knee would only cost bytes.
        knee = next(index for index, rung in enumerate(rungs) if rung.agreement >= best - _NEGLIGIBLE_GAIN)
        del rungs[knee + 1 :]
    return rungs


def steps_for(rungs: Sequence[Level], agreements: Sequence[float]) -> list[int]:
    """Distinct steps for rising agreements."""
    wanted = [round(_at(rungs, [rung.step_index for rung in rungs], each)) for each in agreements]
    steps: list[int] = []
    for finer_count, step in zip(reversed(range(len(wanted))), wanted, strict=True):
        steps.append(max(min(step, steps[-1] - _LEAST_GAP if steps else step), _LEAST_GAP * finer_count))
    return steps


def bytes_at(rungs: Sequence[Level], agreement: float) -> float:
    """Infinite if no step reaches the agreement."""
    if max(rung.agreement for rung in rungs) < agreement:
        return float("inf")
    return float(np.exp(_at(rungs, np.log([rung.wire_bytes for rung in rungs]), agreement)))


def _has_stalled(rungs: Sequence[Level]) -> bool:
    """Two octaves without a gain, on the upper part of the curve: the error is not the quantiser's."""
    return len(rungs) > 2 and 50 < rungs[-1].agreement <= rungs[-3].agreement


def _at(rungs: Sequence[Level], values: Sequence[float] | Array, agreement: float) -> float:
    """The curve is nearly straight in the logarithm of what agreement lacks. Sorting evens out the noise."""
    closeness = np.sort([_closeness(rung.agreement) for rung in rungs])
    return float(np.interp(_closeness(agreement), closeness, values))


def _closeness(agreement: float) -> float:
    return -float(np.log(100.5 - agreement))
