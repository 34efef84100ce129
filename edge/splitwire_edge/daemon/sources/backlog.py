"""The packets between a camera and its decoder."""

import threading
from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from av import Packet

# A decoder that is this far behind jumps ahead when a key frame arrives, which costs only the frames between.
CATCH_UP_S = 0.25
# Beyond these it gives up all frames until the next key frame.
MAX_LAG_S = 1.5
MAX_BYTES = 16_000_000


@dataclass(frozen=True)
class Arrival:
    packet: "Packet[Any]"
    # By time.monotonic.
    arrived_s: float


class Backlog:
    """Bounded in age and size. Left in the socket, packets would age unseen behind a slow decoder."""

    def __init__(self) -> None:
        # Packets that were given up.
        self.shed = 0
        self._waiting: deque[Arrival] = deque()
        self._size_bytes = 0
        self._needs_key_frame = False
        self._is_closed = False
        self._changed = threading.Condition()

    def put(self, arrival: Arrival) -> None:
        packet = arrival.packet
        with self._changed:
            lag_s = arrival.arrived_s - self._waiting[0].arrived_s if self._waiting else 0
            if lag_s > (CATCH_UP_S if packet.is_keyframe else MAX_LAG_S) or self._size_bytes > MAX_BYTES:
                self.shed += len(self._waiting)
                self._waiting.clear()
                self._size_bytes, self._needs_key_frame = 0, True
            if self._needs_key_frame and not packet.is_keyframe:
                self.shed += 1
                return
            self._needs_key_frame = False
            self._waiting.append(arrival)
            self._size_bytes += packet.size
            self._changed.notify()

    def get(self, timeout_s: float) -> Arrival | None:
        """None after the time-out, or if it is closed and empty."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._is_closed, timeout_s)
            if not self._waiting:
                return None
            arrival = self._waiting.popleft()
            self._size_bytes -= arrival.packet.size
            return arrival

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
