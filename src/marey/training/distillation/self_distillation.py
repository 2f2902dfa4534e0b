"""A recipe for a CPU: a transformer labels photos, then learns to match those labels on pruned, degraded images."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from marey.training.augmentation import TrainingSample
from marey.training.distillation.archives import ImageRecord
from marey.training.distillation.batches import PhotoSet, concatenate_batches
from marey.training.distillation.gpu_augmentation import augment_images, fill_padding
from marey.training.distillation.recipes import RECIPES
from marey.training.distillation.render_buffer import RenderBuffer
from marey.training.distillation.render_worker import generate_chunks
from marey.training.distillation.teacher import QUICK_LABELLING, update_pseudo_labels
from marey.training.trainer import Trainer, TrainingBudget
from marey.vision.pose_transformer import PoseTransformer

_RECIPE = replace(RECIPES["horse"], occluder_fraction=0.6)
_RENDERS_PER_BATCH, _PHOTOS_PER_BATCH, _NEGATIVES_PER_BATCH = 16, 14, 2
_RENDER_CAPACITY, _INITIAL_CHUNK_COUNT = 3000, 30
_PRUNING_RAMP_STEPS = 60  # the scorers are random at first, so pruning sets in gradually


class _ResizingNetwork(nn.Module):
    """Runs `network` on the recipe's crops, resized to its own input. Both have the same heatmap cells."""

    def __init__(self, network: PoseTransformer, input_size: tuple[int, int]) -> None:
        super().__init__()
        self.network, self._input_size = network, input_size

    def compute_logits(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.network.compute_logits(F.interpolate(images, self._input_size[::-1], mode="bilinear"))


def label_photos(teacher: PoseTransformer, input_size: tuple[int, int], records: Sequence[ImageRecord]) -> PhotoSet:
    photos = PhotoSet([record for record in records if record.kind != "background"], _RECIPE)
    update_pseudo_labels(_ResizingNetwork(teacher, input_size), photos, QUICK_LABELLING)
    return photos


def train_pruned_network(
    network: PoseTransformer,
    trainer: Trainer,
    input_size: tuple[int, int],
    photos: PhotoSet,
    records: Sequence[ImageRecord],
    step_count: int,
) -> Iterator[Tensor]:
    """Run `trainer`, which optimizes `network`, and yield each step's losses."""
    final_fractions, renders = dict(network.kept_fractions), RenderBuffer(_RECIPE, _RENDER_CAPACITY)
    chunks = generate_chunks(_RECIPE, records, trainer.step)

    def draw_batch(_: int) -> list[TrainingSample]:
        for chunk in islice(chunks, 1 if renders.total_count else _INITIAL_CHUNK_COUNT):
            renders.add_chunk({name: torch.from_numpy(values) for name, values in chunk.items()})
        return _draw_samples(photos, renders, input_size)

    def update_fractions() -> None:
        ramp = min(trainer.step / _PRUNING_RAMP_STEPS, 1)
        network.kept_fractions = {index: fraction**ramp for index, fraction in final_fractions.items()}

    update_fractions()
    for losses in trainer.run(TrainingBudget(step_count), draw_batch):
        update_fractions()
        yield losses
    network.kept_fractions = final_fractions


def _draw_samples(photos: PhotoSet, renders: RenderBuffer, input_size: tuple[int, int]) -> list[TrainingSample]:
    rendered, parts = renders.draw(_RENDERS_PER_BATCH)
    real, negatives = photos.draw_pseudo_labelled(_PHOTOS_PER_BATCH), photos.draw_negatives(_NEGATIVES_PER_BATCH)
    real.images = fill_padding(real.images, negatives.images)
    batch = concatenate_batches([rendered, real, negatives])
    images = F.interpolate(augment_images(batch, photos, _RENDERS_PER_BATCH), input_size[::-1], mode="bilinear")
    xy = (batch.xy + 0.5) * input_size[0] / _RECIPE.input_size[0] - 0.5
    pixel_parts = F.interpolate(parts[:, None].byte(), input_size[::-1])[:, 0].cpu().numpy()
    columns = (values.cpu().numpy() for values in (images.round().byte().permute(0, 2, 3, 1), xy, batch.weight))
    return [
        TrainingSample(image, points, weights, _RECIPE.label_sd_cells, pixel_parts[row] if row < len(parts) else None)
        for row, (image, points, weights) in enumerate(zip(*columns, strict=True))
    ]
