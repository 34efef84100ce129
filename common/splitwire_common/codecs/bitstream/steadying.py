"""Hysteresis for the coarseness in video, whose flicker would otherwise be paid for in every frame."""

import numpy as np

from splitwire_common.codecs.bitstream.constants import Integers

_FRACTION_BITS = 4
_ONE = 1 << _FRACTION_BITS


def start_average(coarseness: Integers) -> Integers:
    return coarseness << _FRACTION_BITS


def update_average(average: Integers, coarseness: Integers) -> Integers:
    """Follows a jump at once, and a change by one over a few frames."""
    change = start_average(coarseness) - average
    return np.where(np.abs(change) >= 2 * _ONE, average + change, average + ((change + 2) >> 2))


def steady_coarseness(average: Integers, in_force: Integers) -> Integers:
    moved = np.abs(average - start_average(in_force)) >= _ONE * 3 // 4
    return np.where(moved, (average + _ONE // 2) >> _FRACTION_BITS, in_force)
