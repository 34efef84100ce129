"""Reads a DETR checkpoint's config.json, and refuses the variants that we would build wrongly."""

import json
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, PositiveInt, ValidationError

from splitwire_common.errors import ModelError
from splitwire_common.files import read_text

_Depths = tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt]
_Parsed = TypeVar("_Parsed", bound=BaseModel)

# timm has many more, whose tensors have the same names but whose arithmetic differs.
_TIMM_RESNETS = {
    "resnet18": ("basic", (2, 2, 2, 2)),
    "resnet34": ("basic", (3, 4, 6, 3)),
    "resnet50": ("bottleneck", (3, 4, 6, 3)),
    "resnet101": ("bottleneck", (3, 4, 23, 3)),
    "resnet152": ("bottleneck", (3, 8, 36, 3)),
}


class ResNetConfig(BaseModel):
    """The defaults, here and below, are those that transformers assumes for an absent field."""

    model_type: Literal["resnet"] = "resnet"
    depths: _Depths = (3, 4, 6, 3)
    layer_type: Literal["basic", "bottleneck"] = "bottleneck"
    hidden_act: Literal["relu"] = "relu"
    downsample_in_first_stage: bool = False
    downsample_in_bottleneck: bool = False
    output_stride: Literal[16, 32] = 32


class DetrConfig(BaseModel):
    model_type: Literal["detr"]
    resnet: ResNetConfig
    id2label: dict[int, str] = {0: "LABEL_0", 1: "LABEL_1"}
    activation_function: Literal["relu"] = "relu"
    position_embedding_type: Literal["sine"] = "sine"
    d_model: PositiveInt = 256
    num_queries: PositiveInt = 100
    encoder_layers: PositiveInt = 6
    encoder_attention_heads: PositiveInt = 8
    encoder_ffn_dim: PositiveInt = 2048
    decoder_layers: PositiveInt = 6
    decoder_attention_heads: PositiveInt = 8
    decoder_ffn_dim: PositiveInt = 2048


def read_config(path: Path) -> DetrConfig:
    try:
        fields = json.loads(read_text(path))
    except (OSError, ValueError) as error:
        raise ModelError(f"{path} cannot be read as JSON: {error}") from error
    kind = fields.get("model_type") if isinstance(fields, dict) else None
    if kind != "detr":
        raise ModelError(
            f"{path} has model_type {kind!r}; only 'detr' is read from safetensors. "
            "Export any other model to ONNX."
        )
    config = _parse(path, DetrConfig, {**fields, "resnet": _read_backbone(path, fields)})
    # The sine positions give a quarter of the channels each to the sines and cosines of x and y.
    for divisor in (4, config.encoder_attention_heads, config.decoder_attention_heads):
        if config.d_model % divisor:
            raise ModelError(
                f"{path}: d_model is {config.d_model}; it must be a multiple of 4 and of the number of heads"
            )
    if sorted(config.id2label) != list(range(len(config.id2label))):
        raise ModelError(f"{path}: id2label must number its classes from 0, without gaps")
    return config


def _read_backbone(path: Path, fields: dict[str, Any]) -> ResNetConfig:
    nested = _section(path, fields, "backbone_config")
    if nested and nested.get("model_type") != "timm_backbone":
        # transformers applies `dilation` only to timm's backbones, so it is not read here either.
        return _parse(path, ResNetConfig, nested, prefix="backbone_config.")
    name = str(nested.get("backbone") or fields.get("backbone") or "resnet50")
    # In "timm/resnet50.a1_in1k", what follows the dot only names the pretrained weights.
    architecture = name.removeprefix("timm/").partition(".")[0]
    if architecture not in _TIMM_RESNETS:
        raise ModelError(
            f"{path}: the backbone {name!r} is not supported, only {', '.join(_TIMM_RESNETS)}. "
            "Export the model to ONNX instead."
        )
    layer_type, depths = _TIMM_RESNETS[architecture]
    options = nested or _section(path, fields, "backbone_kwargs")
    stride = options.get("output_stride") or (16 if fields.get("dilation") else 32)
    return _parse(path, ResNetConfig, {"layer_type": layer_type, "depths": depths, "output_stride": stride})


def _section(path: Path, fields: dict[str, Any], name: str) -> dict[str, Any]:
    section = fields.get(name) or {}
    if not isinstance(section, dict):
        raise ModelError(f"{path}: {name} is {section!r:.60}; expected a JSON object")
    return section


def _parse(path: Path, kind: type[_Parsed], fields: dict[str, Any], prefix: str = "") -> _Parsed:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        problems = "; ".join(
            f"{prefix}{'.'.join(map(str, problem['loc']))} is {problem['input']!r:.60} ({problem['msg']})"
            for problem in error.errors()
        )
        raise ModelError(
            f"{path} has unsupported settings: {problems}. Correct the file, or export the model to ONNX."
        ) from error
