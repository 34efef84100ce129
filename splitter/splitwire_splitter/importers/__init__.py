"""Importers: each turns one kind of source into an ONNX graph."""

from pathlib import Path

import onnx_ir as ir

from splitwire_common.errors import ModelError, UsageError
from splitwire_common.presets import load_preset
from splitwire_splitter.importers.detr import build_detr, detr_labels
from splitwire_splitter.importers.hub import DETR_REPOSITORY, fetch_checkpoint
from splitwire_splitter.importers.imported import ImportedModel
from splitwire_splitter.importers.onnx_file import read_onnx


def import_model(source: str, weights: Path | None) -> ImportedModel:
    if source == DETR_REPOSITORY:
        return _import_detr(weights or fetch_checkpoint(source))
    path = Path(source)
    if not path.is_file():
        raise ModelError(f"there is no model file {source}; a model is an .onnx file or {DETR_REPOSITORY}")
    if weights is not None:
        raise UsageError("an ONNX model names its own weights, so leave --weights out")
    return ImportedModel(lambda size: read_onnx(path))


def _import_detr(checkpoint: Path) -> ImportedModel:
    preset = load_preset("detr")

    def build(size: tuple[int, int] | None) -> ir.Model:
        return build_detr(checkpoint, *(size or preset.input.fixed_size))

    return ImportedModel(build, preset, detr_labels(checkpoint))
