"""Waits between attempts to reach a server."""

import random
from collections.abc import Iterator

_FIRST_WAIT_S = 0.05
_LONGEST_WAIT_S = 2.0


def backoff_waits_s() -> Iterator[float]:
    """Endless. The jitter keeps a fleet from returning to a restarted server all at once."""
    wait_s = _FIRST_WAIT_S
    while True:
        yield wait_s * random.uniform(0.5, 1)
        wait_s = min(wait_s * 2, _LONGEST_WAIT_S)
