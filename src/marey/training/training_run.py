"""Training presets, and the run that trains, exports and verifies a pose network."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from marey.formats.weights.network_store import load_network
from marey.training import hrnet
from marey.training.augmentation import CropSampler
from marey.training.keypoint_dataset import InputPlan, TrainingExample, plan_network_input
from marey.training.optimizers import build_fine_tuning_config
from marey.training.trainer import CHECKPOINT_FILE_NAME, OptimizationConfig, Trainer, TrainingBudget
from marey.training.weight_transfer import GRAPH_FILE_NAME, export_network, load_pretrained_weights
from marey.vision.image_crop import RgbImage
from marey.vision.model_card import Card, Weights
from marey.vision.pose_network import create_decoder
from marey.vision.pose_transformer import normalize_images

_DEFAULT_BUDGET, _BATCH_SIZE = TrainingBudget(steps=3000, seconds=8 * 60), 8
_SAME_SPECIES_RATE_SCALE = 0.4  # for a network that was trained on the same keypoints
_MIN_CONFIDENCE = 0.2
_LICENCE = "the labels' owner's to choose"


@dataclass(frozen=True, eq=False)
class TrainingConfig:
    """The network, data and schedule of one training run."""

    optimization: OptimizationConfig
    examples: Sequence[TrainingExample]
    plan: InputPlan
    card: Card
    batch_size: int
    budget: TrainingBudget


def configure_fast_preset(
    examples: Sequence[TrainingExample], names: Sequence[str], start: str | Path | None, size: int | None
) -> TrainingConfig:
    pretrained = load_pretrained_weights(start)
    base_card = pretrained.card if pretrained.has_most_keypoints(names) else None
    if base_card:
        examples, names = pretrained.add_pseudo_labels(examples, names), pretrained.merge_keypoint_names(names)
    else:
        pretrained = pretrained.disable_pruning()
    plan = plan_network_input(examples, names, pretrained.input_multiple_px, size)
    architecture = None if pretrained.backbone else "pose_cnn"
    card = _build_card(
        examples, names, plan, decoding="distribution", backbone=pretrained.backbone, architecture=architecture
    )
    if base_card and not base_card.framing.smallest:  # it is made for scenes with bystanders, and for any distance
        plan = replace(plan, framing=base_card.framing, input=plan.input if size else base_card.input)
        card = base_card.model_copy(
            update={"keypoints": tuple(names), "input": plan.input, "licence": _LICENCE, "exact": True}
        )
    optimization = build_fine_tuning_config(
        pretrained.build_network(names, plan.input.size), _SAME_SPECIES_RATE_SCALE if base_card else 1
    )
    return TrainingConfig(optimization, examples, plan, card, _BATCH_SIZE, _DEFAULT_BUDGET)


def configure_hrnet_preset(
    examples: Sequence[TrainingExample], names: Sequence[str], start: str | Path | None, size: int | None
) -> TrainingConfig:
    plan = plan_network_input(examples, names, hrnet.STRIDE, size or hrnet.INPUT_SIDE_PX)
    optimization = hrnet.build_hrnet_config(len(names), Path(start) if start else None)
    budget = TrainingBudget(steps=math.ceil(hrnet.EPOCH_COUNT * len(examples) / hrnet.BATCH_SIZE))
    card = _build_card(examples, names, plan, decoding="heatmap")
    return TrainingConfig(optimization, examples, plan, card, min(hrnet.BATCH_SIZE, max(len(examples), 2)), budget)


PRESETS: dict[
    str, Callable[[Sequence[TrainingExample], Sequence[str], str | Path | None, int | None], TrainingConfig]
] = {
    "fast": configure_fast_preset,
    "hrnet": configure_hrnet_preset,
}


def _build_card(
    examples: Sequence[TrainingExample], names: Sequence[str], plan: InputPlan, **card_fields: object
) -> Card:
    labelled = np.mean([np.isfinite(example.xy[:, 0]).mean() for example in examples])
    common = {
        "name": "",
        "licence": _LICENCE,
        "keypoints": names,
        "model": Weights(file=GRAPH_FILE_NAME),
        "exact": True,
    }
    search = {
        "least_confidence": round(_MIN_CONFIDENCE * labelled, 2),
        "alone": not any(len(e.other_instances_xy) for e in examples),
    }
    return Card.model_validate(common | search | {"input": plan.input, "framing": plan.framing} | card_fields)


_EXPORT_CHECK_IMAGE_COUNT, _EXPORT_CHECK_MIN_CONFIDENCE = 4, 0.5


@dataclass(frozen=True)
class TrainingRunResult:
    steps: int
    seconds: float
    resumed_at: int
    losses: list[float]
    """Of each step since the last start."""
    export_difference_px: float
    """The largest distance between a clear point of the written network and of PyTorch's, in a few images."""


def run_training(
    config: TrainingConfig, directory: Path, job: str, seed: int, progress_callback: Callable[[float], None]
) -> TrainingRunResult:
    """Train and export the network of `config`. `progress_callback` receives the completed fraction."""
    trainer, sampler = (
        Trainer(config.optimization, directory / CHECKPOINT_FILE_NAME, job),
        CropSampler(config.examples, config.plan),
    )
    first, losses = trainer.step, []
    for batch in trainer.run(
        config.budget, lambda step: sampler.draw_batch(config.batch_size, np.random.default_rng([seed, step]))
    ):
        losses.append(float(batch.mean()))
        progress_callback(trainer.get_progress(config.budget))
    export_network(config.optimization.network, config.card, directory)
    return TrainingRunResult(
        trainer.step, trainer.seconds, first, losses, _measure_export_difference(config, sampler, directory)
    )


def _measure_export_difference(config: TrainingConfig, sampler: CropSampler, directory: Path) -> float:
    written, decode, network = (
        load_network(directory),
        create_decoder(config.card),
        config.optimization.network.cpu().eval(),
    )
    size, distances = config.card.input.size, []
    for example in config.examples[:_EXPORT_CHECK_IMAGE_COUNT]:
        crop = sampler.get_tracking_crop(example)
        image = RgbImage(example.read()).sample(crop.compute_image_from_input(size), size)
        with torch.inference_mode():
            xy, confidence = decode(network(normalize_images(torch.from_numpy(image[None]))).numpy())
        is_confident = confidence >= min(_EXPORT_CHECK_MIN_CONFIDENCE, confidence.max())
        distances += list(
            np.linalg.norm(written.predict_keypoints(image)[0] - xy, axis=1)[is_confident] * crop.width / size[0]
        )
    return float(max(distances))
