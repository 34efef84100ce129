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
from splitwire_common.pictures import ImageSetting, compress, is_available, restore, to_picture
from splitwire_common.preprocess import in_source_pixels
from splitwire_common.routes import picture_name
from splitwire_common.tensors import Tensors
from splitwire_common.wire import inference_pb2 as pb
from splitwire_splitter.calibration.draft import Draft
from splitwire_splitter.calibration.halves import Halves
from splitwire_splitter.calibration.lossy import planes_of, restored
from splitwire_splitter.calibration.views import View
from splitwire_splitter.evaluation.agreement import FOUND_SCORE, agreement, as_labels
from splitwire_splitter.evaluation.judge import Delivery

logger = logging.getLogger(__name__)

T = TypeVar("T")
# A request's picture, or stand-ins of the right size for its parts, and its answer.
_Outcome: TypeAlias = tuple[dict[str, bytes] | pb.Picture, Detections]

# These are the uploads that `plan` and `auto` choose from, so they lie closest around the usual floors of
# 85 to 90. Detectors mind chroma, so most settings keep all of it.
_UPLOADS = (
    *(ImageSetting("jpeg", quality) for quality in (60, 75)),
    *(ImageSetting("jpeg", quality, chroma="444") for quality in (50, 62, 74, 85, 90, 95)),
    *(ImageSetting("webp", quality) for quality in (70, 82, 92)),
    *(ImageSetting("avif", quality, chroma="444") for quality in (46, 53, 60, 68, 80, 88)),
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
            view, spec = self._views[index], self._halves.spec.input
            at = view.placement
            content = compress(setting, to_picture(view.pixels, at, spec), quickly=True)
            crossing = self._halves.crossing(View(restore(content, at.width, at.height, spec), at))
            return pb.Picture(data=content, width=at.width, height=at.height), self._detect(crossing, view)

        wire_bytes, agreed = self._measure(f"Comparing with {picture_name(setting)}", deliver)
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
        return in_source_pixels(self._halves.detect(crossing, FOUND_SCORE), view.placement)

    def _measure(self, task: str, deliver: Callable[[int], _Outcome]) -> tuple[float, float]:
        delivery = Delivery()
        for payload, found in self._each(task, deliver):
            delivery.add(payload, found)
        agreed = agreement(self._labels, delivery.found)
        return round(statistics.fmean(delivery.wire_bytes), 1), round(agreed, 2)
