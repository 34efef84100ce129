"""Counts the people in each frame of a video."""

import argparse
from collections.abc import Iterator

import cv2
import numpy as np

import splitwire


def frames(capture: cv2.VideoCapture) -> Iterator[np.ndarray]:
    while (frame := capture.read()[1]) is not None:
        yield frame


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("server", metavar="HOST:PORT")
parser.add_argument("video")
args = parser.parse_args()

capture = cv2.VideoCapture(args.video)
if not capture.isOpened():
    parser.error(f"OpenCV cannot open {args.video}")
with splitwire.Client(args.server) as client:
    for number, found in enumerate(client.stream(frames(capture), channel_order="bgr", min_score=0.5)):
        print(f"frame {number}: {found.labels.count('person')} people, {found.wire_bytes} bytes sent")
