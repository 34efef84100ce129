"""Chooses a cut by trial fits, fits the codec there, and finds its levels."""

import functools
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import onnx_ir as ir

from splitwire_common.codecs.bitstream import Plane, PlaneCoder
from splitwire_common.errors import CutError, RuntimeUnavailableError, UsageError
from splitwire_common.files import MemoryStore
from splitwire_common.fit import MAX_STEP_INDEX, Findings, Level
from splitwire_common.progress import Progress
from splitwire_common.spec import ModelSpec
from splitwire_common.tensors import Array, Tensors
from splitwire_splitter.calibration import ladder
from splitwire_splitter.calibration.candidates import candidate_cuts
from splitwire_splitter.calibration.examples import Examples
from splitwire_splitter.calibration.gradients import Gradients
from splitwire_splitter.calibration.halves import Halves, layouts_of
from splitwire_splitter.calibration.held_out import HeldOut
from splitwire_splitter.calibration.lossy import Sensitivity, TensorCodec, fit_codecs
from splitwire_splitter.calibration.probing import Probing
from splitwire_splitter.calibration.result import Calibration
from splitwire_splitter.calibration.tables import fit_tables
from splitwire_splitter.calibration.views import CalibrationFrames, View, read_calibration_frames
from splitwire_splitter.graph.cuts import Cut
from splitwire_splitter.memory import release_freed_memory
from splitwire_splitter.parity import run_whole
from splitwire_splitter.prepare import PreparedModel
from splitwire_splitter.whole import store_whole

logger = logging.getLogger(__name__)

LEVEL_AGREEMENTS = (70.0, 80.0, 87.0, 93.0, 97.0)
# The default is promised 90. It aims higher, since a few dozen frames tell agreement only to a point or two.
_DEFAULT_LEVEL, _PROMISED_AGREEMENT = 4, 90.0
_TRIAL_AGREEMENT, _TRIAL_VIEWS = 85.0, 64
# The features and gradients of the fitting views, in half precision, and the features of the held-out ones.
_FITTING_BYTES, _HELD_OUT_BYTES = 1_200_000_000, 800_000_000
_FEWEST_VIEWS, _MOST_PROBED = 16, 32
# Where the search for the levels starts: about agreement 85 for most detectors.
_FIRST_BYTES_A_PIXEL = 0.03
# The components that are dropped hold this part of the non-zero values at the finest level.
_DROPPED_PART, _COMPONENTS_MULTIPLE = 0.005, 16
_TABLE_VALUES = 40_000_000


@dataclass(frozen=True)
class _Draft:
    """A fitted transform, with a sample of its planes on the fitting views."""

    codecs: list[TensorCodec]
    planes: list[list[Plane]]
    sensitivity: Literal["gradients", "forward"]

    def coder(self, step_indices: Sequence[int]) -> tuple[bytes, PlaneCoder]:
        tables = fit_tables(self.planes, step_indices)
        return tables, PlaneCoder(tables, [plane.coefficients.shape for plane in self.planes[0]])


def calibrate_on(
    source: Path, prepared: PreparedModel, cuts: Sequence[Cut], progress: Progress
) -> Calibration:
    """With the folder or video bound, a Calibrator."""
    if prepared.spec.head is None:
        raise UsageError("a codec is fitted to a model's detections, and this spec has no head to give any")
    store, model = MemoryStore(), prepared.model
    spec = prepared.settled_spec(run_whole(store_whole(prepared, store), prepared.spec.input, store))
    candidates = candidate_cuts(cuts, lambda cut: bool(layouts_of(model, cut, spec)))
    if not candidates:
        where = f"at {','.join(cuts[0].names)}" if len(cuts) == 1 else "at any cut within --max-edge-share"
        raise CutError(
            f"no feature map crosses {where}, and only those can be given a fitted codec. "
            "Cut between the network's layers, or leave out --calibrate."
        )
    frames = read_calibration_frames(source, spec.input, progress)
    return _calibrate(
        model, _choose_by_trial(model, candidates, spec, frames, progress), spec, frames, progress
    )


