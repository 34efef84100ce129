"""Runs a fuzz target: a function that damages a valid file, reads it, and checks what it gets.

By default a target runs a few fixed cases. SPLITWIRE_FUZZ=N has Hypothesis search N times as many, and shrink
what it finds. Its derandomised mode would not do for the former: that draws on the constants of whatever
source is imported, so an unrelated change would bring new cases.
"""

import collections
import contextlib
import os
import re
import resource
import signal
from pathlib import Path
from random import Random

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from splitwire_common.errors import SplitwireError

CAMPAIGN = int(os.environ.get("SPLITWIRE_FUZZ", "0"))
# Only a thread can end a test that hangs in native code.
WATCHDOG = pytest.mark.timeout(300 + 10 * CAMPAIGN, method="thread")
# For one case, whose files have a few kilobytes. Processor time does not depend on the machine's load.
MAX_CPU_S = 20
MAX_GROWTH_BYTES = 4 << 30
MAX_MESSAGE_LENGTH = 20_000
# What a library's exception says when a broad handler has only wrapped it.
_UNCLEAR = re.compile(r"Traceback|MemoryError|NoneType|object has no attribute|(list|tuple) index out of")


class TooSlow(BaseException):
    """No Exception, so that no handler takes it for a refusal."""


def fuzz(target, cases):
    """`target(random)` must return, or raise a SplitwireError that can be read. Both must occur."""
    outcomes = collections.Counter()

    def run(random):
        outcomes[outcome_of(target, random)] += 1

    if CAMPAIGN:
        search = settings(
            max_examples=cases * CAMPAIGN, deadline=None, suppress_health_check=list(HealthCheck)
        )
        search(given(st.randoms())(run))()
    else:
        for seed in range(cases):
            run(Random(seed))
    print(f"{outcomes['accepted']:,} accepted, {outcomes['refused']:,} refused")
    assert min(outcomes["accepted"], outcomes["refused"]) >= cases // 20, "the damage is too one-sided"


def outcome_of(target, random):
    try:
        with _capped():
            target(random)
    except SplitwireError as error:
        message = str(error)
        if not 20 <= len(message) <= MAX_MESSAGE_LENGTH or _UNCLEAR.search(message):
            raise AssertionError(f"an unclear message of {len(message):,} characters") from error
        return "refused"
    return "accepted"


@contextlib.contextmanager
def _capped():
    def interrupt(*_):
        raise TooSlow(f"the case took more than {MAX_CPU_S} s of processor time")

    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    cap = min(limit for limit in (in_use + MAX_GROWTH_BYTES, soft) if limit != resource.RLIM_INFINITY)
    handler = signal.signal(signal.SIGPROF, interrupt)
    resource.setrlimit(resource.RLIMIT_AS, (cap, hard))
    signal.setitimer(signal.ITIMER_PROF, MAX_CPU_S)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))
        signal.signal(signal.SIGPROF, handler)
