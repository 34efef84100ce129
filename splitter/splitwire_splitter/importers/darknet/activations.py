"""Darknet's activations, in operators of opset 17 that TensorRT 8.6 and MXNet both have."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from splitwire_splitter.graph.builder import GraphBuilder


@dataclass(frozen=True)
class LayerWriter:
    """Appends the nodes of one layer, with names that begin with the layer's."""

    builder: GraphBuilder
    name: str

    def op(self, op_type: str, *inputs: ir.Value | float | None, **attributes: Any) -> ir.Value:
        values = [self.constant(x, "float32") if isinstance(x, int | float) else x for x in inputs]
        return self.builder.op(op_type, *values, name=f"{self.name}.{op_type.lower()}", **attributes)

    def constant(self, data: Any, dtype: str) -> ir.Value:
        return self.builder.constant(data, dtype, name=f"{self.name}.constant")


def _gelu(w: LayerWriter, x: ir.Value) -> ir.Value:
    # Darknet has the approximation by tanh.
    cubic = w.op("Mul", x, w.op("Add", w.op("Mul", w.op("Mul", x, x), 0.035677), 0.797885))
    return w.op("Mul", x, w.op("Add", w.op("Mul", w.op("Tanh", cubic), 0.5), 0.5))


def _bent(low: float, high: float, slope: float, outer_slope: float, offset: float) -> "_Activation":
    """Three straight pieces that meet at `low` and `high`."""

    def write(w: LayerWriter, x: ir.Value) -> ir.Value:
        middle = w.op("Mul", w.op("Clip", x, low, high), slope - outer_slope)
        return w.op("Add", w.op("Add", middle, w.op("Mul", x, outer_slope)), offset)

    return write


_Activation = Callable[[LayerWriter, ir.Value], ir.Value]
ACTIVATIONS: dict[str, _Activation] = {
    "elu": lambda w, x: w.op("Elu", x, alpha=1.0),
    "gelu": _gelu,
    "hard_mish": lambda w, x: w.op("Mul", x, w.op("HardSigmoid", x, alpha=0.5, beta=1.0)),
    "hardtan": lambda w, x: w.op("Clip", x, -1, 1),
    "leaky": lambda w, x: w.op("LeakyRelu", x, alpha=0.1),
    "lhtan": _bent(0, 1, slope=1, outer_slope=0.001, offset=0),
    "linear": lambda w, x: x,
    "loggy": lambda w, x: w.op("Tanh", w.op("Mul", x, 0.5)),
    "logistic": lambda w, x: w.op("Sigmoid", x),
    "mish": lambda w, x: w.op("Mul", x, w.op("Tanh", w.op("Softplus", x))),
    "plse": _bent(-4, 4, slope=0.125, outer_slope=0.01, offset=0.5),
    "ramp": lambda w, x: w.op("Add", w.op("Relu", x), w.op("Mul", x, 0.1)),
    "relie": lambda w, x: w.op("LeakyRelu", x, alpha=0.01),
    "relu": lambda w, x: w.op("Relu", x),
    "relu6": lambda w, x: w.op("Clip", x, 0, 6),
    "selu": lambda w, x: w.op("Selu", x, alpha=1.6732, gamma=1.0507),
    "swish": lambda w, x: w.op("Mul", x, w.op("Sigmoid", x)),
    "tanh": lambda w, x: w.op("Tanh", x),
}
# Darknet accepts these in other layers too, but does not compute them there.
_ONLY_IN = {
    "hard_mish": ("convolutional",),
    "mish": ("convolutional", "shortcut"),
    "swish": ("convolutional", "shortcut"),
}


def activations_for(layer_kind: str) -> list[str]:
    return [name for name in ACTIVATIONS if layer_kind in _ONLY_IN.get(name, (layer_kind,))]
