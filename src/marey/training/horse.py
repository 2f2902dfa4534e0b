"""The recipe of the shipped horse network: `python -m marey.training.horse PHOTOS --out DIR`, with its data sets."""

from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer
from safetensors.torch import load_file

from marey.core.name_matching import get_mirror_indices
from marey.formats.weights.network_store import fetch_backbone, read_built_in_cards
from marey.simulation.render.horse_mesh import PARTS
from marey.species import load_species
from marey.training.augmentation import ABSENT_COORDINATE, TrainingSample, apply_photometric_augmentation
from marey.training.distillation import archives
from marey.training.distillation.self_distillation import label_photos, train_pruned_network
from marey.training.horse_dataset import PHOTO_POINTS, PhotoSampler, RenderedSample, RenderSampler, read_photos
from marey.training.optimizers import build_fine_tuning_config
from marey.training.script_utils import run_script
from marey.training.trainer import CHECKPOINT_FILE_NAME, Trainer, TrainingBudget, select_device
from marey.training.weight_transfer import export_network, load_pretrained_weights
from marey.vision.pose_transformer import PoseTransformer

_RENDERS_PER_BATCH, _PHOTOS_PER_BATCH = 20, 4  # in a batch
_SMALL_INPUT, _SMALL_INPUT_FRACTION = (224, 182), 0.55  # the first steps are cheaper on smaller images
_BLOCK_COUNT, _SHUFFLE_BUFFER_SIZE = 10, 600
_LABEL_SD_CELLS = 0.85
_STUDENT_RATE_SCALE, _LOG_INTERVAL_STEPS = 0.45, 50
_MAX_UNLABELLED_COUNT = 500  # for each directory
_LOWER_LIMB = ("carpus", "hock", "fetlock", "hoof")  # short bones turn small errors into large angles
_TRAINING_STREAM = 1  # keeps the seeds apart from those of `marey simulate`


def train_horse(
    photos: Annotated[Path, typer.Argument(help="The labelled YOLO set, with train/ and valid/.")],
    coco: Annotated[Path, typer.Option(help=f"The directory with images/ and {archives.COCO_ANNOTATIONS}.")],
    unlabelled: Annotated[list[Path], typer.Option(help="A directory of photos of horses. Repeatable.")],
    negative: Annotated[list[Path], typer.Option(help="A directory of photos without horses. Repeatable.")],
    out: Annotated[Path, typer.Option(help="For the checkpoints and the network. Run again to resume.")],
    exclude: Annotated[Path | None, typer.Option(help="A list of the SHA-256 hashes of photos to leave out.")] = None,
    teacher_steps: int = 3600,
    student_steps: int = 900,
    seed: int = 0,
) -> None:
    """Train a network that computes every patch, then prune it while it learns from the photos that it labels."""
    card, archive_path, teacher_directory = read_built_in_cards()["horse"], out / archives.ARCHIVE_NAME, out / "teacher"
    if not archive_path.exists():
        excluded = archives.read_excluded_hashes(exclude)
        horses = archives.read_horse_records(photos, unlabelled, coco, excluded, _MAX_UNLABELLED_COUNT)
        archives.write_archive(archive_path, chain(horses, archives.read_negatives(negative, excluded)))
    train_teacher(photos / "train", teacher_directory, teacher_steps, seed)
    torch.manual_seed(seed)
    records, start = archives.read_archive(archive_path), load_pretrained_weights(teacher_directory)
    assert start.backbone and card.backbone
    teacher = PoseTransformer.from_weights(start.weights, start.backbone)
    student = PoseTransformer(len(card.keypoints), len(PARTS), card.backbone.blocks, card.backbone.pruning)
    student.load_state_dict(teacher.state_dict(), strict=False)
    labelled_photos = label_photos(teacher.to(select_device()), card.input.size, records)
    trainer = Trainer(build_fine_tuning_config(student, _STUDENT_RATE_SCALE, 30), out / CHECKPOINT_FILE_NAME)
    _log_losses(
        trainer, train_pruned_network(student, trainer, card.input.size, labelled_photos, records, student_steps)
    )
    export_network(student, card, out)


