"""What is counted while the load runs. It has to be cheap, so all arithmetic waits for the report."""

import collections
import enum
from array import array

from splitwire_common.wire import inference_pb2 as pb

_MAX_DISTINCT_ERRORS = 10


class Outcome(str, enum.Enum):
    """Each frame that falls due ends as exactly one of these."""

    ANSWERED = "answered"
    SKIPPED = "skipped"
    OVERLOADED = "overloaded"
    EXPIRED = "expired"
    KEY_FRAME_NEEDED = "key_frame_needed"
    FAILED = "failed"
    TIMED_OUT = "timed_out"
    LOST = "lost"


_BY_CODE = {
    pb.FrameError.CODE_OVERLOADED: Outcome.OVERLOADED,
    pb.FrameError.CODE_EXPIRED: Outcome.EXPIRED,
    pb.FrameError.CODE_KEY_FRAME_NEEDED: Outcome.KEY_FRAME_NEEDED,
}


class Tally:
    def __init__(self) -> None:
        self.offered = self.sent = self.bytes_up = self.bytes_down = 0
        self.reopened_streams = self.broken_streams = 0
        self.outcomes = dict.fromkeys(Outcome, 0)
        self.errors: collections.Counter[str] = collections.Counter()
        # These three for the answered frames. Times are those of `time.perf_counter`.
        self.due_at, self.answered_at = array("d"), array("d")
        self.stage_us = dict.fromkeys(("queue", "decode", "bottom", "head"), 0)
        # How long after its time each frame of an open loop was handed to its device.
        self.lateness_s = array("d")
        self.health_s = array("d")
        self.unhealthy = 0

    def add_result(self, result: pb.Result, due_at: float, now: float) -> None:
        if result.HasField("error"):
            outcome = _BY_CODE.get(result.error.code, Outcome.FAILED)
            self.outcomes[outcome] += 1
            if outcome is Outcome.FAILED:
                self.add_error(result.error.message)
            return
        self.outcomes[Outcome.ANSWERED] += 1
        self.due_at.append(due_at)
        self.answered_at.append(now)
        for stage in self.stage_us:
            self.stage_us[stage] += getattr(result.timings, f"{stage}_us")

    def add_error(self, message: str) -> None:
        has_room = message in self.errors or len(self.errors) < _MAX_DISTINCT_ERRORS
        self.errors[message if has_room else "other errors"] += 1
