"""One camera's objects, from its live frames and from those that the spool replays behind them."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from splitwire_common.detections import Detections
from splitwire_edge.daemon.config import EventsConfig
from splitwire_edge.daemon.events.tracker import Tracker
from splitwire_edge.daemon.events.tracks import MAX_STEP_S, Track, sightings_in
from splitwire_edge.daemon.events.visits import Visits
from splitwire_edge.daemon.results import FrameResult

Change: TypeAlias = tuple[Literal["appeared", "left"], Track]

# A replay is over when live frames have gone on for this long without it.
REPLAY_OVER_S = 30.0
# At the end of a source there is no time to wait for leave_after_s.
_MISSES_AT_THE_END = 4


@dataclass
class Scene:
    live: Tracker = field(default_factory=Tracker)
    visits: Visits = field(default_factory=Visits)
    # For frames older than the last live one. Whether its objects are news shows only when they have
    # left, since a car that arrived in the outage and stayed was reported when the link came back.
    late: Tracker = field(default_factory=Tracker)
    late_idle_s: float = 0

    def update(self, result: FrameResult, found: Detections, config: EventsConfig) -> list[Change]:
        sightings, clock_s, previous_s = sightings_in(result, found), result.info.clock_s, self.live.clock_s
        if result.is_replayed and previous_s is not None and clock_s < previous_s:
            self.late_idle_s = 0
            return self._news_of(self.late.update(sightings, clock_s, config)[1])
        appeared, left = self.live.update(sightings, clock_s, config)
        self.visits.update(self.live.tracks, previous_s, clock_s)
        changes: list[Change] = [("left", track) for track in left]
        changes += [("appeared", track) for track in appeared]
        if self.late.tracks and previous_s is not None:
            self.late_idle_s += min(max(0, clock_s - previous_s), MAX_STEP_S)
            if self.late_idle_s >= REPLAY_OVER_S:
                changes += self._end_replay()
        return changes

    def end(self) -> list[Change]:
        """What is still in view has not left, and is not reported so."""
        gone = [track for track in self.live.tracks if track.confirmed and track.misses >= _MISSES_AT_THE_END]
        return [*self._end_replay(), *(("left", track) for track in gone)]

    def _end_replay(self) -> list[Change]:
        tracks, self.late = self.late.tracks, Tracker()
        return self._news_of(tracks)

    def _news_of(self, tracks: list[Track]) -> list[Change]:
        changes: list[Change] = []
        for track in tracks:
            if track.confirmed and not self.visits.explain(track):
                changes += [("appeared", track), ("left", track)]
        return changes
