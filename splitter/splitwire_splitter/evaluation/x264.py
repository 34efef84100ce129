"""The rival for video: an H.264 stream that gives up each frame before it sees the next."""

from fractions import Fraction
from typing import Any

import av
import cv2
import numpy as np
from PIL import Image

from splitwire_common.errors import RuntimeUnavailableError
from splitwire_common.pictures import ImageSetting
from splitwire_common.tensors import Array

X264 = "x264"
# CRF mode spends less on each frame of a faster video, which only shifts the scale that is swept.
_FRAME_RATE = 25


def has_x264() -> bool:
    return "libx264" in av.codecs_available


class X264Stream:
    """Both ends of a stream of pictures of one size. The setting's quality is the CRF."""

    def __init__(self, setting: ImageSetting, size: tuple[int, int]) -> None:
        self.size, self._is_subsampled = size, setting.chroma == "420"
        self._format, self._count = f"yuv{setting.chroma}p", 0
        encoder: Any = av.CodecContext.create("libx264", "w")
        # 4:2:0 needs even sides.
        encoder.width, encoder.height = (side + side % 2 * self._is_subsampled for side in size)
        encoder.pix_fmt, encoder.time_base = self._format, Fraction(1, _FRAME_RATE)
        encoder.framerate = Fraction(_FRAME_RATE)
        encoder.options = {
            "preset": "medium",
            "tune": "zerolatency",
            "crf": str(setting.quality),
            "x264-params": "keyint=infinite:scenecut=0:bframes=0",
        }
        decoder: Any = av.CodecContext.create("h264", "r")
        # More threads would cut frames into slices, which costs bytes, and would delay the decoder.
        encoder.thread_count = decoder.thread_count = 1
        self._encoder, self._decoder = encoder, decoder

    def encode(self, picture: Image.Image) -> bytes:
        frame = av.VideoFrame.from_ndarray(self._to_planes(picture), format=self._format)
        frame.pts, self._count = self._count, self._count + 1
        return bytes(_only(self._encoder.encode(frame)))

    def decode(self, content: bytes) -> Image.Image:
        planes = _only(self._decoder.decode(av.Packet(content))).to_ndarray()
        if self._is_subsampled:
            height, width = self._encoder.height, self._encoder.width
            chromas = planes[height:].reshape(2, height // 2, width // 2)
            planes = [planes[:height], *(cv2.resize(plane, (width, height)) for plane in chromas)]
        luma, blue, red = planes
        rgb = cv2.cvtColor(np.dstack([luma, red, blue]), cv2.COLOR_YCrCb2RGB)
        return Image.fromarray(rgb[: self.size[1], : self.size[0]])

    def _to_planes(self, picture: Image.Image) -> Array:
        # Full range and filtered chroma, as in JPEG. FFmpeg's default conversion loses more.
        height, width = self._encoder.height, self._encoder.width
        margins = ((0, height - picture.height), (0, width - picture.width), (0, 0))
        rgb = np.pad(np.asarray(picture.convert("RGB")), margins, mode="edge")
        luma, red, blue = cv2.split(cv2.cvtColor(rgb, cv2.COLOR_RGB2YCrCb))
        if not self._is_subsampled:
            return np.stack([luma, blue, red])
        half = (width // 2, height // 2)
        chromas = [cv2.resize(plane, half, interpolation=cv2.INTER_AREA) for plane in (blue, red)]
        planes: Array = np.concatenate([plane.ravel() for plane in (luma, *chromas)])
        return planes.reshape(-1, width)


def _only(results: list[Any]) -> Any:
    if len(results) != 1:
        raise RuntimeUnavailableError("this build of FFmpeg delays H.264 frames; leave x264 out of --rivals")
    return results[0]
