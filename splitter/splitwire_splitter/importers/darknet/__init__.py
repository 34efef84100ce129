"""Darknet models: a .cfg with its .weights and .names. The cfg says all that a spec would."""

from pathlib import Path

from splitwire_common.spec import HeadSpec, InputSpec, ModelSpec, NmsSpec
from splitwire_splitter.importers.darknet.companions import cfg_and_weights, find_labels, missing_weights
from splitwire_splitter.importers.darknet.graph import build_graph
from splitwire_splitter.importers.darknet.layers import Network, tensor_name
from splitwire_splitter.importers.darknet.network import read_network
from splitwire_splitter.importers.darknet.weights import placeholder_weights, read_weights
from splitwire_splitter.importers.imported import ImportedModel

__all__ = ["import_darknet"]


def import_darknet(cfg: Path, weights: Path | None, *, structure_only: bool = False) -> ImportedModel:
    """`cfg` may also be a .weights file with its cfg beside it.

    With `structure_only` no weights are read, and the graph is good for its shapes alone.
    Raises ModelError for files that are missing, malformed, unsupported or not made for each other.
    """
    cfg, weights = cfg_and_weights(cfg, weights)
    network = read_network(cfg)
    if structure_only:
        filters = placeholder_weights(network)
    elif weights is None:
        raise missing_weights(cfg)
    else:
        filters = read_weights(weights, network)
    heads = list(network.heads.values())
    return ImportedModel(
        build=lambda size: build_graph(network, filters, size or network.size),
        spec=_spec_of(network),
        labels=find_labels(cfg, heads[0].class_count) if heads else (),
    )


def _spec_of(network: Network) -> ModelSpec:
    picture = InputSpec(size=network.size, color="GRAY" if network.channels == 1 else "RGB", divisor=255)
    if network.is_letterboxed:
        # Darknet fills with 0.5, and this is the nearest 8-bit grey.
        picture = picture.model_copy(update={"resize": "letterbox", "rounding": "down", "pad_value": 128})
    layers = [
        {
            "output": tensor_name(index),
            "anchors": [list(anchor) for anchor in yolo.anchors],
            "scale_x_y": yolo.scale_x_y,
            "new_coords": yolo.new_coords,
        }
        for index, yolo in network.heads.items()
    ]
    head = HeadSpec.model_validate({"type": "darknet", "layers": layers}) if layers else None
    return ModelSpec(input=picture, head=head, nms=NmsSpec(multi_label=True))
