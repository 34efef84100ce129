"""Darknet weights files for cfgs that come without any."""

import math
import struct
from pathlib import Path

import numpy as np

from splitwire_splitter.importers.darknet.layers import Shortcut
from splitwire_splitter.importers.darknet.network import read_network


def weights_header(major=0, minor=2):
    return struct.pack("<3iq" if (major, minor) >= (0, 2) else "<4i", major, minor, 0, 32_013_312)


def seeded_weights(cfg: Path, target: Path) -> Path:
    """Weights that keep every layer's output near unit size, written one layer at a time."""
    network = read_network(cfg)
    random = np.random.default_rng(0)
    branches = {layer.sources[0] for layer in network.layers if isinstance(layer.operation, Shortcut)}
    with target.open("wb") as file:
        file.write(weights_header())
        for index, convolution in network.convolutions.items():
            count, *window = convolution.kernel_shape
            bias = random.normal(0, 0.2, count)
            if yolo := network.heads.get(index):
                # Few cells hold an object, and each of those only few classes, as after training.
                bias.reshape(len(yolo.anchors), -1)[:, 4:] -= 1.5
            vectors = [bias]
            if convolution.has_batch_norm:
                scale, variance = random.uniform(0.8, 1.2, count), random.uniform(0.7, 1.4, count)
                vectors += [scale, random.normal(0, 0.2, count), variance]
            np.concatenate(vectors).astype("<f4").tofile(file)
            # Dozens of residual sums in a row would otherwise double the variance each.
            gain = 0.3 if index in branches else 1.0 if network.layers[index].activation == "linear" else 1.3
            kernel = random.random(convolution.kernel_shape, np.float32)
            kernel -= 0.5
            kernel *= gain * math.sqrt(12 / math.prod(window))
            kernel.astype("<f4", copy=False).tofile(file)
    return target
