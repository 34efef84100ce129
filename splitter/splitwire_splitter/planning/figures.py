"""Measures the bytes and the agreement of routes on some frames."""

import collections
import statistics
from collections.abc import Sequence

from splitwire_common.detections import Detections
from splitwire_common.preprocess import in_source_pixels
from splitwire_common.progress import Progress
from splitwire_common.routes import RouteOption, split_option
from splitwire_common.wire import messages
from splitwire_splitter.evaluation import agreement
from splitwire_splitter.evaluation.matching import Matches
from splitwire_splitter.planning.bench import Bench, Trip
from splitwire_splitter.planning.offers import is_exact
from splitwire_splitter.planning.profile_file import Figures, Measured
from splitwire_splitter.planning.samples import Samples


def measure_figures(
    bench: Bench, options: Sequence[RouteOption], samples: Samples, progress: Progress
) -> Figures:
    """On the user's own frames for all routes, and on others only for those that the bundle leaves open."""
    manifest = bench.manifest
    lossless = split_option(manifest, manifest.route_index("lossless"), None)
    wanted = [
        option
        for option in options
        if option.kind != "local" and (samples.is_users_own or None in (option.wire_bytes, option.agreement))
    ]
    can_judge = manifest.spec.head is not None and samples.source != "synthetic"
    sizes: dict[tuple[str, bool], list[int]] = collections.defaultdict(list)
    matches: dict[str, list[Matches]] = collections.defaultdict(list)
    count = 0
    for count, sample in enumerate(samples.each(warn=True), 1):
        progress("Measuring bytes and agreement", count - 1, samples.limit)
        reference = bench.serve(lossless, sample, agreement.FOUND_SCORE)
        labels = agreement.as_labels(_found(reference), manifest.spec)
        for option in wanted:
            trip = reference if option == lossless else bench.serve(option, sample, agreement.FOUND_SCORE)
            sizes[option.name, trip.is_predicted].append(trip.wire_bytes)
            if can_judge and not is_exact(manifest, option):
                matches[option.name].append(agreement.match_reference(labels, _found(trip)))
    routes = {
        option.name: Measured(
            # A stream has one key frame, which would weigh far more among these few.
            wire_bytes=round(statistics.fmean(sizes[option.name, True] or sizes[option.name, False]), 1),
            agreement=100.0 if is_exact(manifest, option) else _agreement(matches[option.name]),
        )
        for option in wanted
    }
    return Figures(source=samples.source, frames=count, routes=routes)


def _found(trip: Trip) -> Detections:
    return in_source_pixels(messages.detections_from_wire(trip.result.detections), trip.placement)


def _agreement(frames: Sequence[Matches]) -> float | None:
    try:
        return round(agreement.agreement_of(frames), 2)
    except agreement.NoLabelsError:
        return None
