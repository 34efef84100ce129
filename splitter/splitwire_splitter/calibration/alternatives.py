"""Chooses further cuts, which trade the edge's work against bytes in other ways than the first."""

import itertools
from collections.abc import Callable, Sequence

from splitwire_splitter.calibration.importance import importance_macs
from splitwire_splitter.calibration.layout import Layout
from splitwire_splitter.calibration.transform import most_analysis_macs
from splitwire_splitter.graph.cuts import Cut, narrowness, prefer_buildable

# Multiply-adds foretell time only roughly, so a smaller ratio might be none at all.
_CLEAR_RATIO = 1.25


def next_cut(
    taken: Sequence[Cut], allowed: Sequence[Cut], layouts_at: Callable[[Cut], Sequence[Layout]]
) -> Cut | None:
    """Where the fewest values cross, among the cuts that are clearly lighter for the edge than all that are
    taken, or failing that among the clearly deeper ones."""

    def work(cut: Cut) -> int:
        codec_macs = (most_analysis_macs(layout) + importance_macs(layout) for layout in layouts_at(cut))
        return cut.edge_macs + sum(codec_macs)

    most_work = min(map(work, taken)) / _CLEAR_RATIO
    least_depth = max(cut.edge_macs for cut in taken) * _CLEAR_RATIO
    lighter = [cut for cut in allowed if cut.edge_macs <= most_work]
    deeper = [cut for cut in allowed if cut.edge_macs > least_depth]
    picked = _narrowest(lighter, lambda cut: bool(layouts_at(cut)) and work(cut) <= most_work)
    return picked or _narrowest(deeper, lambda cut: bool(layouts_at(cut)))


def _narrowest(cuts: Sequence[Cut], suits: Callable[[Cut], bool]) -> Cut | None:
    """Judging a cut copies the model, so no more are judged than need be."""
    ordered = sorted(cuts, key=narrowness)
    picked = prefer_buildable(ordered, lambda some: list(itertools.islice(filter(suits, some), 1)))
    return picked[0] if picked else None
