"""The motion gate, which holds frames back while nothing in the picture changes."""

import math

import numpy as np

from splitwire_common.tensors import Array

# Width and height of the grey copy that is compared. Averaging down to it removes most sensor noise.
THUMBNAIL_SIZE = (128, 96)
# Events need frames after the motion, to see an object settle or leave.
HOLD_S = 2.0
REFRESH_S = 3.0

# A pixel has changed if it is this many grey levels off: 12 in a clean picture, up to 40 in a noisy one.
_THRESHOLD_RANGE = (12, 40)
# In median differences. For Gaussian noise that is about 4.7 standard deviations.
_NOISE_FACTOR = 7
# A larger change of brightness from one frame to the next is a lamp or a cover, and counts as motion.
_GAIN_RANGE = (0.8, 1.25)
# Keeps the ratios of dark pixels steady.
_BLACK_LEVEL = 16
# Shadows that creep fade into the background over this time; objects that creep outrun it.
_ADAPTATION_S = 30.0


class MotionGate:
    """Compares with a background. From one frame to the next, a slow mover would never be noticed."""

    def __init__(self, min_share: float) -> None:
        self._min_share = min_share
        self._background: Array | None = None
        self._seen_s = self._moved_s = self._admitted_s = -math.inf

    def admits(self, thumbnail: Array, clock_s: float) -> bool:
        grey = thumbnail.astype(np.float32) + _BLACK_LEVEL
        if self._background is None or self._differs(grey, self._background):
            # Starting afresh lets the gate close soon after an object has stopped.
            self._background, self._moved_s = grey, clock_s
        else:
            weight = 1 - math.exp((self._seen_s - clock_s) / _ADAPTATION_S)
            self._background += weight * (grey - self._background)
        self._seen_s = clock_s
        if clock_s - self._moved_s >= HOLD_S and clock_s - self._admitted_s < REFRESH_S:
            return False
        self._admitted_s = clock_s
        return True

    def _differs(self, grey: Array, background: Array) -> bool:
        """Also brings the background to the frame's brightness."""
        sample = np.s_[::3, ::3]
        background *= np.clip(np.median(grey[sample] / background[sample]), *_GAIN_RANGE)
        difference = np.abs(grey - background)
        threshold = np.clip(_NOISE_FACTOR * np.median(difference[sample]), *_THRESHOLD_RANGE)
        return bool(np.count_nonzero(difference > threshold) >= max(1, self._min_share * grey.size))
