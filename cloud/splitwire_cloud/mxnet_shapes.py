"""Checks the shapes inside a symbol. MXNet infers them with few checks, and its kernels then trust them."""

import math
from collections.abc import Mapping
from typing import Any, TypeAlias

from splitwire_cloud.mxnet_symbol import NATIVE, Entry, SymbolFile, SymbolNode, parse_ints
from splitwire_common.tensors import format_shape

Shape: TypeAlias = tuple[int, ...]


def check_inner_shapes(mx: Any, symbol: SymbolFile, given: Mapping[str, Shape]) -> None:
    """`given` has the shapes of the inputs that the symbol reads. Raises ValueError or MXNetError."""
    entries: dict[Entry, None] = dict.fromkeys(symbol.heads)
    live = {source for source, _, _ in entries}
    for index, node in reversed(list(enumerate(symbol.nodes))):
        if index in live:
            entries.update(dict.fromkeys(node.inputs))
            live.update(source for source, _, _ in node.inputs)
    shapes = infer_shapes(mx, symbol, list(entries), given)
    for (index, _, _), shape in sorted(shapes.items()):
        node = symbol.nodes[index]
        if not shape or min(shape) < 1:
            raise ValueError(f"node {node.name!r} gives no values, or a shape that MXNet cannot tell")
        # Some operators overwrite the shapes of their inputs with those that they wish for.
        before = infer_shapes(mx, symbol, node.inputs, given) if NATIVE in node.attrs else shapes
        operands = [before[entry] for entry in node.inputs]
        if operands != [shapes[entry] for entry in node.inputs] or not _fits(node, operands, shape):
            raise ValueError(
                f"node {node.name!r} ({node.op}) cannot make {format_shape(shape)} "
                f"of {', '.join(map(format_shape, operands))}"
            )


def infer_shapes(
    mx: Any, symbol: SymbolFile, entries: list[Entry], given: Mapping[str, Shape]
) -> dict[Entry, Shape]:
    if not entries:
        return {}
    probe = mx.sym.load_json(SymbolFile(nodes=symbol.nodes, heads=entries).to_json())
    needed = {name: given[name] for name in probe.list_inputs() if name in given}
    return dict(zip(entries, probe.infer_shape_partial(**needed)[1], strict=True))


def _fits(node: SymbolNode, operands: list[Shape], result: Shape) -> bool:
    if node.op == "Reshape":
        return math.prod(operands[0]) == math.prod(result)
    if node.op == "transpose":
        axes = parse_ints(node.attrs.get("axes", "").replace("None", ""))
        return len({axis % len(result) for axis in axes}) == len(axes)
    if node.op == "where":
        return operands[0] in (result, result[:1]) and operands[1] == operands[2] == result
    return True
