"""The frames that wait for a worker. Devices take turns, so a busy one delays only itself."""

import asyncio
import collections
from collections.abc import Callable
from dataclasses import dataclass

from splitwire_cloud.workers.calls import Outcome, Task


@dataclass(eq=False)
class Net:
    """One bottom net. Only its own frames can share a batch."""

    model: str
    digest: str
    cut: int
    is_batchable: bool
    # What one frame has lately taken of a worker's time.
    frame_s: float = 0.01


@dataclass(eq=False)
class Job:
    net: Net
    device: str
    task: Task
    queued_at: float
    expires_at: float
    outcome: asyncio.Future[Outcome]
    # It was in hand when a worker was lost, and so runs alone.
    is_suspect: bool = False


class FairQueue:
    def __init__(self) -> None:
        # In the order of their next turns.
        self._by_device: collections.OrderedDict[str, collections.deque[Job]] = collections.OrderedDict()
        self._by_net: collections.Counter[Net] = collections.Counter()
        self.frames = self.size_bytes = 0

    @property
    def work_s(self) -> float:
        return sum(net.frame_s * count for net, count in self._by_net.items())

    @property
    def next(self) -> Job | None:
        return next(iter(self._by_device.values()))[0] if self._by_device else None

    def count(self, net: Net) -> int:
        return self._by_net[net]

    def add(self, job: Job) -> None:
        jobs = self._by_device.setdefault(job.device, collections.deque())
        if job.is_suspect:
            jobs.appendleft(job)
        else:
            jobs.append(job)
        self._tally(job, 1)

    def take(self, most: int) -> list[Job]:
        """The next job, and others of its net: one from each device in turn, and then round again."""
        first = self.next
        if first is None:
            return []
        batch = [self._pop(first.device)]
        while len(batch) < most and not first.is_suspect:
            heads = (jobs[0] for jobs in self._by_device.values())
            job = next((job for job in heads if job.net is first.net and not job.is_suspect), None)
            if job is None:
                break
            batch.append(self._pop(job.device))
        return batch

    def make_room_for(self, device: str) -> Job | None:
        """Removes the newest job of the device with the most, if that has more than its share."""
        longest = max(self._by_device.values(), key=len, default=None)
        if not longest or len(longest) <= len(self._by_device.get(device, ())) + 1:
            return None
        self._tally(job := longest.pop(), -1)
        return job

    def remove(self, is_unwanted: Callable[[Job], bool]) -> list[Job]:
        removed = [job for jobs in self._by_device.values() for job in jobs if is_unwanted(job)]
        for job in removed:
            self._by_device[job.device].remove(job)
            if not self._by_device[job.device]:
                del self._by_device[job.device]
            self._tally(job, -1)
        return removed

    def _pop(self, device: str) -> Job:
        job = self._by_device[device].popleft()
        if self._by_device[device]:
            self._by_device.move_to_end(device)
        else:
            del self._by_device[device]
        self._tally(job, -1)
        return job

    def _tally(self, job: Job, sign: int) -> None:
        self.frames += sign
        self.size_bytes += sign * job.task.size_bytes
        self._by_net[job.net] += sign
        if not self._by_net[job.net]:
            del self._by_net[job.net]
