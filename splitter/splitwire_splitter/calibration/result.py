"""What a calibration is asked for, and what it gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from splitwire_common.fit import Findings
from splitwire_common.progress import Progress
from splitwire_splitter.calibration.lossy import TensorCodec
from splitwire_splitter.graph.cuts import Cut
from splitwire_splitter.prepare import PreparedModel


@dataclass(frozen=True)
class WantedCuts:
    # One of these becomes the bundle's first cut.
    first: Sequence[Cut]
    # These follow it.
    named: Sequence[Cut] = ()
    # If that makes fewer than `count`, more are chosen from `allowed`.
    count: int = 1
    allowed: Sequence[Cut] = ()


@dataclass(frozen=True)
class Calibration:
    cut: Cut
    codecs: tuple[TensorCodec, ...]
    tables: bytes
    findings: Findings


# It gives a calibration for each of the bundle's cuts. With none, the bundle has no fitted codec.
Calibrator: TypeAlias = Callable[[PreparedModel, WantedCuts, Progress], Sequence[Calibration]]
