"""Where and when live frames showed reported objects, so that replayed frames do not report them again."""

import itertools
from dataclasses import dataclass, field

from splitwire_edge.daemon.events.boxes import Box, distances, iou
from splitwire_edge.daemon.events.matching import reach
from splitwire_edge.daemon.events.tracks import SAME_PLACE_IOU, SETTLE_S, Sighting, Track

# Beyond any clock, and still a number in JSON.
FOREVER_S = 1e18
# Parked cars, and all that was seen at either end of a long outage, make long visits. They are kept apart,
# so that a busy scene does not push them out before the spool is empty.
_LONG_S = 30.0
_MAX_LONG, _MAX_SHORT = 128, 128
# A moving object is recognised for this long before and after live frames showed it.
_SLACK_S = 6.0


@dataclass
class Visit:
    """An object's stay in one place."""

    label: str
    box: Box
    # It was seen there from `first_s` to `last_s`, and may have been there from `since_s` to `until_s`.
    since_s: float
    first_s: float
    last_s: float
    until_s: float = FOREVER_S
    is_reported: bool = False

    def explains(self, seen: Sighting, is_standing: bool) -> bool:
        if not self.since_s - _SLACK_S <= seen.clock_s <= self.until_s + _SLACK_S:
            return False
        is_parked = self.last_s - self.first_s >= SETTLE_S
        apart_s = max(0, self.first_s - seen.clock_s, seen.clock_s - self.last_s)
        if iou(self.box, seen.box) >= SAME_PLACE_IOU and (is_parked or is_standing or apart_s <= _SLACK_S):
            return True
        # It may have been on its way here, or from here.
        if seen.label != self.label or apart_s > _SLACK_S or (is_parked and not apart_s):
            return False
        return bool(distances([self.box], [seen.box], seen.width / seen.height) <= reach(apart_s))


@dataclass
class Visits:
    # By the frame and row in which the track began.
    current: dict[str, Visit] = field(default_factory=dict)
    long: list[Visit] = field(default_factory=list)
    short: list[Visit] = field(default_factory=list)
    # From when to when there were last no live frames.
    gap: tuple[float, float] = (0, 0)

    def update(self, tracks: list[Track], previous_s: float | None, clock_s: float) -> None:
        """After each live frame."""
        since_s = -FOREVER_S if previous_s is None else min(previous_s, clock_s)
        if clock_s - since_s > _SLACK_S:
            self.gap = since_s, clock_s
        earlier, self.current = self.current, {}
        for track in tracks:
            key, seen = f"{track.first.frame_id} {track.first.row}", track.last
            visit = earlier.get(key)
            if visit and iou(visit.box, seen.box) >= SAME_PLACE_IOU:
                del earlier[key]
                # A clock that is set back must not put the visit into the future.
                visit.since_s, visit.first_s = min(visit.since_s, clock_s), min(visit.first_s, clock_s)
                visit.last_s = seen.clock_s
            elif visit and not visit.is_reported:
                # Its visit will be kept only once it is reported, and must then reach back to its start.
                visit = Visit(seen.label, seen.box, visit.since_s, visit.first_s, clock_s)
            else:
                # The first frames after a gap may have missed it.
                is_back = track.hits == 1 and 0 <= clock_s - self.gap[1] <= _SLACK_S
                visit = Visit(seen.label, seen.box, self.gap[0] if is_back else since_s, clock_s, clock_s)
            visit.is_reported = track.confirmed is not None
            self.current[key] = visit
        for visit in earlier.values():
            if visit.is_reported:
                visit.until_s = clock_s
                (self.long if clock_s - visit.since_s >= _LONG_S else self.short).append(visit)
        del self.long[:-_MAX_LONG], self.short[:-_MAX_SHORT]

    def explain(self, track: Track) -> bool:
        """Whether a track from replayed frames begins or ends as an object of the live ones.

        What lies between is not compared: there a passing car covers the parked one.
        """
        is_standing = track.is_at_home
        return any(
            visit.explains(
                track.first, is_standing and iou(track.first.box, track.last.box) >= SAME_PLACE_IOU
            )
            or visit.explains(track.last, is_standing)
            for visit in itertools.chain(self.current.values(), self.long, self.short)
        )