def train_teacher(photos: Path, output_directory: Path, step_count: int, seed: int = 0) -> None:
    """Train the network without pruning, on the YOLO directory `photos` and on fresh renders."""
    card, species = read_built_in_cards()["horse"], load_species("horse")
    assert card.backbone
    card = card.model_copy(update={"backbone": card.backbone.model_copy(update={"pruning": ()})})
    names = list(dict.fromkeys([*species.landmarks, *PHOTO_POINTS]))
    torch.manual_seed(seed)
    network = PoseTransformer(len(names), len(PARTS), _BLOCK_COUNT)
    network.load_state_dict(load_file(fetch_backbone(card)), strict=False)
    trainer = Trainer(build_fine_tuning_config(network, warm_up_steps=40), output_directory / CHECKPOINT_FILE_NAME)
    real = PhotoSampler(read_photos(photos, PHOTO_POINTS, names), names)
    renders = RenderSampler(species, card.framing.margin, real.draw_background)
    rng = np.random.default_rng([_TRAINING_STREAM, seed, trainer.step])
    streams = {
        size: _shuffle_samples(_build_samples(renders.generate(size, rng), names, rng), rng)
        for size in (_SMALL_INPUT, card.input.size)
    }

    def draw_batch(step: int) -> list[TrainingSample]:
        size = _SMALL_INPUT if step < _SMALL_INPUT_FRACTION * step_count else card.input.size
        return [next(streams[size]) for _ in range(_RENDERS_PER_BATCH)] + [
            real.draw_sample(size, rng) for _ in range(_PHOTOS_PER_BATCH)
        ]

    _log_losses(trainer, trainer.run(TrainingBudget(step_count), draw_batch))
    export_network(network, card, output_directory)


def _log_losses(trainer: Trainer, steps: Iterator[torch.Tensor]) -> None:
    """Run `steps` to their end, and print the mean loss at intervals."""
    while losses := [float(step.mean()) for step in islice(steps, _LOG_INTERVAL_STEPS)]:
        typer.echo(f"Step {trainer.step}, {trainer.seconds / 60:.1f} min: loss {np.mean(losses):.3f}")


def _build_samples(
    renders: Iterator[RenderedSample], names: list[str], rng: np.random.Generator
) -> Iterator[TrainingSample]:
    """Yield each render and its mirror image. The `names` after the species' landmarks have no label on a horse."""
    mirror, mirrored_parts = get_mirror_indices(names), get_mirror_indices(PARTS).astype(np.uint8)
    for render in renders:
        xy = np.full((len(names), 2), ABSENT_COORDINATE)
        weights = np.array([2.0 if name.endswith(_LOWER_LIMB) else 1.0 for name in names])
        xy[: len(render.xy)] = render.xy
        weights[len(render.xy) :] = (render.xy == ABSENT_COORDINATE).all()
        yield TrainingSample(
            apply_photometric_augmentation(render.image, rng), xy, weights, _LABEL_SD_CELLS, render.parts
        )
        image, xy = np.ascontiguousarray(render.image[:, ::-1]), xy[mirror] * [-1, 1] + [render.image.shape[1] - 1, 0]
        yield TrainingSample(
            apply_photometric_augmentation(image, rng),
            xy,
            weights,
            _LABEL_SD_CELLS,
            mirrored_parts[render.parts[:, ::-1]],
        )


def _shuffle_samples(samples: Iterator[TrainingSample], rng: np.random.Generator) -> Iterator[TrainingSample]:
    """Shuffle `samples` through a buffer, since consecutive renders show the same horse."""
    held: list[TrainingSample] = []
    for sample in samples:
        held.append(sample)
        if len(held) > _SHUFFLE_BUFFER_SIZE:
            yield held.pop(rng.integers(len(held)))


if __name__ == "__main__":
    run_script(train_horse)
