"""The fast path on the CPU: rewrites of a symbol for oneDNN, and the check that they kept its meaning."""

from collections.abc import Iterable

import numpy as np

from splitwire_cloud.mxnet_symbol import SymbolFile, SymbolNode, parse_ints
from splitwire_common.tensors import Array, Tensors, TensorSpec

# Of an output's largest value. Fusion rounds differently; its faults are far larger.
_TOLERANCE = 1e-3


def fuse_silu(symbol: SymbolFile) -> SymbolFile:
    """Computes x * sigmoid(x) in one pass, as the gradient of softplus at x, given the gradient x.

    MXNet has no SiLU, and no product that works in oneDNN's blocked layout: it copies both factors out
    of that layout, and the next convolution copies the result back. The gradient operator stays in it.
    Only its oneDNN kernel reads x, not softplus(x), so this form is never stored in a bundle.
    """
    nodes = list(symbol.nodes)
    for index, node in enumerate(symbol.nodes):
        if node.op != "broadcast_mul":
            continue
        for x, other in (node.inputs, node.inputs[::-1]):
            gate = symbol.nodes[other[0]]
            is_gate = gate.op == "Activation" and gate.attrs["act_type"] == "sigmoid" and gate.inputs == [x]
            if is_gate and _is_feature_map(symbol.nodes[x[0]]):
                attrs = {"act_type": "softrelu"}
                nodes[index] = SymbolNode(
                    op="_backward_Activation", name=node.name, attrs=attrs, inputs=[x] * 3
                )
    return SymbolFile(nodes=nodes, heads=symbol.heads)


def _is_feature_map(node: SymbolNode) -> bool:
    is_planar = node.op in ("Convolution", "Deconvolution") and len(parse_ints(node.attrs["kernel"])) == 2
    return is_planar or node.op == "BatchNorm"


def trial_frame(specs: Iterable[TensorSpec]) -> dict[str, Array]:
    generator = np.random.default_rng(0)
    frame: dict[str, Array] = {}
    for spec in specs:
        if spec.is_float:
            # Positive, because some are scales or sizes.
            frame[spec.name] = generator.random(spec.static_shape).astype(spec.dtype)
        else:
            # Wide integers may be indices, and only 0 is sure to be a valid one.
            end = {"bool": 2, "int32": 1, "int64": 1}.get(spec.dtype, 16)
            frame[spec.name] = generator.integers(end, size=spec.static_shape).astype(spec.dtype)
    return frame


def differing_outputs(found: Tensors, expected: Tensors) -> list[str]:
    return [name for name in expected if not _agrees(found[name], expected[name])]


def _agrees(found: Array, expected: Array) -> bool:
    found, expected = found.astype(np.float64), expected.astype(np.float64)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(found, expected, rtol=0, atol=_TOLERANCE * largest, equal_nan=True)