def _choose_by_trial(
    model: ir.Model, cuts: Sequence[Cut], spec: ModelSpec, frames: CalibrationFrames, progress: Progress
) -> Cut:
    """The cut that needs the fewest bytes for the same agreement."""
    if len(cuts) == 1:
        return cuts[0]
    costs = []
    for number, cut in enumerate(cuts, 1):
        report = functools.partial(_within, progress, f"Cut {number} of {len(cuts)}")
        with Halves(model, cut, spec, report) as halves:
            held_out = HeldOut(halves, _affordable([*frames.held_out, *frames.mirrored_held_out()], cut))
            draft = _draft(halves, frames.fitting_views(min(_TRIAL_VIEWS, _most_views(cut))))
            rungs = _climb(draft, spec, held_out, _TRIAL_AGREEMENT, _TRIAL_AGREEMENT)
        costs.append(ladder.bytes_at(rungs, _TRIAL_AGREEMENT))
        logger.info(
            "a trial at %s (%.0f%% on the edge) %s agreement %.0f",
            ",".join(cut.names),
            100 * cut.edge_share,
            f"needs {costs[-1]:,.0f} bytes for" if math.isfinite(costs[-1]) else "does not reach",
            _TRIAL_AGREEMENT,
        )
        del held_out, draft
        release_freed_memory()
    return cuts[int(np.argmin(costs))]


def _calibrate(
    model: ir.Model, cut: Cut, spec: ModelSpec, frames: CalibrationFrames, progress: Progress
) -> Calibration:
    with Halves(model, cut, spec, progress) as halves:
        measured = _affordable(frames.held_out, cut)
        held_out = HeldOut(halves, measured)
        draft = _draft(halves, frames.fitting_views(_most_views(cut)))
        # The mirror images halve the noise of the search, and the record is not what the search aimed at.
        searched = HeldOut(halves, _affordable([*measured, *frames.mirrored_held_out()], cut))
        rungs = _climb(draft, spec, searched, LEVEL_AGREEMENTS[0], LEVEL_AGREEMENTS[-1])
        steps = ladder.steps_for(rungs, LEVEL_AGREEMENTS)
        del searched
        progress("Fitting the tables", 0, 1)
        draft = _without_idle_components(draft, steps[-1])
        tables, coder = draft.coder(steps)
        levels = [
            held_out.level(draft.codecs, coder, s, f"Measuring level {n}") for n, s in enumerate(steps, 1)
        ]
        findings = Findings(
            levels=tuple(levels),
            default_level=_default_level(levels),
            uploads=held_out.uploads(),
            sensitivity=draft.sensitivity,
            fitted_frames=len(frames.fitting),
            held_out_frames=len(measured),
        )
    return Calibration(cut, tuple(draft.codecs), tables, findings)


