"""Takes the rig through the episodes and collects the evidence. It judges only a failure to recover."""

import bisect
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests.soak.growth import usage
from tests.soak.witness import write_clip

CLIP_FRAMES = 150
# From the end of an episode's last fault until nothing is left to make up for.
RECOVERY_S = 60


class Run:
    def __init__(self, rig, folder):
        self._rig, self._folder, self._episodes = rig, folder, []
        self._sink_sizes, self._is_over = [], threading.Event()

    def go(self, episodes, say):
        threading.Thread(target=self._watch_sink, daemon=True).start()
        try:
            status, started_at = self._at_rest(time.time()), time.time()
            for number, episode in enumerate(episodes):
                faults = ", ".join(f"{strike.fault} {strike.length_s:.0f} s" for strike in episode.strikes)
                say(f"{time.time() - started_at:5.0f} s: episode {number}: {faults}")
                self._episodes.append(self._episode(number, episode, status, started_at))
                status = self._episodes[-1]["after"]
        finally:
            self._is_over.set()
        return {
            "box_shares": {digest: share for digest, (_, share) in self._rig.versions.items()},
            "sent_at": self._rig.camera.sent_at[:],
            "episodes": self._episodes,
            "records": list(self._records()),
        }

    def _episode(self, number, episode, before, run_started_at):
        rig, first = self._rig, number * CLIP_FRAMES
        clip = self._folder / f"clip-{number}{'.h264' if number % 2 else ''}"
        write_clip(clip, range(first, first + CLIP_FRAMES))
        rig.last_words = []
        with ThreadPoolExecutor(len(episode.strikes)) as threads:
            striking = threads.map(self._strike, episode.strikes)
            time.sleep(episode.clip_after_s)
            rig.play(clip)
            strikes = list(striking)
        healed_at = time.time()
        recovery_s = self._at_rest(healed_at, clip)["at"] - healed_at
        rig.withdraw_old_versions()
        time.sleep(max(0, run_started_at + episode.ends_no_sooner_s - time.time()))
        after = self._at_rest(time.time(), clip)
        processes = [("daemon", rig.daemon.process.pid), ("server", rig.server.process.pid)]
        processes += [("worker", pid) for pid in rig.workers()]
        return {
            "strikes": strikes,
            "clip": {"source": str(clip), "first": first, "frames": CLIP_FRAMES},
            "before": before,
            "last_words": rig.last_words,
            "after": after,
            "recovery_s": recovery_s,
            "usage": {f"{role} {pid}": usage(pid) for role, pid in processes},
        }

    def _strike(self, strike):
        time.sleep(strike.after_s)
        with self._rig.faults[strike.fault]():
            began_at = time.time()
            time.sleep(strike.length_s)
            try:
                problems = self._rig.status()["problems"]
            except (AssertionError, OSError, TypeError):  # The daemon is dead, or is starting.
                problems = None
            lasted_s = time.time() - began_at
        return {
            "fault": strike.fault,
            "began_at": began_at,
            "lasted_s": lasted_s,
            "healed_at": time.time(),
            "problems": problems,
        }

    def _at_rest(self, since, clip=None):
        """A status between two live frames, with nothing under way. So an episode's account is exact."""
        rig = self._rig
        while True:
            status, again = rig.status(), rig.status()
            if status["spool"]["stranded"]:
                rig.offer_all_versions()
            unrest = self._unrest(status, since, clip) or self._unrest(again, since, clip)
            if not unrest and _counts(status) == _counts(again):
                return status
            assert time.time() < since + RECOVERY_S, f"no recovery in {RECOVERY_S} s, {unrest}: {status}"
            time.sleep(0.13)

    def _unrest(self, status, since, clip):
        cameras = {camera["name"]: camera for camera in status["cameras"]}
        latest, file = cameras["live"]["latest"], cameras.get("file", {})
        reasons = {
            "it has problems": status["problems"],
            "it runs another version": status["models"][0]["digest"] != self._rig.digest,
            "no live result has come": not latest or latest["captured_ago_s"] > status["at"] - since,
            "the file has not ended": clip
            and (file.get("source"), file.get("state")) != (str(clip), "ended"),
            "frames wait": status["spool"]["frames"] or status["link"]["in_flight"],
            "records wait": status["sinks"][0]["waiting"],
            "a worker is missing": len(self._rig.workers()) != 2,
        }
        return ", ".join(reason for reason, holds in reasons.items() if holds)

    def _watch_sink(self):
        while not self._is_over.wait(0.1):
            self._sink_sizes.append((self._rig.sink.stat().st_size, time.time()))

    def _records(self):
        """Each with the time by which it was in the file."""
        end, sizes = 0, [*self._sink_sizes, (float("inf"), time.time())]
        for line in self._rig.sink.read_bytes().split(b"\n")[:-1]:
            end += len(line) + 1
            yield json.loads(line) | {"written_at": sizes[bisect.bisect_left(sizes, (end,))][1]}


def _counts(status):
    return [(camera["frames_read"], camera["outcomes"]) for camera in status["cameras"]]
