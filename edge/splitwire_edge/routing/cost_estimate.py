"""What each route costs on this device, with this camera and this server."""

import collections
import math
import statistics
from collections.abc import Hashable

from splitwire_common.costs import Cost
from splitwire_common.manifest import Manifest
from splitwire_common.routes import RouteOption

# What a route did so long ago no longer keeps it from another try.
_MEMORY_S = 300.0
# Of a key frame's bytes. It hopes for a fixed camera, since only trying shows what prediction saves.
_PREDICTED_SHARE = 0.2
_LOSSLESS_PICTURE_SHARE = 0.5


class _Recent:
    def __init__(self, count: int) -> None:
        self._values: collections.deque[tuple[float, float]] = collections.deque(maxlen=count)

    def add(self, now: float, value: float) -> None:
        self._values.append((now, value))

    def values(self, now: float) -> list[float]:
        return [value for at, value in self._values if now - at < _MEMORY_S]

    def median(self, now: float, prior: float) -> float:
        """The prior counts twice until there are values enough, so that one odd frame decides nothing."""
        values = self.values(now)
        return statistics.median(values if len(values) >= 3 else [*values, prior, prior])


def family(option: RouteOption) -> Hashable:
    """The options of one family take the device about the same time."""
    return option.picture.codec if option.picture else (option.kind, option.index)


class CostEstimate:
    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        # By family, on a made-up picture.
        self.first_edge_s: dict[Hashable, float] = {}
        self._edge_s: dict[Hashable, _Recent] = collections.defaultdict(lambda: _Recent(15))
        self._byte_ratios: dict[Hashable, _Recent] = collections.defaultdict(lambda: _Recent(7))
        self._whole_model_s, self._queue_s = _Recent(9), _Recent(5)

    def cost(self, now: float, option: RouteOption, is_chained: bool) -> Cost:
        edge_s = self._edge_s[family(option)].median(now, self.first_edge_s[family(option)])
        if option.kind == "local":
            return Cost(edge_s, 0, 0)
        key, prior = self._ratio_key(option, is_chained)
        wire_bytes = self.standalone_bytes(option) * self._byte_ratios[key].median(now, prior)
        cloud_s = self._whole_model_s.median(now, 0.0) * self._cloud_share(option)
        return Cost(edge_s, wire_bytes, cloud_s + self._queue_s.median(now, 0.0))

    def standalone_bytes(self, option: RouteOption) -> float:
        if option.wire_bytes is not None:
            return max(option.wire_bytes, 1.0)
        spec = self._manifest.spec.input
        return _LOSSLESS_PICTURE_SHARE * math.prod(spec.fixed_size) * spec.channels

    def add_edge(self, now: float, option: RouteOption, edge_s: float) -> None:
        self._edge_s[family(option)].add(now, edge_s)

    def add_sent(
        self, now: float, option: RouteOption, is_chained: bool, wire_bytes: float, cloud_s: float
    ) -> None:
        key, _ = self._ratio_key(option, is_chained)
        self._byte_ratios[key].add(now, wire_bytes / self.standalone_bytes(option))
        self._whole_model_s.add(now, cloud_s / self._cloud_share(option))

    def add_queue(self, now: float, queue_s: float) -> None:
        self._queue_s.add(now, queue_s)

    def reset_queue(self, now: float, queue_s: float) -> None:
        """For the server's own estimate, which is smooth already."""
        for _ in range(3):
            self._queue_s.add(now, queue_s)

    def _ratio_key(self, option: RouteOption, is_chained: bool) -> tuple[Hashable, float]:
        """A busy scene makes all pictures larger alike, and all levels of a split."""
        if option.kind == "image":
            return ("image", option.wire_bytes is None), 1.0
        return (option.index, is_chained), _PREDICTED_SHARE if is_chained else 1.0

    def _cloud_share(self, option: RouteOption) -> float:
        manifest = self._manifest
        route = manifest.routes[option.index]
        if option.kind == "image" or not route.fit or not manifest.total_macs:
            return 1.0
        share = 1 - manifest.edge_share(manifest.cuts[route.cut]) + route.fit.cloud_macs / manifest.total_macs
        return max(share, 0.05)
