"""The encoder's choice of coarseness in video: without flicker, and finer where the picture stands still."""

import numpy as np

from splitwire_common.codecs.bitstream.constants import Integers

# A block that has long been skipped is likely to stay, so coding it once more, this much finer, pays for many
# frames. 0 turns that off.
REFINEMENT = 2
_REST_BEFORE_REFINEMENT = 16
# Blocks take turns, or a still scene would give one frame as large as a key frame.
_TURNS = 8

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


def held_back(coarseness: Integers, previous_average: Integers) -> Integers:
    """A block grows coarse when an object leaves it. Under the coarse step, its traces could pass as
    unchanged for ever, so the frame in which it leaves keeps nearly the old step."""
    return np.minimum(coarseness, ((previous_average + _ONE // 2) >> _FRACTION_BITS) + 1)


def refined(coarseness: Integers, in_force: Integers, rest: Integers) -> Integers:
    due = (rest == _REST_BEFORE_REFINEMENT + np.arange(len(rest)) % _TURNS) & (in_force >= coarseness)
    return np.where(due, np.maximum(coarseness - REFINEMENT, 0), coarseness)
