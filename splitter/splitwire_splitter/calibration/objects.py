"""Finds the frames in which the model sees something. Only those tell what its detections depend on."""

import dataclasses
import itertools
from collections.abc import Sequence

from splitwire_common.errors import UsageError
from splitwire_common.preprocess import in_source_pixels
from splitwire_common.tensors import Tensors
from splitwire_splitter.calibration.halves import Halves
from splitwire_splitter.calibration.views import CalibrationFrames, View
from splitwire_splitter.evaluation.agreement import as_labels, label_score


def with_objects(halves: Halves, views: Sequence[View], count: int) -> list[tuple[View, Tensors]]:
    """The first `count` such views, or all that there are, with their crossing tensors."""

    def look(index: int) -> tuple[View, Tensors] | None:
        view, crossing = views[index], halves.crossing(views[index])
        found = in_source_pixels(halves.detect(crossing, label_score(halves.spec)), view.placement)
        return (view, crossing) if len(as_labels(found, halves.spec)) else None

    return list(
        itertools.islice(filter(None, halves.workers.each("Looking for objects", look, views)), count)
    )


def require_objects(halves: Halves, frames: CalibrationFrames) -> CalibrationFrames:
    """Raises UsageError unless both parts show some. In the result, so does any sample of them."""
    fitting, held_out = (with_objects(halves, part, 1) for part in (frames.fitting, frames.held_out))
    if fitting and held_out:
        return dataclasses.replace(frames, fitting_witness=fitting[0][0], held_out_witness=held_out[0][0])
    if fitting:
        where = f"the {len(frames.held_out)} calibration frames that are held out to set the levels"
    elif held_out:
        where = f"the {len(frames.fitting)} calibration frames that the codec is fitted on"
    else:
        where = f"any of the {len(frames.fitting) + len(frames.held_out)} calibration frames"
    remedy = (
        "Use frames that show objects throughout, not only in one stretch."
        if fitting or held_out
        else "Use frames that show what it detects, and check the spec's [input]."
    )
    raise UsageError(
        f"the model finds no object with a score above {label_score(halves.spec):g} in {where}. {remedy}"
    )