def _draft(halves: Halves, views: Sequence[View]) -> _Draft:
    probed = views[: max(_FEWEST_VIEWS // 2, min(len(views) // 8, _MOST_PROBED))]
    samples = list(halves.workers.each("Running the top net", lambda i: halves.crossing(probed[i]), probed))
    sensitivity: Sensitivity
    try:
        sensitivity = Gradients(halves, samples[: _FEWEST_VIEWS // 2])
        examples = _collect(halves, views, sensitivity)
    except RuntimeUnavailableError as error:
        logger.info(
            "estimating sensitivity by forward runs alone, which is slower and costs bytes: %s", error
        )
        sensitivity = Probing(halves, samples)
        examples = _collect(halves, views, sensitivity)
    codecs = fit_codecs(examples, halves.workers.progress)
    count = min(len(views), max(_FEWEST_VIEWS, _TABLE_VALUES // halves.cut.value_count))
    planes = [[c.plane(e.features[i]) for c, e in zip(codecs, examples, strict=True)] for i in range(count)]
    return _Draft(codecs, planes, "gradients" if isinstance(sensitivity, Gradients) else "forward")


def _collect(halves: Halves, views: Sequence[View], sensitivity: Sensitivity) -> list[Examples]:
    def observe(index: int) -> tuple[Tensors, list[Array]]:
        crossing = halves.crossing(views[index])
        return crossing, sensitivity(crossing, np.random.default_rng(index))

    examples = [Examples(layout) for layout in halves.layouts]
    for crossing, maps in halves.workers.each("Measuring what the detections depend on", observe, views):
        for each, gradients in zip(examples, maps, strict=True):
            each.add(each.layout.to_map(crossing[each.layout.tensor.name]), gradients)
    return examples


def _climb(draft: _Draft, spec: ModelSpec, held_out: HeldOut, lowest: float, highest: float) -> list[Level]:
    start = _step_for_bytes(draft, _FIRST_BYTES_A_PIXEL * math.prod(spec.input.fixed_size))
    sample = _Draft(draft.codecs, draft.planes[:_TRIAL_VIEWS], draft.sensitivity)
    _, coder = sample.coder(sorted({max(start - 8, 0), start, min(start + 8, MAX_STEP_INDEX)}))
    return ladder.climb(
        lambda step: held_out.level(draft.codecs, coder, step, "Trying steps"), start, lowest, highest
    )


def _step_for_bytes(draft: _Draft, wanted_bytes: float) -> int:
    """Roughly: a value that is not quantised to zero costs some five bits."""
    sample = draft.planes[:_FEWEST_VIEWS]
    octaves = np.concatenate([_step_indices(plane).ravel() for planes in sample for plane in planes])
    part = min(wanted_bytes * 8 / 5 * len(sample) / len(octaves), 0.5)
    return int(np.clip(np.quantile(octaves, 1 - part), 0, MAX_STEP_INDEX))


def _step_indices(plane: Plane) -> Array:
    """For each coefficient, the step index up to which it survives quantising."""
    indices: Array = 8 * np.log2(np.abs(plane.coefficients, dtype=np.float32) / 0.6 + 1e-3)
    return indices - 4 * plane.coarseness.astype(np.float32)


def _without_idle_components(draft: _Draft, finest_step: int) -> _Draft:
    counts = []
    for planes in zip(*draft.planes[:_TRIAL_VIEWS], strict=True):
        survivors = np.sum(
            [(_step_indices(plane) >= finest_step).sum(axis=(1, 2)) for plane in planes], axis=0
        )
        needed = int(np.searchsorted(survivors.cumsum(), (1 - _DROPPED_PART) * survivors.sum())) + 1
        counts.append(needed + -needed % _COMPONENTS_MULTIPLE)
    return _Draft(
        [codec.keeping(count) for codec, count in zip(draft.codecs, counts, strict=True)],
        [
            [
                Plane(plane.coefficients[:count], plane.coarseness)
                for plane, count in zip(p, counts, strict=True)
            ]
            for p in draft.planes
        ],
        draft.sensitivity,
    )


def _default_level(levels: Sequence[Level]) -> int:
    for number in range(_DEFAULT_LEVEL, len(levels) + 1):
        if levels[number - 1].agreement >= _PROMISED_AGREEMENT:
            return number
    logger.warning(
        "even the finest level has an agreement of only %.0f on the held-out frames. "
        "Calibrate on more frames, cut elsewhere, or use --codec int8.",
        levels[-1].agreement,
    )
    return len(levels)


def _most_views(cut: Cut) -> int:
    return max(_FEWEST_VIEWS, _FITTING_BYTES // (4 * cut.value_count))


def _affordable(views: list[View], cut: Cut) -> list[View]:
    return views[: max(_FEWEST_VIEWS, _HELD_OUT_BYTES // 2 // cut.nbytes)]


def _within(progress: Progress, outer: str, task: str, done: int, total: int) -> None:
    progress(f"{outer}: {task[0].lower()}{task[1:]}", done, total)
