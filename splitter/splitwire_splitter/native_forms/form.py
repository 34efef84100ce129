"""What the forms share: their interface, and a way to write nodes and nested graphs."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np
import onnx_ir as ir
import pydantic

from splitwire_splitter.graph.builder import GraphBuilder

Shape: TypeAlias = tuple[int, ...]

END = 2**63 - 1


class Writer:
    """Collects the nodes of one form. Its methods mean the same in opset 17 and in later ones."""

    def __init__(self, builder: GraphBuilder, stem: str, dtype: str) -> None:
        self.nodes: list[ir.Node] = []
        self.element = ir.DataType.from_numpy(np.dtype(dtype))
        self._builder, self._stem, self._dtype = builder, stem, dtype
        self._constants: dict[tuple[str, str], ir.Value] = {}

    def op(self, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return self.op_with_outputs(1, op_type, *inputs, **attributes)[0]

    def op_with_outputs(
        self, count: int, op_type: str, *inputs: ir.Value | None, **attributes: Any
    ) -> list[ir.Value]:
        outputs = [ir.Value(name=self._name(op_type.lower())) for _ in range(count)]
        self.nodes.append(ir.node(op_type, inputs, attributes, outputs=outputs, name=outputs[0].name))
        return outputs

    def constant(self, data: Any, dtype: str = "int64") -> ir.Value:
        key = (repr(data), dtype)
        if key not in self._constants:
            self._constants[key] = self._builder.constant(data, dtype, name=f"{self._stem}.constant")
        return self._constants[key]

    def real(self, data: float | Sequence[float]) -> ir.Value:
        """MXNet holds its settings as float32, whatever the type of the tensors."""
        return self.constant(np.asarray(data, np.float32).tolist(), self._dtype)

    def slice(self, x: ir.Value, start: int, end: int) -> ir.Value:
        """Along the last axis."""
        return self.op("Slice", x, self.constant([start]), self.constant([end]), self.constant([-1]))

    def column(self, rows: ir.Value, index: int) -> ir.Value:
        return self.op("Gather", rows, self.constant(index), axis=-1)

    def upright(self, vector: ir.Value) -> ir.Value:
        return self.op("Unsqueeze", vector, self.constant([1]))

    def positions(self, mask: ir.Value) -> ir.Value:
        """Where a vector is true."""
        return self.op("Squeeze", self.op("NonZero", mask), self.constant([0]))

    def padded(self, rows: ir.Value, count: int) -> ir.Value:
        """Appends rows of -1, up to `count` rows."""
        missing = self.op("Sub", self.constant([count]), self.op("Shape", rows, end=1))
        pads = self.op("Concat", self.constant([0, 0]), missing, self.constant([0]), axis=0)
        return self.op("Pad", rows, pads, self.real(-1))

    def parameter(self, element: ir.DataType, shape: Sequence[int | None]) -> ir.Value:
        """An input of a nested graph."""
        return ir.Value(name=self._name("input"), type=ir.TensorType(element), shape=ir.Shape(shape))

    def nested(self, parameters: list[ir.Value], write: Callable[..., list[ir.Value]]) -> ir.Graph:
        """The graph of the nodes that `write` adds. Each result is typed like one of the last parameters."""
        outer, self.nodes = self.nodes, []
        results = write(*parameters)
        for result, parameter in zip(results, parameters[-len(results) :], strict=True):
            result.type, result.shape = parameter.type, parameter.shape
        nodes, self.nodes = self.nodes, outer
        return ir.Graph(parameters, results, nodes=nodes, name=self._name("body"))

    def each_table(self, x: ir.Value, shape: Shape, write: Callable[[ir.Value], ir.Value]) -> ir.Value:
        """Applies `write`, which keeps a matrix's shape, over the last two axes."""
        body = self.nested([self.parameter(self.element, shape[-2:])], lambda rows: [write(rows)])
        tables = self.op("Reshape", x, self.constant([-1, *shape[-2:]]))
        results = self.op("Scan", tables, body=body, num_scan_inputs=1)
        return self.op("Reshape", results, self.constant([-1, *shape[1:]]))

    def _name(self, kind: str) -> str:
        return self._builder.unique_name(f"{self._stem}.{kind}")


class Form(pydantic.BaseModel):
    """An operator with its settings. The fields have MXNet's names and defaults, and are read from text."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True)

    input_count: ClassVar[int]

    @abc.abstractmethod
    def check(self, shape: Shape) -> None:
        """Raises ValueError unless the settings fit an output of this shape."""

    @abc.abstractmethod
    def write(self, w: Writer, inputs: Sequence[ir.Value], shape: Shape) -> ir.Value:
        """Adds the nodes, and returns the output."""
