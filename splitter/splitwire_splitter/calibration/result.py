"""A finished calibration."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from splitwire_common.fit import Findings
from splitwire_common.progress import Progress
from splitwire_splitter.calibration.lossy import TensorCodec
from splitwire_splitter.graph.cuts import Cut
from splitwire_splitter.prepare import PreparedModel


@dataclass(frozen=True)
class Calibration:
    cut: Cut
    codecs: tuple[TensorCodec, ...]
    tables: bytes
    findings: Findings


# Given a model and the cuts that it may choose from. None leaves the bundle without a fitted codec.
Calibrator: TypeAlias = Callable[[PreparedModel, Sequence[Cut], Progress], Calibration | None]
