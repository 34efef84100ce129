"""Which sections and keys we translate, which cannot change a result, and a report of all others.

Darknet passes over what it does not know. Doing the same would run a different network without a sign.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from splitwire_common.errors import ModelError
from splitwire_common.schema import suggest
from splitwire_splitter.importers.darknet.activations import activations_for
from splitwire_splitter.importers.darknet.cfg import Section


@dataclass(frozen=True)
class _Keys:
    read: str = ""
    # For training, display or scheduling only.
    ignored: str = ""
    # Features that we lack, each with the value that switches it off.
    off: str = ""


_ANY_LAYER = _Keys(
    ignored="""burnin_update clip dont_update learning_rate onlyforward smooth stopbackward stream
        train_only_bn wait_stream""",
    off="dontload=0 dontloadscales=0",
)
_SECTIONS = {
    "net": _Keys(
        read="channels height letter_box width",
        ignored="""B1 B2 adam adversarial_lr angle aspect attention augment_speed
            badlabels_rejection_percentage batch blur burn_in center clip contrastive contrastive_color
            contrastive_jit_flip cutmix decay dynamic_minibatch ema_alpha eps equidistant_point exposure flip
            gamma gaussian_noise hue inputs label_smooth_eps learning_rate learning_rate_min loss_scale
            max_batches max_chart_loss max_crop max_ratio min_crop min_ratio mixup momentum mosaic
            mosaic_bound notruth num_sigmas_reject_badlabels optimized_memory policy power random resize_step
            saturation scale scales seq_scales sequential_subdivisions sgdr_cycle sgdr_mult
            show_receptive_field step steps subdivisions time_steps track try_fix_nan unsupervised
            use_cuda_graph weights_reject_freq workspace_size_limit_MB""",
    ),
    "activation": _Keys(read="activation"),
    "avgpool": _Keys(),
    "convolutional": _Keys(
        read="""activation batch_normalize cbn dilation filters groups pad padding size stride stride_x
            stride_y""",
        ignored="angle assisted_excitation dot grad_centr reverse",
        off="""antialiasing=0 bin_output=0 binary=0 coordconv=0 flipped=0 rotate=0 stretch=0 stretch_sway=0
            sway=0 xnor=0""",
    ),
    "dropout": _Keys(ignored="dropblock dropblock_size_abs dropblock_size_rel probability"),
    "empty": _Keys(),
    "maxpool": _Keys(
        read="padding size stride stride_x stride_y",
        ignored="out_channels",
        off="antialiasing=0 maxpool_depth=0 maxpool_zero_nonmax=0",
    ),
    "route": _Keys(read="group_id groups layers"),
    "sam": _Keys(read="activation from"),
    "scale_channels": _Keys(read="activation from scale_wh"),
    "shortcut": _Keys(
        read="activation from", off="alpha=1 beta=1 weights_normalization=none weights_type=none"
    ),
    "upsample": _Keys(read="scale stride"),
    "yolo": _Keys(
        read="anchors classes mask new_coords nms_kind num scale_x_y",
        # thresh and nms_threshold are OpenCV's additions; the spec's [nms] table does their job.
        ignored="""beta_nms cls_normalizer counters_per_class delta_normalizer dets_for_show dets_for_track
            embedding_layer focal_loss ignore_thresh iou_loss iou_normalizer iou_thresh iou_thresh_kind jitter
            label_smooth_eps map max max_delta nms_threshold obj_normalizer objectness_smooth random resize
            show_details sim_thresh thresh track_ciou_norm track_history_size truth_thresh uc_normalizer""",
    ),
}
_LAYER_KINDS = [kind for kind in _SECTIONS if kind != "net"]


def refuse_unsupported(sections: Sequence[Section]) -> None:
    problems = [
        f"\n  line {line}: {problem}"
        for index, section in enumerate(sections)
        for line, problem in _problems(section, is_layer=index > 0)
    ]
    if problems:
        raise ModelError(f"{sections[0].path} uses what splitwire cannot translate:{''.join(problems)}")


def _problems(section: Section, is_layer: bool) -> Iterator[tuple[int, str]]:
    if is_layer and section.kind not in _LAYER_KINDS:
        yield section.line, f"the layer [{section.kind:.40}]{suggest(section.kind.lower(), _LAYER_KINDS)}"
        return
    tables = [_SECTIONS[section.kind], *([_ANY_LAYER] if is_layer else [])]
    known = [key for table in tables for key in (*table.read.split(), *table.ignored.split())]
    off = dict(pair.split("=") for table in tables for pair in table.off.split())
    activations = activations_for(section.kind)
    for key, entry in section.entries.items():
        setting = f"{key:.40}={entry.text:.40} in [{section.kind}]"
        if key in off:
            if entry.text.removesuffix(".0") != off[key]:
                yield entry.line, f"{setting} (only {key}={off[key]} is supported)"
        elif key not in known:
            yield entry.line, f"{setting}{suggest(key.lower(), known)}"
        elif key == "activation" and entry.text not in activations:
            yield entry.line, f"{setting}{suggest(entry.text.lower(), activations)}"
