"""Measures a rival: every frame is compressed, restored and given to the unsplit model."""

import dataclasses
import io
import itertools
import statistics
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from PIL import Image

from splitwire_common.detections import Detections
from splitwire_common.errors import RuntimeUnavailableError, UsageError
from splitwire_common.pictures import (
    ImageSetting,
    compress,
    from_picture,
    is_available,
    to_picture,
)
from splitwire_common.progress import Progress
from splitwire_common.schema import suggest
from splitwire_splitter.evaluation.frames import Frame, Frames
from splitwire_splitter.evaluation.fronts import crossing
from splitwire_splitter.evaluation.judge import Delivery, Judge
from splitwire_splitter.evaluation.report import Curve, Point
from splitwire_splitter.evaluation.search import Knobs, find_front
from splitwire_splitter.evaluation.unsplit import Unsplit
from splitwire_splitter.evaluation.x264 import X264, X264Stream, has_x264

RIVALS = {
    "jpeg": Knobs(range(5, 101), 80, ("420", "444")),
    "webp": Knobs(range(0, 101), 80, ("420",)),
    # Neighbouring qualities can share a quantiser.
    "avif": Knobs(range(0, 101, 2), 66, ("420", "444")),
    # It is the only close rival on video, so it gets more care.
    X264: Knobs(range(45, 0, -1), 22, ("420", "444"), passes=8, screenings=12),
}
# The sample is this part of the frames, within these bounds.
_SAMPLE_PART, _FEWEST_SAMPLED, _MOST_SAMPLED = 6, 12, 64
# Sizes vary less than detections do, so fewer pictures tell them.
_SIZED_PICTURES = 6


def choose_rivals(names: Sequence[str] | None, is_video: bool) -> list[str]:
    """None stands for all that suit the frames."""
    if names is None:
        names = [name for name in RIVALS if is_video or name != X264]
    for name in names:
        if name not in RIVALS:
            raise UsageError(f"there is no rival {name!r}{suggest(name, list(RIVALS))}")
        if name == X264 and not is_video:
            raise UsageError("the rival x264 needs every source to be a video")
        if not (has_x264() if name == X264 else is_available(name)):
            library = "PyAV" if name == X264 else "Pillow"
            raise RuntimeUnavailableError(
                f"this build of {library} lacks {name}; name the others in --rivals"
            )
    return [name for name in RIVALS if name in names]


def measure_rival(
    codec: str, frames: Frames, unsplit: Unsplit, judge: Judge, target: float, progress: Progress
) -> Curve:
    knobs = RIVALS[codec]
    if unsplit.spec.input.color == "GRAY":
        knobs = dataclasses.replace(knobs, chromas=("420",))
    points = find_front(codec, knobs, _Bench(codec, frames, unsplit, judge, progress), target)
    return Curve(
        name=codec, kind="rival", codec=codec, points=tuple(points), at_target=crossing(points, target)
    )


def describe_setting(codec: str, quality: int | None, scale: float | None, chroma: str | None) -> str:
    return f"{'crf' if codec == X264 else 'quality'} {quality}, {scale:.0%}, {':'.join(chroma or '')}"


class _Bench:
    def __init__(
        self, codec: str, frames: Frames, unsplit: Unsplit, judge: Judge, progress: Progress
    ) -> None:
        self._frames, self._unsplit, self._judge, self._progress = frames, unsplit, judge, progress
        count = min(max(len(frames) // _SAMPLE_PART, _FEWEST_SAMPLED), _MOST_SAMPLED)
        # Frames with nothing in them tell nothing.
        telling = [number for number, labels in enumerate(judge.references) if len(labels)]
        if codec == X264:
            start = max(0, min(telling[0], len(frames) - count))
            numbers = set(range(start, min(start + count, len(frames))))
        else:
            numbers = {telling[at] for at in np.linspace(0, len(telling) - 1, count).round().astype(int)}
        wanted = (frame for frame in frames.each(f"Sampling for {codec}") if frame.number in numbers)
        self._sample = list(itertools.islice(wanted, len(numbers)))

    def sample_bytes(self, setting: ImageSetting) -> float:
        is_stream = setting.codec == X264
        frames = self._sample[:: 1 if is_stream else max(1, len(self._sample) // _SIZED_PICTURES)]
        sizes = [len(content) for _, content, _ in self._compressed(setting, frames)]
        # A key frame would weigh more in the sample than it does in the whole stream.
        return statistics.fmean(sizes[is_stream:] or sizes)

    def sample_drift(self, setting: ImageSetting) -> float:
        total = 0.0
        for done, (frame, _, found) in enumerate(self._delivered(setting, self._sample)):
            self._progress(f"Screening {_title(setting)}", done, len(self._sample))
            total += self._judge.drift(frame.number, found)
        return total

    def measure(self, setting: ImageSetting) -> Point:
        delivery = Delivery(chain=int(setting.codec == X264))
        for _, content, found in self._delivered(setting, self._frames.each(f"Rival {_title(setting)}")):
            delivery.add({"": content}, found)
        knobs = {"quality": setting.quality, "scale": setting.scale, "chroma": setting.chroma}
        return self._judge.point(delivery).model_copy(update=knobs)

    def _delivered(
        self, setting: ImageSetting, frames: Iterable[Frame]
    ) -> Iterator[tuple[Frame, bytes, Detections]]:
        for frame, content, stream in self._compressed(setting, frames):
            picture = stream.decode(content) if stream else Image.open(io.BytesIO(content))
            pixels = from_picture(picture, frame.info.placement, self._unsplit.spec.input)
            yield frame, content, self._unsplit.detect(pixels, frame.info.placement)

    def _compressed(
        self, setting: ImageSetting, frames: Iterable[Frame]
    ) -> Iterator[tuple[Frame, bytes, X264Stream | None]]:
        stream: X264Stream | None = None
        for frame in frames:
            picture = to_picture(frame.pixels, frame.info.placement, self._unsplit.spec.input, setting.scale)
            if setting.codec == X264 and (not stream or frame.info.index == 0 or picture.size != stream.size):
                stream = X264Stream(setting, picture.size)
            yield frame, stream.encode(picture) if stream else compress(setting, picture), stream


def _title(setting: ImageSetting) -> str:
    return f"{setting.codec}, {describe_setting(*dataclasses.astuple(setting))}"
