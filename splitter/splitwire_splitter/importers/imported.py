"""What every importer gives."""

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from splitwire_common.spec import ModelSpec


@dataclass(frozen=True)
class ImportedModel:
    # Takes the input's width and height where the user or the spec gave them, since some graphs
    # are built for one size.
    build: Callable[[tuple[int, int] | None], ir.Model]
    # Only where the source leaves no doubt about them.
    spec: ModelSpec | None = None
    labels: tuple[str, ...] = ()
