"""Measures bytes and agreement on frames that the fit has not seen."""

import logging
import statistics
from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

from splitwire_common.codecs import FITTED_PART
from splitwire_common.codecs.bitstream import Plane, PlaneCoder
from splitwire_common.codecs.lossless import LosslessCoder
from splitwire_common.detections import Detections
from splitwire_common.errors import InferenceError
from splitwire_common.fit import Level, Upload
from splitwire_common.pictures import ImageSetting, is_available, round_trip
from splitwire_common.tensors import Tensors
from splitwire_splitter.calibration.draft import Draft
from splitwire_splitter.calibration.halves import Halves
from splitwire_splitter.calibration.lossy import planes_of, restored
from splitwire_splitter.calibration.views import View
from splitwire_splitter.evaluation.agreement import FOUND_SCORE, agreement, as_labels, in_source
from splitwire_splitter.evaluation.judge import Delivery

logger = logging.getLogger(__name__)

T = TypeVar("T")
# Stand-ins of the right size for a request's parts, and its answer.
_Outcome: TypeAlias = tuple[dict[str, bytes], Detections]

# Detectors mind chroma, so the finer settings keep all of it.
_UPLOADS = (
    ImageSetting("jpeg", 60),
    ImageSetting("jpeg", 85, chroma="444"),
    ImageSetting("jpeg", 95, chroma="444"),
    ImageSetting("webp", 70),
    ImageSetting("webp", 92),
    ImageSetting("avif", 46, chroma="444"),
    ImageSetting("avif", 68, chroma="444"),
    ImageSetting("avif", 88, chroma="444"),
)


class HeldOut:
    """Some of the views must show objects."""

    def __init__(self, halves: Halves, views: Sequence[View]) -> None:
        self._halves, self._views = halves, views
        self._crossings = self._each("Running the held-out frames", lambda i: halves.crossing(views[i]))
        unsplit = self._each(
            "Running the held-out frames", lambda i: self._detect(self._crossings[i], views[i])
        )
        self._labels = [as_labels(found, halves.spec) for found in unsplit]
        self._planes: tuple[Draft, list[list[Plane]]] | None = None
        self.object_count = sum(map(len, self._labels))
        coders = {tensor.name: LosslessCoder(tensor) for tensor in halves.unfitted}
        self._other_parts = [{name: c.encode(each) for name, c in coders.items()} for each in self._crossings]

    def level(self, draft: Draft, coder: PlaneCoder, step_index: int, task: str) -> Level:
        codecs, gain = draft.codecs, draft.gain(coder, step_index)
        if self._planes is None or self._planes[0] is not draft:
            self._planes = draft, self._each(task, lambda index: planes_of(codecs, self._crossings[index]))
        sources = self._planes[1]

        def deliver(index: int) -> _Outcome:
            crossing = self._crossings[index]
            size, planes = coder.reconstruct(sources[index], step_index)
            try:
                found = self._detect({**crossing, **restored(codecs, planes, gain)}, self._views[index])
            # A coarse step can leave features so flat that a net which normalises them divides by zero.
            except InferenceError as error:
                logger.info("at step %d a held-out frame counts as lost: %s", step_index, error)
                found = self._labels[index][:0]
            return {FITTED_PART: bytes(size), **self._other_parts[index]}, found

        wire_bytes, agreed = self._measure(task, deliver)
        return Level(step_index=step_index, gain=gain, wire_bytes=wire_bytes, agreement=agreed)

    def uploads(self) -> tuple[Upload, ...]:
        return tuple(self.upload(setting) for setting in _UPLOADS if is_available(setting.codec))

    def upload(self, setting: ImageSetting) -> Upload:
        def deliver(index: int) -> _Outcome:
            view = self._views[index]
            size, pixels = round_trip(setting, view.pixels, view.placement, self._halves.spec.input)
            crossing = self._halves.crossing(View(pixels, view.placement))
            return {FITTED_PART: bytes(size)}, self._detect(crossing, view)

        wire_bytes, agreed = self._measure(f"Comparing with {setting.codec} {setting.quality}", deliver)
        return Upload(
            codec=setting.codec,
            quality=setting.quality,
            chroma=setting.chroma,
            wire_bytes=wire_bytes,
            agreement=agreed,
        )

    def _each(self, task: str, work: Callable[[int], T]) -> list[T]:
        return list(self._halves.workers.each(task, work, self._views))

    def _detect(self, crossing: Tensors, view: View) -> Detections:
        return in_source(self._halves.detect(crossing, FOUND_SCORE), view.placement)

    def _measure(self, task: str, deliver: Callable[[int], _Outcome]) -> tuple[float, float]:
        delivery = Delivery()
        for parts, found in self._each(task, deliver):
            delivery.add(parts, found)
        agreed = agreement(self._labels, delivery.found)
        return round(statistics.fmean(delivery.wire_bytes), 1), round(agreed, 2)
