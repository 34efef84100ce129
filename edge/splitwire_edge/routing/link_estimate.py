"""The link's speed, from the times that its messages take."""

import collections
import math
import statistics
from dataclasses import dataclass

from splitwire_common.costs import LinkSpeed, link_bytes

# A shaper lets a short burst through at once, so a message vouches only for so many times its size.
REACH = 4
_VOUCHES_S, _VOUCHES_MESSAGES = 4.0, 4
_RTT_MEMORY_S = 120.0
# Below this, a message measures the round trip alone.
_SMALLEST_SAMPLE_BYTES = 256
_SHORTEST_SENDING_S = 1e-4


@dataclass(frozen=True)
class _Sample:
    at: float
    wire_bytes: float
    bits_per_s: float


class LinkEstimate:
    def __init__(self) -> None:
        self._samples: collections.deque[_Sample] = collections.deque(maxlen=256)
        # When each was taken, and its value. Values rise along it, so the first is the least.
        self._round_trips: collections.deque[tuple[float, float]] = collections.deque()
        self._delivered_at = -math.inf
        # Whether the last message was far faster or slower than the estimate.
        self.has_surprised = False

    @property
    def rtt_s(self) -> float:
        return self._round_trips[0][1] if self._round_trips else 0.0

    @property
    def speed(self) -> LinkSpeed | None:
        return self._speed_of(list(self._samples)[-3:])

    def add(self, now: float, wire_bytes: float, round_trip_s: float, server_s: float) -> None:
        """For a message that has just been answered."""
        network_s, delivered_at = max(round_trip_s - server_s, 0.0), now - server_s
        trips = self._round_trips
        while trips and trips[-1][1] >= network_s:
            trips.pop()
        trips.append((now, network_s))
        while now - trips[0][0] > _RTT_MEMORY_S:
            trips.popleft()
        # The time that it queued behind the message before it is not its own.
        sending_s = min(network_s - self.rtt_s, delivered_at - self._delivered_at)
        self._delivered_at = max(self._delivered_at, delivered_at)
        if wire_bytes >= _SMALLEST_SAMPLE_BYTES:
            bits_per_s = 8 * link_bytes(wire_bytes) / max(sending_s, _SHORTEST_SENDING_S)
            self.has_surprised = not self.speed or not 0.5 < bits_per_s / self.speed.bits_per_s < 2
            self._samples.append(_Sample(now, wire_bytes, bits_per_s))

    def speed_for(self, now: float, wire_bytes: float) -> LinkSpeed | None:
        """None unless a recent message was large enough to tell."""
        telling = [sample for sample in self._recent(now) if REACH * sample.wire_bytes >= wire_bytes]
        speeds = (self._speed_of(telling[-3:]), self.speed)
        return min(filter(None, speeds), key=lambda speed: speed.bits_per_s) if telling else None

    def largest_bytes(self, now: float) -> float:
        return max((sample.wire_bytes for sample in self._recent(now)), default=0.0)

    def forget_speed(self) -> None:
        self._samples.clear()

    def _recent(self, now: float) -> list[_Sample]:
        first_kept = len(self._samples) - _VOUCHES_MESSAGES
        return [s for n, s in enumerate(self._samples) if n >= first_kept or now - s.at <= _VOUCHES_S]

    def _speed_of(self, samples: list[_Sample]) -> LinkSpeed | None:
        return (
            LinkSpeed(statistics.median_low(s.bits_per_s for s in samples), self.rtt_s) if samples else None
        )
