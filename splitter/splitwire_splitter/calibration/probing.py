"""Sensitivity without autograd: nudge the features, and watch the detections.

A nudge along one direction of the channels, with a random sign in each cell, gives every score's and box
edge's gradient in that direction, summed over the cells. The signs cancel the cross terms, so a run for each
direction yields the gradients' covariance. Nudges of several coarsenesses yield their spatial spectrum.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from splitwire_common.detections import Detections
from splitwire_common.tensors import Array, Tensors
from splitwire_splitter.calibration.halves import Halves
from splitwire_splitter.calibration.layout import Layout, mix
from splitwire_splitter.calibration.stakes import NEGLIGIBLE_PART, stakes
from splitwire_splitter.evaluation.agreement import label_score
from splitwire_splitter.evaluation.matching import box_ious

# The strongest principal directions get a run each. All others share a few, and one average.
_MOST_DIRECTIONS, _SHARED_RUNS = 48, 4
# In cycles a cell.
_BAND_CENTRES, _BAND_WIDTH, _RUNS_A_BAND = (0.0, 0.1, 0.2, 0.35, 0.55), 0.06, 2
# Of the features' deviation: small enough to be linear, large enough for nets that round inside.
_NUDGE = 0.05
_SAME_BOX_IOU = 0.8
# As for gradients: the few most sensitive detections must not drown the others.
_TEMPERING = 0.7


@dataclass(frozen=True)
class _Estimate:
    # Its product with its own transpose is the covariance of a cell's gradient.
    channel_root: Array
    # The amplitude of each spatial frequency.
    spectrum: Array


class Probing:
    def __init__(self, halves: Halves, samples: Sequence[Tensors]) -> None:
        self._halves, self._threshold = halves, label_score(halves.spec)
        self._estimates = [self._estimate(layout, samples) for layout in halves.layouts]

    def __call__(self, crossing: Tensors, random: np.random.Generator) -> list[Array]:
        """Stand-ins for gradients: noise of the estimated covariance, as strong as the objects are near."""
        found = self._detect(crossing)
        maps = []
        for layout, estimate in zip(self._halves.layouts, self._estimates, strict=True):
            noise = _noise(layout.map_shape, estimate.spectrum, random)
            maps.append(mix(estimate.channel_root, noise) * np.sqrt(self._presence(found, layout)))
        return maps

    def _detect(self, crossing: Tensors) -> Detections:
        return self._halves.detect(crossing, NEGLIGIBLE_PART * self._threshold)

    def _estimate(self, layout: Layout, samples: Sequence[Tensors]) -> _Estimate:
        channels, rows, columns = layout.map_shape
        cells = np.hstack([layout.to_map(s[layout.tensor.name]).reshape(channels, -1) for s in samples])
        variances, basis = np.linalg.eigh(np.atleast_2d(np.cov(cells)))
        size = _NUDGE * (float(np.sqrt(variances.mean())) or 1.0)
        strong, weak = basis[:, -_MOST_DIRECTIONS:], basis[:, :-_MOST_DIRECTIONS]
        shared_runs = _SHARED_RUNS if weak.size else 0
        radii = np.hypot(np.fft.fftfreq(rows)[:, None], np.fft.rfftfreq(columns))
        bands = [np.exp(-np.square((radii - centre) / _BAND_WIDTH) / 2) for centre in _BAND_CENTRES]

        def probe(index: int) -> list[Array]:
            random = np.random.default_rng(index)
            signs = random.choice([-1, 1], (rows, columns))
            nudges = itertools.chain(
                (direction[:, None, None] * signs for direction in strong.T),
                (mix(weak, random.normal(size=(weak.shape[1], rows, columns))) for _ in range(shared_runs)),
                (_noise(layout.map_shape, band, random) for band in bands for _ in range(_RUNS_A_BAND)),
            )
            responses = self._responses(samples[index], layout, (size * nudge for nudge in nudges)) / size
            return np.split(responses, np.cumsum([strong.shape[1], shared_runs]))

        probes = self._halves.workers.each("Probing what the detections depend on", probe, samples)
        by_direction, by_weak, by_band = (np.hstack(parts) for parts in zip(*probes, strict=True))
        powers, axes = np.linalg.eigh(by_direction @ by_direction.T)
        weak_power = np.square(by_weak).sum() / max(shared_runs * weak.shape[1], 1)
        root = np.hstack([strong @ axes * np.sqrt(np.maximum(powers, 0)), weak * np.sqrt(weak_power)])
        band_powers = np.square(by_band).sum(axis=1).reshape(len(bands), -1).sum(axis=1)
        return _Estimate(root.astype(np.float32), np.sqrt(np.interp(radii, _BAND_CENTRES, band_powers)))

    def _responses(self, crossing: Tensors, layout: Layout, nudges: Iterable[Array]) -> Array:
        """A row for each nudge, with the weighted changes of all scores and box edges."""
        before, name = self._detect(crossing), layout.tensor.name
        of_scores, of_boxes = stakes(before.boxes, before.scores, before.class_ids, self._threshold)
        rows = []
        for nudge in nudges:
            rows.append(change := np.zeros((len(before), 5)))
            if len(before) and len(
                after := self._detect({**crossing, name: crossing[name] + layout.from_map(nudge)})
            ):
                ious = box_ious(before.boxes, after.boxes) * (before.class_ids[:, None] == after.class_ids)
                same = after[ious.argmax(axis=1)]
                change[:, 0] = (same.scores - before.scores) * of_scores
                change[:, 1:] = (same.boxes - before.boxes) * of_boxes
                change[ious.max(axis=1) < _SAME_BOX_IOU] = 0
        changes = np.array(rows)
        if not len(before):
            return changes[:, :, 0]
        # Where NMS has chosen a neighbour, the box jumps by far more than any gradient would move it.
        sizes = np.linalg.norm(changes, axis=2, keepdims=True)
        changes *= sizes <= 4 * np.quantile(sizes, 0.8, axis=0)
        energies = np.square(changes).sum(axis=(0, 2)) / np.maximum(np.square(of_scores), 1e-12)
        tempered: Array = changes / np.maximum(energies, 1e-30)[:, None] ** (_TEMPERING / 2)
        return tempered.reshape(len(rows), -1)

    def _presence(self, found: Detections, layout: Layout) -> Array:
        """A bump on each object, the higher the smaller it is. A sequence has no places, and stays flat."""
        _, rows, columns = layout.map_shape
        if rows == 1:
            return np.ones((rows, columns), np.float32)
        boxes = found.boxes * np.tile(np.array([columns, rows]) / self._halves.spec.input.fixed_size, 2)
        centres, spreads = (boxes[:, :2] + boxes[:, 2:]) / 2, np.abs(boxes[:, 2:] - boxes[:, :2]) / 2.5 + 1.5
        across, down = (
            np.exp(-np.square((np.arange(count) + 0.5 - centres[:, [axis]]) / spreads[:, [axis]]) / 2)
            for axis, count in enumerate((columns, rows))
        )
        weights, _ = stakes(found.boxes, found.scores, found.class_ids, self._threshold)
        heights = np.square(weights) / spreads.prod(axis=1) ** 1.25
        presence: Array = ((down.T * heights) @ across).astype(np.float32)
        return presence


def _noise(shape: tuple[int, int, int], spectrum: Array, random: np.random.Generator) -> Array:
    white = np.fft.rfft2(random.standard_normal(shape, np.float32))
    noise: Array = np.fft.irfft2(white * spectrum, shape[1:]).astype(np.float32)
    return noise / (float(np.sqrt(np.square(noise).mean())) or 1.0)
