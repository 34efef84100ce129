"""Reads symbol JSON of any MXNet version into a graph whose references are all sound."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from splitwire_cloud.mxnet_symbol import VARIABLE, SymbolFile, SymbolNode
from splitwire_common.errors import ModelError
from splitwire_common.files import read_text
from splitwire_splitter.importers.mxnet.attributes import Attributes, InvalidNodeError

# What a file without a version is.
_FIRST_VERSION = 800


@dataclass(eq=False)
class Node:
    op: str
    name: str
    attrs: dict[str, str] = field(default_factory=dict)
    inputs: list["Output"] = field(default_factory=list, repr=False)

    @property
    def is_variable(self) -> bool:
        return self.op == VARIABLE

    @property
    def attributes(self) -> Attributes:
        return Attributes(self.attrs)

    def __str__(self) -> str:
        return f"variable {self.name!r}" if self.is_variable else f"node {self.name!r} ({self.op})"


class Output(NamedTuple):
    node: Node
    number: int = 0

    @property
    def name(self) -> str:
        return f"{self.node.name}_output{self.number}" if self.number else self.node.name


@dataclass(frozen=True)
class Symbol:
    # Each comes after those that it reads.
    nodes: list[Node]
    heads: list[Output]
    version: int

    def to_json(self) -> str:
        """In today's form, and without the shapes that variables had in training."""
        numbers = {node: number for number, node in enumerate(self.nodes)}

        def entries(outputs: list[Output]) -> list[tuple[int, int, int]]:
            return [(numbers[node], number, 0) for node, number in outputs]

        nodes = [
            SymbolNode(op=n.op, name=n.name, attrs={} if n.is_variable else n.attrs, inputs=entries(n.inputs))
            for n in self.nodes
        ]
        # MXNet's JSON reader takes UTF-8, but no Unicode escapes.
        escaped = SymbolFile(nodes=nodes, heads=entries(self.heads)).to_json()
        return json.dumps(json.loads(escaped), ensure_ascii=False)


@contextlib.contextmanager
def blame(node: Node) -> Iterator[None]:
    """Names the node in an error about it."""
    try:
        yield
    except InvalidNodeError as error:
        raise ModelError(f"{node} {error}") from error


def read_symbol(path: Path) -> Symbol:
    try:
        return parse_symbol(read_text(path))
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not a valid MXNet symbol: {error}") from error


def parse_symbol(text: str) -> Symbol:
    """Raises ValueError, or RecursionError for deep nesting."""
    document = json.loads(text)
    lists = [document.get(key) for key in ("nodes", "heads")] if isinstance(document, dict) else [None]
    if not all(isinstance(found, list) and found for found in lists):
        raise ValueError("it needs a list of 'nodes' and a list of 'heads'")
    nodes: list[Node] = []
    for record in document["nodes"]:
        nodes.append(_node(record, nodes))
    heads = [_output(entry, nodes, "the list of heads") for entry in document["heads"]]
    return Symbol(nodes, heads, _version(document.get("attrs")))


def _node(record: Any, earlier: list[Node]) -> Node:
    if not isinstance(record, dict) or not all(_is_text(record.get(key)) for key in ("op", "name")):
        raise ValueError(f"node number {len(earlier)} needs an 'op' and a 'name'")
    node = Node(record["op"], record["name"] or f"node{len(earlier)}")
    if record.get("subgraphs"):
        raise ValueError(f"{node} holds a nested graph; export the model without loops, branches or fusion")
    # Where 0.8 wrote both, "param" has the operator's attributes and "attr" the user's notes.
    keys = ("attrs", "param") if "param" in record and not node.is_variable else ("attrs", "attr", "param")
    for key in keys:
        texts = record.get(key, {})
        if not isinstance(texts, dict) or not all(map(_is_text, (*texts, *texts.values()))):
            raise ValueError(f"the {key!r} of {node} must map names to text")
        node.attrs.update(texts)
    inputs = record.get("inputs", [])
    if not isinstance(inputs, list) or (inputs and node.is_variable):
        raise ValueError(f"{node} cannot have the inputs {inputs!s:.80}")
    node.inputs = [_output(entry, earlier, str(node)) for entry in inputs]
    return node


def _is_text(value: Any) -> bool:
    """Native code would cut a string at a NUL, and cannot be given a lone surrogate."""
    return isinstance(value, str) and (value.isprintable() or "".join(value.split()).isprintable())


def _output(entry: Any, nodes: list[Node], reader: str) -> Output:
    is_entry = isinstance(entry, list) and len(entry) in (2, 3)
    if not is_entry or not all(type(number) is int and number >= 0 for number in entry):
        raise ValueError(f"{reader} has the malformed reference {entry!s:.80}")
    if entry[0] >= len(nodes):
        raise ValueError(f"{reader} reads node number {entry[0]}, but only {len(nodes)} nodes come before it")
    return Output(nodes[entry[0]], entry[1])


def _version(attributes: Any) -> int:
    match attributes:
        case {"mxnet_version": ["int", int(version)]}:
            return version
    return _FIRST_VERSION
