"""What one end of a video stream remembers."""

from typing import NamedTuple

from splitwire_common.codecs.bitstream.constants import Integers
from splitwire_common.errors import TensorError


class MissingReferenceError(TensorError):
    """A predicted frame builds on a frame that the decoder does not hold. A key frame mends the stream."""


class PlaneState(NamedTuple):
    """A decoded plane in coding order, with all that the next frame builds on. The same at both ends."""

    values: Integers
    coarseness: Integers
    # What each block showed when it last stood still.
    background: Integers
    # For how many frames each block has been skipped.
    rest: Integers
    probabilities: Integers


class Reference(NamedTuple):
    """Never changed once it is made, so a frame that fails cannot leave it half updated."""

    planes: list[PlaneState]
    # Of the tables and shapes.
    identity: bytes
    # A hash of every payload since the key frame, and how many have followed that.
    chain: bytes
    position: int
    # The encoder's alone: each plane's coarseness with its flicker smoothed away.
    average_coarseness: list[Integers]


class History:
    """The state of one end of one video stream. Use it for one frame at a time, in order."""

    def __init__(self) -> None:
        self.reference: Reference | None = None

    def reset(self) -> None:
        """Makes the next frame a key frame."""
        self.reference = None
