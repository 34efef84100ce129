"""Waits between attempts to reach a server."""

import random
import time
from collections.abc import Iterator

_FIRST_WAIT_S = 0.05
_USUAL_WAIT_S = 2.0
_SHARE_OF_OUTAGE = 1 / 30


def backoff_waits_s(longest_s: float = _USUAL_WAIT_S) -> Iterator[float]:
    """Endless. The jitter keeps a fleet from returning to a restarted server all at once.

    Only in a long outage do they grow beyond 2 s, up to `longest_s`.
    """
    wait_s, started_at = _FIRST_WAIT_S, time.monotonic()
    while True:
        yield wait_s * random.uniform(0.5, 1)
        patience_s = max(_USUAL_WAIT_S, (time.monotonic() - started_at) * _SHARE_OF_OUTAGE)
        wait_s = min(wait_s * 2, patience_s, longest_s)
