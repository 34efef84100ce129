"""Writes symbols as MXNet's JSON."""

import collections
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from splitwire_cloud.mxnet_symbol import (
    DTYPE,
    DTYPE_CODES,
    INPUT,
    OUTPUT,
    SHAPE,
    VARIABLE,
    SymbolFile,
    SymbolNode,
    escape,
)
from splitwire_common.tensors import Array
from splitwire_splitter.mxnet_export.symbols import Sym


def serialise(
    inputs: Mapping[Sym, str], outputs: Mapping[str, tuple[Sym, str]]
) -> tuple[str, dict[str, Array]]:
    """Each input and output comes with its ONNX type. Returns the JSON, and the weights by variable."""
    # Each output gets a node of its own to bear its name. That also shields it from MXNet's fusion,
    # which overlooks that a convolution is an output and returns the activation after it instead.
    # The plain identity, _copy, will not do: the pass that removes it can take other operators with it.
    heads = {
        Sym("BlockGrad", x.shape, x.dtype, x.batched, (x,), {OUTPUT: dtype}): name
        for name, (x, dtype) in outputs.items()
    }
    ids: dict[Sym, int] = {}
    nodes: list[SymbolNode] = []
    weights = {}
    # Escaped names have no '#', so the numbered ones cannot collide with them.
    counts: collections.Counter[str] = collections.Counter()
    order = list(_in_order([*inputs, *heads]))
    readers = collections.Counter(source for x in order for source in x.inputs)
    for x in order:
        attrs = {key: _format(value) for key, value in x.attrs.items()}
        if x in inputs:
            name = escape(x.name)
            attrs[INPUT] = inputs[x]
        elif x in heads:
            name = f"{escape(heads[x])}#"
        else:
            stem = escape(x.name) if x.op == VARIABLE else x.op.strip("_").lower()
            name = f"{stem}#{counts[stem]}"
            counts[stem] += 1
        if x.op == VARIABLE:
            # To MXNet a size of 0 is one that is not known yet.
            shape = (0, *x.shape[1:]) if x.batched else x.shape or (1,)
            attrs |= {SHAPE: _format(shape), DTYPE: str(DTYPE_CODES[x.dtype])}
            if x.data is not None:
                weights[name] = x.data.reshape(shape)
        entries = [(ids[source], x.read_output, 0) for source in x.inputs]
        nodes.append(SymbolNode(op=x.op, name=name, attrs=attrs, inputs=entries))
        if x.op == "FullyConnected" and readers[x] > 1:
            # MXNet would fuse an activation into it, and give that result to the other readers as well.
            nodes.append(SymbolNode(op="BlockGrad", name=f"{name}#shared", inputs=[(len(nodes) - 1, 0, 0)]))
        ids[x] = len(nodes) - 1
    return SymbolFile(nodes=nodes, heads=[(ids[x], 0, 0) for x in heads]).to_json(), weights


def _in_order(roots: Iterable[Sym]) -> Iterator[Sym]:
    """Inputs before their readers. Graphs are too deep for recursion."""
    seen = set()
    pending = [(x, False) for x in reversed(list(roots))]
    while pending:
        x, is_ready = pending.pop()
        if is_ready:
            yield x
        elif x not in seen:
            seen.add(x)
            pending += [(x, True), *((source, False) for source in reversed(x.inputs))]


def _format(value: object) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(str, value))}{',' * (len(value) == 1)})"
    if isinstance(value, float):
        # MXNet's parser reads 19 decimals at most, so small numbers need an exponent.
        return np.format_float_scientific(value, trim="-") if 0 < abs(value) < 1e-3 else repr(value)
    return str(value)
