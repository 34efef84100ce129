"""Sustained frame rate."""

import threading
import time

from benchmarks.headline.contenders import TIMEOUT_S


def pipelined(contender, frames, seconds, fewest, lone_s=None):
    """The frames after the first of a full pipeline, and the time that they have added.

    A pipeline takes one frame's latency, `lone_s`, and then one interval for each further frame. That holds
    even where results come in bunches. Without `lone_s` the frames are a video: its key frame goes first and
    does not count, and its second frame goes alone to give that latency.
    """
    answered, taken_at, is_video = threading.Semaphore(0), [], lone_s is None
    alone = 2 if is_video else 0

    def paced():
        for number, rgb in enumerate(frames):
            if number >= alone + fewest and time.perf_counter() - taken_at[alone] > seconds:
                return
            taken_at.append(time.perf_counter())
            yield rgb
            if number < alone:
                answered.acquire(timeout=TIMEOUT_S)

    answered_at = []
    for _ in contender.stream(paced(), is_video):
        answered_at.append(time.perf_counter())
        answered.release()
    lone_s = answered_at[1] - taken_at[1] if is_video else lone_s
    count, whole_s = len(answered_at) - alone, answered_at[-1] - taken_at[alone]
    # With very few frames, a drift in speed could leave next to nothing of the difference.
    if whole_s < 1.25 * lone_s:
        return count, whole_s
    return count - 1, whole_s - lone_s
