"""Pictures for when the user has given none."""

import cv2
import numpy as np

from splitwire_common.tensors import Array

# Shipped with scikit-image. The first is NASA's, in the public domain; the others are CC0.
SAMPLE_PHOTOS = ("astronaut.png", "coffee.png", "chelsea.png")


def textured_picture(width: int, height: int) -> Array:
    """As in a photo, detail weakens as it gets finer. Noise or grey would mislead about the codecs."""
    generator, picture = np.random.default_rng(0), np.full((height, width, 3), 128, np.float32)
    for side, strength in ((32, 40), (8, 16), (2, 6)):
        coarse = generator.standard_normal((height // side + 1, width // side + 1, 3), np.float32)
        picture += strength * cv2.resize(coarse, (width, height))
    return picture.clip(0, 255).astype(np.uint8)
