"""Offline work on models. Internal: the public API is the `splitwire` package."""

from splitwire_common.extras import require

require("onnx_ir", extra="splitter")
