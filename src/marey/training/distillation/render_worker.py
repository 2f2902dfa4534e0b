"""A worker process that writes rendered horses to files for the training process. It does not import PyTorch."""

import multiprocessing
import os
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from marey.core.arrays import Image
from marey.species import load_species
from marey.training.augmentation import apply_photometric_augmentation
from marey.training.distillation.archives import ImageRecord, read_archive
from marey.training.distillation.recipes import DistillationRecipe
from marey.training.horse_dataset import RenderSampler

CHUNK_SIZE = 10
_SEED_STREAM = 2  # keeps the seeds apart from those of `marey simulate`
_AUGMENTED_FRACTION = 0.3  # most degradation is applied on the GPU


def render_chunks(recipe: DistillationRecipe, archive_path: Path, output_directory: Path, seed: int) -> None:
    """Write `.npz` files of `CHUNK_SIZE` renders to `output_directory` until this process or its parent ends."""
    if hasattr(os, "nice"):
        os.nice(10)
    cv2.setNumThreads(1)
    parent, chunks = multiprocessing.parent_process(), generate_chunks(recipe, read_archive(archive_path), seed)
    for index, chunk in enumerate(takewhile(lambda _: parent and parent.is_alive(), chunks)):
        partial_path = output_directory / f"{seed}-{index}.partial"
        with partial_path.open("wb") as file:
            np.savez(file, allow_pickle=False, **chunk)
        partial_path.rename(partial_path.with_suffix(".npz"))


def generate_chunks(recipe: DistillationRecipe, records: Sequence[ImageRecord], seed: int) -> Iterator[dict[str, Any]]:
    """Yield the images, keypoints and body parts of `CHUNK_SIZE` renders at a time, without end."""
    backgrounds = [record for record in records if record.kind in ("negative", "background")]

    def draw_background(size: tuple[int, int], rng: np.random.Generator) -> Image:
        image = backgrounds[rng.integers(len(backgrounds))].decode_image()[:, :: rng.choice([-1, 1])]
        height, width = (np.array(image.shape[:2]) * rng.uniform(0.5, 1, 2)).astype(int)
        top, left = rng.integers(image.shape[0] - height + 1), rng.integers(image.shape[1] - width + 1)
        return np.asarray(cv2.resize(np.ascontiguousarray(image[top : top + height, left : left + width]), size))

    rng = np.random.default_rng([_SEED_STREAM, seed])
    samples = RenderSampler(load_species(recipe.name), recipe.crop_margin, draw_background).generate(
        recipe.input_size, rng
    )
    while chunk := list(islice(samples, CHUNK_SIZE)):
        images = [
            apply_photometric_augmentation(sample.image, rng) if rng.random() < _AUGMENTED_FRACTION else sample.image
            for sample in chunk
        ]
        yield {
            "images": np.stack(images),
            "xy": np.stack([sample.xy for sample in chunk]).astype(np.float32),
            "parts": np.stack([sample.parts[1::2, 1::2] for sample in chunk]),
        }
