"""From a model source and a spec to a normalised graph that takes pixels and is ready to cut."""

from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir
import pydantic

from splitwire_common.errors import ModelError, SpecError, UsageError
from splitwire_common.heads import Postprocessor
from splitwire_common.presets import load_labels, load_preset, load_spec, preset_names
from splitwire_common.schema import describe
from splitwire_common.spec import InputSpec, ModelSpec
from splitwire_common.tensors import TensorSpec
from splitwire_splitter.graph.cuts import CutFinder
from splitwire_splitter.graph.normalise import normalise
from splitwire_splitter.graph.pixel_input import prepend_scaling
from splitwire_splitter.graph.values import spec_of
from splitwire_splitter.importers import import_model


@dataclass(frozen=True)
class ModelSource:
    """A model as the user names it."""

    model: str
    weights: Path | None = None
    preset: str | None = None
    spec: Path | None = None
    labels: Path | None = None
    input_size: int | tuple[int, int] | None = None


@dataclass(frozen=True)
class PreparedModel:
    # As imported: the reference that the halves must equal.
    original: ir.Model
    original_input: TensorSpec
    # Normalised, with the spec's scaling in front.
    model: ir.Model
    # With the input size settled.
    spec: ModelSpec
    # False if nothing but the input's shape is known, which is enough to list cuts but not to split.
    has_spec: bool
    cuts: CutFinder

    @property
    def outputs(self) -> list[TensorSpec]:
        return [spec_of(value) for value in self.model.graph.outputs]

    def fitting_presets(self) -> list[str]:
        """The presets whose head accepts the model's outputs. No graph tells if their scaling is right."""
        fitting = []
        for name in preset_names():
            try:
                Postprocessor(load_preset(name).model_copy(update={"input": self.spec.input}), self.outputs)
            except SpecError:
                continue
            fitting.append(name)
        return fitting


def prepare(source: ModelSource) -> PreparedModel:
    if source.preset and source.spec:
        raise UsageError("give a preset or a spec, not both; a spec can build on a preset with `extends`")
    spec = load_preset(source.preset) if source.preset else load_spec(source.spec) if source.spec else None
    labels = load_labels(source.labels) if source.labels else ()
    asked_size = _checked_size(source.input_size)
    imported = import_model(source.model, source.weights)
    spec = spec or imported.spec
    wanted_size = asked_size or (spec.input.size if spec else None)
    original = imported.build(wanted_size)

    declared = _image_input(original)
    input_spec = spec.input if spec else _input_spec_by_shape(declared)
    # A preset's size is a default for graphs that have none, not a claim about this one.
    is_default = asked_size is None and source.spec is None
    size, shape = _settle_size(declared, input_spec, wanted_size, is_default)
    input_spec = input_spec.model_copy(update={"size": size})
    settled = (spec or ModelSpec()).model_copy(update={"input": input_spec})
    settled = settled.model_copy(update={"labels": labels or settled.labels or imported.labels})

    model = normalise(original, {declared.name: shape})
    if not len(model.graph):
        raise ModelError("the model's outputs do not depend on its input")
    fixed_nodes = prepend_scaling(model, input_spec)
    prepared = PreparedModel(
        original=original,
        original_input=declared.model_copy(update={"shape": shape}),
        model=model,
        spec=settled,
        has_spec=spec is not None,
        cuts=CutFinder(model.graph, fixed_nodes),
    )
    if settled.head:
        Postprocessor(settled, prepared.outputs)
    return prepared


def _checked_size(size: int | tuple[int, int] | None) -> tuple[int, int] | None:
    try:
        return InputSpec.model_validate({"size": size}).size
    except pydantic.ValidationError as error:
        raise UsageError(f"the input size {size} is invalid: {describe(error)}") from error


def _image_input(model: ir.Model) -> TensorSpec:
    values = [value for value in model.graph.inputs if value.const_value is None]
    if len(values) != 1:
        names = ", ".join(repr(value.name) for value in values)
        raise ModelError(f"a model must have one input, the picture; this one has {len(values)}: {names}")
    dims = [None] * 4 if values[0].shape is None else list(values[0].shape)
    # Exporters write a free axis as a name, as nothing, as -1 or as 0.
    shape = tuple(size if isinstance(size, int) and size > 0 else None for size in dims)
    declared = spec_of(ir.Value(name=values[0].name, type=values[0].type)).model_copy(update={"shape": shape})
    if len(shape) != 4:
        raise ModelError(f"the model's input {declared} is not a batch of pictures, which has four axes")
    if shape[0] not in (1, None):
        raise ModelError(
            f"the model's input {declared} has a fixed batch of {shape[0]}; "
            "export it with a batch of 1 or a free one"
        )
    return declared


def _input_spec_by_shape(declared: TensorSpec) -> InputSpec:
    assert declared.shape is not None
    first, last = declared.shape[1], declared.shape[3]
    is_nhwc = first not in (1, 3) and last in (1, 3)
    channels = last if is_nhwc else first
    return InputSpec(layout="NHWC" if is_nhwc else "NCHW", color="GRAY" if channels == 1 else "RGB")


def _settle_size(
    declared: TensorSpec, spec: InputSpec, wanted: tuple[int, int] | None, is_default: bool
) -> tuple[tuple[int, int], tuple[int, ...]]:
    """The input's width and height, and its whole shape."""
    assert declared.shape is not None
    axes = dict(zip(spec.layout, declared.shape, strict=True))
    if axes["C"] not in (None, spec.channels):
        raise SpecError(
            f"the model's input {declared} does not hold {spec.color} pictures in {spec.layout} layout; "
            "set input.color and input.layout in a spec"
        )
    fixed = (axes["W"], axes["H"])
    width, height = (own or given for own, given in zip(fixed, wanted or (None, None), strict=True))
    if width is None or height is None:
        raise UsageError(f"the model's input {declared} has no fixed size; give one with --input-size")
    if wanted and wanted != (width, height) and not is_default:
        raise SpecError(
            f"the model's input {declared} is fixed at {width}x{height}, "
            f"so it cannot take {wanted[0]}x{wanted[1]}"
        )
    _checked_size((width, height))
    sizes = {"N": 1, "C": spec.channels, "H": height, "W": width}
    return (width, height), tuple(sizes[axis] for axis in spec.layout)
