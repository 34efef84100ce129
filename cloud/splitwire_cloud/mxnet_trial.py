"""The check at load that fusion kept a graph's meaning.

Fusion rounds differently. A step, such as a threshold or NMS, can blow that up to any size, or hide a real
fault by discarding everything. So the trial compares what goes into each step, and lets the fused graph
go on from the plain graph's result of it.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from splitwire_cloud.mxnet_symbol import NATIVE, VARIABLE, Entry, SymbolFile, SymbolNode
from splitwire_common.tensors import Array, TensorSpec

# Of a tensor's largest value. The faults of fusion are far larger.
_TOLERANCE = 1e-3
_STEP_OPS = re.compile(r".*(greater|lesser|equal|_mod).*|argmax|argmin|topk|ceil|floor|rint|round|sign|trunc")


@dataclass(frozen=True)
class Probed:
    """A symbol whose heads are the original ones, the steps' operands, and then any in `pins`."""

    symbol: SymbolFile
    # What each of the compared heads is called in a message.
    labels: list[str]
    # The variables that stand for the steps' results in the pinned form.
    pins: list[str]


def has_steps(symbol: SymbolFile) -> bool:
    return any(map(_is_step, symbol.nodes))


def _is_step(node: SymbolNode) -> bool:
    truncates = node.op == "Cast" and "int" in node.attrs.get("dtype", "")
    return truncates or NATIVE in node.attrs or bool(_STEP_OPS.fullmatch(node.op))


def probed(symbol: SymbolFile, *, pinned: bool) -> Probed:
    """The steps' results are further heads, or, if `pinned`, variables.

    A probe takes the place of its step among an operand's readers, so the same layers fuse as without it.
    """
    nodes: list[SymbolNode] = []
    moved: dict[int, int] = {}
    operands: dict[str, Entry] = {}
    results: dict[str, Entry] = {}

    def add(op: str, name: str, *inputs: Entry) -> Entry:
        nodes.append(SymbolNode(op=op, name=name, inputs=list(inputs)))
        return len(nodes) - 1, 0, 0

    def follow(entry: Entry) -> Entry:
        source, output, _ = entry
        if not _is_step(symbol.nodes[source]):
            return moved[source], output, 0
        pin = f"{symbol.nodes[source].name}#result{output}"
        if pin not in results:
            results[pin] = add(VARIABLE, pin) if pinned else add("BlockGrad", pin, (moved[source], output, 0))
        return results[pin]

    for index, node in enumerate(symbol.nodes):
        inputs = list(map(follow, node.inputs))
        for place, (source, _, _) in enumerate(node.inputs if _is_step(node) else []):
            if symbol.nodes[source].op != VARIABLE:
                probe = add("BlockGrad", f"{node.name}#operand{place}", inputs[place])
                operands[f"input {place} of {node.name!r}"] = probe
        moved[index] = len(nodes)
        nodes.append(node.model_copy(update={"inputs": inputs}))
    heads = [*map(follow, symbol.heads), *operands.values()]
    labels = [*(repr(symbol.nodes[source].tensor_name) for source, _, _ in symbol.heads), *operands]
    heads += [] if pinned else results.values()
    return Probed(SymbolFile(nodes=nodes, heads=heads), labels, list(results))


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


def agrees(found: Array, expected: Array) -> bool:
    found, expected = found.astype(np.float64), expected.astype(np.float64)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(found, expected, rtol=0, atol=_TOLERANCE * largest, equal_nan=True)
