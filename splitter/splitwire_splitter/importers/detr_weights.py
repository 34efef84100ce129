"""A DETR checkpoint's tensors, under one naming scheme whichever library saved them."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from splitwire_common.errors import ModelError
from splitwire_common.extras import require
from splitwire_common.tensors import Array, format_shape

_MAX_LISTED = 12
_FLOAT_TYPES = ("F16", "BF16", "F32", "F64")
_DOWNLOAD_AGAIN = "Download it again; a clone made without Git LFS holds only a pointer to it."

# Applied in order. They lead to timm's names in the backbone, and to transformers 4's elsewhere.
_RENAMES = (
    (r"^model\.", ""),
    (r"^backbone\.(conv_encoder\.)?model\.", "backbone."),
    (r"embedder\.embedder\.convolution", "conv1"),
    (r"embedder\.embedder\.normalization", "bn1"),
    (r"encoder\.stages\.(\d+)\.layers", lambda match: f"layer{int(match[1]) + 1}"),
    (r"layer\.(\d+)\.convolution", lambda match: f"conv{int(match[1]) + 1}"),
    (r"layer\.(\d+)\.normalization", lambda match: f"bn{int(match[1]) + 1}"),
    (r"shortcut\.convolution", "downsample.0"),
    (r"shortcut\.normalization", "downsample.1"),
    (r"\.o_proj\.", ".out_proj."),
    (r"\.mlp\.fc", ".fc"),
)


class Weights:
    """Reads one tensor at a time, as float32.

    A tensor that is missing or unfit is noted and replaced by ones. Building thus runs to its end, and
    `check` reports all problems at once without a second list of the tensors that DETR needs.
    """

    def __init__(self, path: Path) -> None:
        safetensors = require("safetensors", extra="splitter")
        self._path = path
        try:
            self._file: Any = safetensors.safe_open(path, framework="numpy")
        except safetensors.SafetensorError as error:
            raise ModelError(
                f"{path} is truncated, or is not a safetensors file ({error}). {_DOWNLOAD_AGAIN}"
            ) from error
        except OSError as error:
            raise ModelError(f"{path} cannot be read: {error}") from error
        stored_names = self._file.keys()
        self._stored_names = {_canonical(name): name for name in stored_names}
        self._unread = {name for name in self._stored_names if not name.endswith("num_batches_tracked")}
        self._missing: dict[str, None] = {}
        self._unfit: dict[str, None] = {}

    def read(self, name: str, *shape: int | None) -> Array:
        """None in `shape` stands for a size that the checkpoint decides."""
        self._unread.discard(name)
        if name not in self._stored_names:
            self._missing[name] = None
        else:
            try:
                return self._read_stored(self._stored_names[name], shape)
            except ValueError as error:
                self._unfit[f"{self._stored_names[name]} {error}"] = None
        return np.ones([size or 1 for size in shape], np.float32)

    def check(self) -> None:
        remedy = "Both files must come from the same DetrForObjectDetection checkpoint."
        # A stand-in's guessed size makes sound neighbours look misshapen, so missing tensors go first.
        if self._missing:
            raise ModelError(f"{self._path} lacks tensors that DETR needs: {_list(self._missing)}. {remedy}")
        if self._unfit:
            raise ModelError(f"{self._path} has unfit tensors: {_list(self._unfit)}. {remedy}")
        if self._unread:
            unread = dict.fromkeys(sorted(self._stored_names[name] for name in self._unread))
            raise ModelError(
                f"{self._path} has tensors that its config.json has no place for: {_list(unread)}. {remedy}"
            )

    def _read_stored(self, name: str, shape: tuple[int | None, ...]) -> Array:
        header = self._file.get_slice(name)
        found = header.get_shape()
        if len(found) != len(shape) or any(
            size == 0 or wanted not in (None, size) for wanted, size in zip(shape, found, strict=True)
        ):
            raise ValueError(f"is {format_shape(found)} instead of {format_shape(shape)}")
        if header.get_dtype() not in _FLOAT_TYPES:
            raise ValueError(f"is of type {header.get_dtype()} instead of {' or '.join(_FLOAT_TYPES)}")
        array = np.asarray(self._file.get_tensor(name), np.float32)
        if not np.isfinite(array).all():
            raise ValueError("holds NaN or infinity")
        return array


def _canonical(name: str) -> str:
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def _list(items: dict[str, None]) -> str:
    rest = len(items) - _MAX_LISTED
    return ", ".join(list(items)[:_MAX_LISTED]) + (f" and {rest} more" if rest > 0 else "")
