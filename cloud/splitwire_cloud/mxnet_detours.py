"""Rewrites of a symbol that lead around MXNet's slowest CPU kernels. They hold for any batch size."""

import collections
from collections.abc import Mapping
from dataclasses import dataclass

from splitwire_cloud.mxnet_symbol import NATIVE, VARIABLE, Entry, SymbolFile, SymbolNode, parse_ints

# With more padding than this, oneDNN pools on AVX2 in its reference kernel, a thousand times more slowly.
_MAX_POOL_PADDING = 3
# Concatenating a value costs as much as this many passes over it in oneDNN's own kernels, at the least.
_CONCAT_PASSES = 5

Shapes = Mapping[Entry, tuple[int, ...]]


@dataclass(frozen=True)
class WeightSlice:
    """A range of a convolution's input channels."""

    weight: str
    begin: int
    end: int


def concat_operands(symbol: SymbolFile) -> list[Entry]:
    """The tensors whose shapes `take_detours` needs."""
    return list(dict.fromkeys(entry for node in symbol.nodes if node.op == "Concat" for entry in node.inputs))


def take_detours(symbol: SymbolFile, shapes: Shapes) -> tuple[SymbolFile, dict[str, WeightSlice]]:
    """The new symbol, and its new weights by name."""
    detours = _Detours(symbol, shapes)
    for index, node in enumerate(symbol.nodes):
        detours.rewrite(index, node)
    return SymbolFile(nodes=detours.nodes, heads=detours.follow(symbol.heads)), detours.slices


class _Detours:
    def __init__(self, symbol: SymbolFile, shapes: Shapes) -> None:
        self._old, self._shapes = symbol.nodes, shapes
        self._moved: dict[int, int] = {}
        self.nodes: list[SymbolNode] = []
        self.slices: dict[str, WeightSlice] = {}
        readers = collections.defaultdict(list)
        for node in symbol.nodes:
            for source, _, _ in node.inputs:
                readers[source].append(node)
        self._needless = {index for index in readers if self._is_needless(self._old[index], readers[index])}

    def follow(self, entries: list[Entry]) -> list[Entry]:
        return [(self._moved[source], output, 0) for source, output, _ in entries]

    def rewrite(self, index: int, node: SymbolNode) -> None:
        if node.op == "Convolution" and node.inputs[0][0] in self._needless:
            self._convolve_apart(node)
        elif node.op == "Pooling" and node.attrs.get("pool_type") == "max" and NATIVE not in node.attrs:
            self._pool_in_steps(node)
        elif node.op == "Concat" and len(self._shapes[node.inputs[0]]) == 3 and NATIVE not in node.attrs:
            self._concat_with_four_axes(node)
        else:
            self._add(node.op, node.name, node.attrs, self.follow(node.inputs))
        self._moved[index] = len(self.nodes) - 1

    def _add(self, op: str, name: str, attrs: dict[str, str], inputs: list[Entry]) -> Entry:
        self.nodes.append(SymbolNode(op=op, name=name, attrs=attrs, inputs=inputs))
        return len(self.nodes) - 1, 0, 0

    def _is_needless(self, node: SymbolNode, readers: list[SymbolNode]) -> bool:
        """Whether it joins channels only for convolutions, and those are cheaper taken apart."""
        if node.op != "Concat" or node.attrs.get("dim") != "1" or NATIVE in node.attrs:
            return False
        shapes = [self._shapes[entry] for entry in node.inputs]
        if any(len(shape) != 4 for shape in shapes):
            return False
        for reader in readers:
            if reader.op != "Convolution" or reader.attrs.get("num_group") != "1":
                return False
            if any(self._old[source].op != VARIABLE for source, _, _ in reader.inputs[1:]):
                return False
        # One pass for each term of the sum, and two for the layers that can no longer fuse.
        passes = (len(shapes) + 2) * sum(int(reader.attrs["num_filter"]) for reader in readers)
        return passes <= _CONCAT_PASSES * sum(shape[1] for shape in shapes)

    def _convolve_apart(self, node: SymbolNode) -> None:
        """A convolution of joined channels is the sum of the convolutions of the pieces."""
        (concat, _, _), (weight, _, _), *bias = node.inputs
        terms, end = [], 0
        for number, piece in enumerate(self._old[concat].inputs):
            name, begin, end = f"{node.name}#piece{number}", end, end + self._shapes[piece][1]
            self.slices[f"{name}#weight"] = WeightSlice(self._old[weight].name, begin, end)
            inputs = [
                *self.follow([piece]),
                self._add(VARIABLE, f"{name}#weight", {}, []),
                *self.follow(bias),
            ]
            terms.append(self._add("Convolution", name, node.attrs | {"no_bias": str(not bias)}, inputs))
            bias = []
        self._add("add_n", node.name, {"num_args": str(len(terms))}, terms)

    def _pool_in_steps(self, node: SymbolNode) -> None:
        """The maximum of a wide window is that of the maxima of narrower ones."""
        inputs, attrs = self.follow(node.inputs), node.attrs
        kernel, pad = (parse_ints(attrs.get(key, "")) for key in ("kernel", "pad"))
        # With more padding than half a window, the last step's window could lie wholly in it.
        is_centred = len(kernel) == len(pad) and all(2 * p <= k for k, p in zip(kernel, pad, strict=True))
        while is_centred and max(pad, default=0) > _MAX_POOL_PADDING:
            reach = tuple(min(max(p - _MAX_POOL_PADDING, 0), _MAX_POOL_PADDING) for p in pad)
            step = {"pool_type": "max", "kernel": str(tuple(2 * r + 1 for r in reach)), "pad": str(reach)}
            inputs = [self._add("Pooling", f"{node.name}#step{len(self.nodes)}", step, inputs)]
            kernel = tuple(k - 2 * r for k, r in zip(kernel, reach, strict=True))
            pad = tuple(p - r for p, r in zip(pad, reach, strict=True))
            attrs = attrs | {"kernel": str(kernel), "pad": str(pad)}
        self._add("Pooling", node.name, attrs, inputs)

    def _concat_with_four_axes(self, node: SymbolNode) -> None:
        """oneDNN takes no tensors of three axes, and MXNet's own kernel is slower still."""
        inputs = [
            self._add("Reshape", f"{node.name}#piece{number}", {"shape": "(0, 0, 0, 1)"}, [piece])
            for number, piece in enumerate(self.follow(node.inputs))
        ]
        attrs = node.attrs | {"dim": str(int(node.attrs.get("dim", 1)) % 3)}
        joined = self._add("Concat", f"{node.name}#joined", attrs, inputs)
        self._add("Reshape", node.name, {"shape": "(0, 0, 0)"}, [joined])
