"""Times every route on this machine."""

import collections
import contextlib
import random
import statistics
import time
from collections.abc import Hashable, Iterable, Sequence

from splitwire_common.bundle import Bundle
from splitwire_common.manifest import Manifest
from splitwire_common.progress import Progress, no_progress
from splitwire_common.routes import RouteOption
from splitwire_splitter.planning.bench import Bench, Runtimes
from splitwire_splitter.planning.figures import measure_figures
from splitwire_splitter.planning.machine import this_machine
from splitwire_splitter.planning.offers import offered_options
from splitwire_splitter.planning.profile_file import Profile, Role
from splitwire_splitter.planning.samples import Samples, choose_samples

DEFAULT_SECONDS = 8.0
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 30


class RoleTimes:
    """Routes that run the same net share its times, so that noise does not rank them."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._values_ms: dict[Hashable, list[float]] = collections.defaultdict(list)
        self._keys: dict[str, dict[str, Hashable]] = collections.defaultdict(dict)

    def add(self, option: RouteOption, stages_ms: dict[str, float]) -> None:
        shared = {
            "resize": 0,
            "head": 0,
            "top": option.index,
            "bottom": self._manifest.routes[option.index].cut,
        }
        for stage, value_ms in stages_ms.items():
            key = self._keys[option.name][stage] = stage, shared.get(stage, option.name)
            self._values_ms[key].append(value_ms)

    def role(self, runtime: str, options: Sequence[RouteOption]) -> Role:
        medians_ms = {key: round(statistics.median(values), 4) for key, values in self._values_ms.items()}
        stages_ms = {
            option.name: {stage: medians_ms[key] for stage, key in self._keys[option.name].items()}
            for option in options
            if self._keys[option.name]
        }
        return Role.model_validate({"runtime": runtime, "stages_ms": stages_ms})


def measure_profile(
    bundle: Bundle,
    runtimes: Runtimes | None = None,
    *,
    extra: Iterable[RouteOption] = (),
    frames: Sequence[str] = (),
    limit: int | None = None,
    seconds: float = DEFAULT_SECONDS,
    progress: Progress = no_progress,
) -> Profile:
    """Of the bundle's routes and the `extra` ones. `frames` are images, folders or videos.

    It blocks, and runs an event loop of its own. Timing ends after `seconds`, but not before three rounds.
    """
    manifest, runtimes = bundle.manifest, runtimes or Runtimes()
    options, samples = offered_options(manifest, extra), choose_samples(manifest, frames, limit)
    edge, cloud = RoleTimes(manifest), RoleTimes(manifest)
    with contextlib.closing(Bench(bundle, options, runtimes, progress)) as bench:
        figures = measure_figures(bench, options, samples, progress)
        rounds = _time(bench, options, samples, seconds, edge, cloud, progress)
    return Profile(
        model=bundle.name,
        digest=bundle.digest,
        machine=this_machine(),
        rounds=rounds,
        edge=edge.role(_describe(bench.edge_runtimes, runtimes.threads), options),
        cloud=cloud.role(_describe(bench.cloud_runtimes, runtimes.server_threads), options),
        figures=figures,
    )


def _describe(runtimes: Sequence[str], threads: int | None) -> str:
    return " and ".join(dict.fromkeys(runtimes)) + (
        f", {threads} thread{'s' * (threads > 1)}" if threads else ""
    )


def _time(
    bench: Bench,
    options: Sequence[RouteOption],
    samples: Samples,
    seconds: float,
    edge: RoleTimes,
    cloud: RoleTimes,
    progress: Progress,
) -> int:
    frames = samples.endlessly()
    first = next(frames)
    # The first frame of a kind loads libraries, and that of a video is a key frame at every level.
    kinds = {o.picture.codec if o.picture else (o.route, first.is_video and o.level): o for o in options}
    for done, option in enumerate(kinds.values()):
        progress("Warming up", done, len(kinds))
        bench.serve(option, first)
    started_at, rounds, order, shuffler = time.monotonic(), 0, list(options), random.Random(0)
    while rounds < _FEWEST_ROUNDS or (rounds < _MOST_ROUNDS and time.monotonic() - started_at < seconds):
        sample = next(frames)
        # In turns, so that no stage finds the caches warm, and a busy moment slows all routes alike.
        shuffler.shuffle(order)
        for done, option in enumerate(order):
            progress(f"Timing, round {rounds + 1}", done, len(order))
            trip = bench.serve(option, sample)
            edge.add(option, trip.edge_ms)
            cloud.add(option, trip.cloud_ms)
        rounds += 1
    return rounds
