"""Proves, before a bundle is written, that its halves compute what the whole model does."""

import cv2
import numpy as np
import onnx_ir as ir

from splitwire_common.codecs import Codec
from splitwire_common.errors import FrameError, ModelError, RuntimeUnavailableError
from splitwire_common.files import FileStore
from splitwire_common.manifest import Manifest, Route
from splitwire_common.net import ONNX, Net
from splitwire_common.runtimes.base import Runtime, RuntimeOptions
from splitwire_common.runtimes.onnx_graph import assemble_onnx
from splitwire_common.runtimes.onnx_runtime import OnnxRuntime, open_session
from splitwire_common.spec import InputSpec
from splitwire_common.tensors import Array, Tensors, check_finite, format_shape
from splitwire_splitter.graph.pixel_input import scale_pixels
from splitwire_splitter.prepare import PreparedModel

# Both are fractions of a tensor's largest magnitude. Other kernels add in another order.
_SAME_KERNELS = 1e-4
OTHER_KERNELS = 2e-3
# Half of an 8-bit step over a range that is twice the largest magnitude.
_QUANTISED = 1 / 255 + OTHER_KERNELS


def probe_pixels(spec: InputSpec) -> Array:
    """A seeded picture with structure at several scales, so that all of a detector responds."""
    random = np.random.default_rng(0)
    layers = [random.uniform(16, 240, (cells, cells, spec.channels)) for cells in (4, 16, 64)]
    picture = np.mean(
        [cv2.resize(layer, spec.fixed_size, interpolation=cv2.INTER_NEAREST) for layer in layers], 0
    )
    pixels: Array = np.atleast_3d(picture).astype(np.uint8)[None]
    return pixels


def check_halves(prepared: PreparedModel, top: Net, bottom: Net, store: FileStore) -> dict[str, Array]:
    """Raises ModelError unless bottom(top(x)) equals the imported model. Returns the crossing tensors.

    Graph optimisation is off: it differs between the whole and the halves, and behind a TopK or an NMS
    the last digit can decide which boxes come out.
    """
    pixels = probe_pixels(prepared.spec.input)
    whole_input = scale_pixels(pixels, prepared.spec.input).astype(prepared.original_input.dtype, copy=False)
    reference = prepared.original.clone()
    reference.ir_version = min(reference.ir_version, prepared.model.ir_version)
    whole_bytes = ir.to_proto(reference).SerializeToString()
    expected = _run_plainly("the whole model", whole_bytes, {prepared.original_input.name: whole_input})
    del whole_bytes
    crossing = _run_plainly("the top net", _assemble(top, store), {top.inputs[0].name: pixels})
    try:
        for name, array in crossing.items():
            check_finite(name, array)
    except FrameError as error:
        raise ModelError(f"on a test picture, {error}. If it is a mask, cut elsewhere.") from error
    actual = _run_plainly("the bottom net", _assemble(bottom, store), crossing)
    if problem := difference(expected, actual, _SAME_KERNELS):
        raise ModelError(f"the halves do not equal the whole model, so no bundle was written: {problem}")
    return crossing


def check_route(manifest: Manifest, route: Route, crossing: Tensors, store: FileStore) -> None:
    """Raises ModelError unless the route, run as an edge runs it, delivers the crossing tensors."""
    codec = Codec(manifest, route)
    pixels = {route.top.inputs[0].name: probe_pixels(manifest.spec.input)}
    delivered = codec.decode(codec.encode(run_once(OnnxRuntime, route.top, store, pixels)))
    # Rounding in the optimised graph may tip an index or a comparison; the check above covers those.
    floats = {name: array for name, array in crossing.items() if array.dtype.kind == "f"}
    if problem := difference(floats, delivered, _QUANTISED if route.quantised else OTHER_KERNELS):
        raise ModelError(f"route {route.name!r} does not deliver the crossing tensors: {problem}")


def run_once(kind: type[Runtime], net: Net, store: FileStore, inputs: Tensors) -> dict[str, Array]:
    runtime = kind(net, store, RuntimeOptions())
    try:
        return runtime.run(inputs)
    finally:
        runtime.close()


def difference(expected: Tensors, actual: Tensors, tolerance: float) -> str | None:
    """Describes the first tensor that is further off than `tolerance` times its largest magnitude."""
    for name, wanted in expected.items():
        if name not in actual:
            return f"tensor {name!r} is missing"
        found = actual[name]
        if found.shape != wanted.shape or found.dtype != wanted.dtype:
            return (
                f"tensor {name!r} is {found.dtype} {format_shape(found.shape)}, "
                f"not {wanted.dtype} {format_shape(wanted.shape)}"
            )
        allowed = 0.0
        if wanted.dtype.kind == "f":
            rounding = 8 * float(np.finfo(wanted.dtype).eps)
            allowed = (tolerance + rounding) * float(np.abs(wanted[np.isfinite(wanted)]).max(initial=1e-3))
        wrong = ~np.isclose(found, wanted, rtol=0, atol=allowed, equal_nan=True)
        if wrong.any():
            largest = np.abs(found[wrong].astype(float) - wanted[wrong]).max()
            return f"{wrong.sum():,} values of tensor {name!r} are off, by up to {largest:.3g}"
    return None


def _assemble(net: Net, store: FileStore) -> bytes:
    return assemble_onnx(net, net.graphs[ONNX], store)


def _run_plainly(what: str, model: bytes, inputs: Tensors) -> dict[str, Array]:
    try:
        session = open_session(model, RuntimeOptions(), optimise=False)
        names = [output.name for output in session.get_outputs()]
        return dict(zip(names, session.run(names, dict(inputs)), strict=True))
    except RuntimeUnavailableError as error:
        raise ModelError(f"{what} cannot be checked: {error}") from error
    except Exception as error:  # ONNX Runtime's exception classes share no other base.
        raise ModelError(f"{what} fails on a test picture: {error}") from error
