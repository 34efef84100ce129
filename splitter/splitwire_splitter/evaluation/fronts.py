"""Pareto fronts, and what they cost at a given agreement."""

import math
from collections.abc import Iterable, Sequence

from splitwire_splitter.evaluation.report import Crossing, Curve, Headline, Point


def pareto_front(points: Iterable[Point]) -> list[Point]:
    """The points that no other beats in both bytes and agreement, the cheapest first."""
    front: list[Point] = []
    for point in sorted(points, key=lambda point: (point.wire_bytes, -point.agreement)):
        if not front or point.agreement > front[-1].agreement:
            front.append(point)
    return front


def neighbours(points: Iterable[Point], agreement: float) -> tuple[Point | None, Point | None]:
    """On the front: the last point below this agreement, and the first that reaches it."""
    front = pareto_front(points)
    below = [point for point in front if point.agreement < agreement]
    return below[-1] if below else None, next(iter(front[len(below) :]), None)


def crossing(points: Iterable[Point], agreement: float) -> Crossing:
    """Interpolates in log bytes, and never extrapolates."""
    below, above = neighbours(points, agreement)
    if above is None:
        return Crossing(status="unreached", wire_bytes=None)
    if below is None:
        is_exact = above.agreement == agreement
        return Crossing(status="interpolated" if is_exact else "exceeded", wire_bytes=above.wire_bytes)
    share = (agreement - below.agreement) / (above.agreement - below.agreement)
    wire_bytes = below.wire_bytes * math.pow(above.wire_bytes / below.wire_bytes, share)
    return Crossing(status="interpolated", wire_bytes=wire_bytes)


def headline(curves: Sequence[Curve]) -> Headline | None:
    route, rival = cheapest(curves, "route"), cheapest(curves, "rival")
    if route is None or rival is None:
        return None
    return Headline(
        route=route.name,
        rival=rival.name,
        ratio=_cost(rival) / _cost(route),
        interpolated=route.at_target.status == rival.at_target.status == "interpolated",
    )


def cheapest(curves: Sequence[Curve], kind: str) -> Curve | None:
    return min((c for c in curves if c.kind == kind and c.at_target.wire_bytes), key=_cost, default=None)


def _cost(curve: Curve) -> float:
    return curve.at_target.wire_bytes or math.inf
