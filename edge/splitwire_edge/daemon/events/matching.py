"""Decides which detection of a frame continues which track."""

from collections.abc import Callable, Sequence

import numpy as np

from splitwire_common.tensors import Array
from splitwire_edge.daemon.events.boxes import distances, ious
from splitwire_edge.daemon.events.tracks import MAX_STEP_S, SAME_PLACE_IOU, Sighting, Track

_MIN_IOU = 0.25
# A box that fits this well is the same object, whatever it is called now.
_RELABEL_IOU = 0.6
# How far from where it is expected an object may be, in its own lengths, and how much further each second.
_REACH = 0.6
_REACH_PER_S = 1.3
# One sighting gives no speed, and it may be a car at 70 km/h.
_FIRST_REACH_PER_S = 4.0
# While it is unseen the reach grows slowly, or each newcomer would pass for someone who has just gone.
_REACH_PER_MISSED_S = 0.2


def reach(step_s: float) -> float:
    return _REACH + _REACH_PER_S * step_s


def match(
    tracks: Sequence[Track], sightings: Sequence[Sighting], clock_s: float, step_s: float
) -> dict[int, int]:
    """For the positions of tracks, those of their sightings. The surest pairs are made first."""
    pairs: dict[int, int] = {}
    if not tracks or not sightings:
        return pairs
    boxes = [seen.box for seen in sightings]
    expected = [track.expected_box(clock_s, step_s) for track in tracks]
    is_alike = np.array([[seen.label in track.votes for seen in sightings] for track in tracks])

    def column(value: Callable[[Track], float]) -> Array:
        return np.array([[value(track)] for track in tracks])

    overlap = ious(expected, boxes)
    fit = np.where(overlap >= np.where(is_alike, _MIN_IOU, _RELABEL_IOU), overlap + 0.2 * is_alike, 0)
    _pair(pairs, fit * column(lambda track: track.confirmed is not None))

    # Something unexplained stands where a track stood: the track had gone off with a passer-by.
    at_home = ious([track.home or (0, 0, 0, 0) for track in tracks], boxes)
    at_home *= at_home >= np.where(is_alike, SAME_PLACE_IOU, _RELABEL_IOU)
    at_home[[row for row, at in pairs.items() if at_home[row, at]]] = 0
    at_home[:, list(pairs.values())] = 0
    returning: dict[int, int] = {}
    _pair(returning, at_home)
    pairs |= returning
    _pair(pairs, fit)

    # At a low frame rate, or after some misses, the boxes of a moving object do not overlap.
    if step_s <= MAX_STEP_S:
        reaches = column(lambda track: _reach_of(track, step_s))
        apart = distances(expected, boxes, sightings[0].width / sightings[0].height)
        nearness = np.where(is_alike & (apart <= reaches), 1 / (1 + apart), 0)
        _pair(pairs, nearness * column(lambda track: not track.is_at_home))
        _pair(pairs, nearness)
    return pairs


def _reach_of(track: Track, step_s: float) -> float:
    if track.hits == 1 and not track.misses:
        return _REACH + _FIRST_REACH_PER_S * step_s
    return reach(step_s) + (0 if track.is_at_home else _REACH_PER_MISSED_S * track.missed_s)


def _pair(pairs: dict[int, int], merits: Array) -> None:
    """Adds pairs of what is still free, the best first. A merit of 0 rules a pair out."""
    taken = set(pairs.values())
    rows, columns = np.nonzero(merits)
    order = np.argsort(-merits[rows, columns], kind="stable")
    for row, column in zip(rows[order].tolist(), columns[order].tolist(), strict=True):
        if row not in pairs and column not in taken:
            pairs[row] = column
            taken.add(column)
