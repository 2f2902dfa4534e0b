"""A ring buffer of fresh renders on the GPU, filled by worker processes."""

import multiprocessing
import tempfile
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from marey.simulation.render.horse_mesh import PARTS
from marey.training.distillation.batches import (
    DEVICE,
    AffineCrops,
    TrainingBatch,
    draw_bernoulli,
    draw_normal,
    get_constant,
    get_mirror_index,
)
from marey.training.distillation.recipes import DistillationRecipe
from marey.training.distillation.render_worker import CHUNK_SIZE, render_chunks

_PART_STRIDE_PX = 8
_MAX_CHUNKS_PER_REFRESH = 24


class RenderBuffer:
    def __init__(self, recipe: DistillationRecipe, capacity: int) -> None:
        width, height = recipe.input_size
        self.total_count = 0
        self._recipe, self._capacity = recipe, capacity // CHUNK_SIZE * CHUNK_SIZE
        self._arrays = {
            "images": torch.empty(capacity, height, width, 3, dtype=torch.uint8, device=DEVICE),
            "parts": torch.empty(capacity, height // 2, width // 2, dtype=torch.uint8, device=DEVICE),
            "xy": torch.empty(capacity, len(recipe.keypoints), 2, device=DEVICE),
        }

    def add_chunk(self, chunk: Mapping[str, Tensor]) -> None:
        start = self.total_count % self._capacity
        for name, values in chunk.items():
            self._arrays[name][start : start + CHUNK_SIZE].copy_(values, non_blocking=True)
        self.total_count += CHUNK_SIZE

    def draw(self, count: int) -> tuple[TrainingBatch, Tensor]:
        """Return a batch, and its body part labels at stride 8."""
        recipe, size = self._recipe, self._recipe.input_size
        rows = torch.randint(min(self.total_count, self._capacity), (count,), device=DEVICE)
        crops = AffineCrops.from_extent(
            centre=get_constant(size) * (0.5 + draw_normal(0.015, count, 2)),
            extent=get_constant(size) * draw_normal(0.05, count, 1).exp(),
            angle=draw_normal(0.05, count),
            is_mirrored=draw_bernoulli(0.5, count),
            aspect_scale=draw_normal(0.05, count).exp(),
        )
        images, parts, xy = (values[rows] for values in self._arrays.values())
        weight = get_constant(tuple(recipe.keypoint_weights)).expand(count, -1)
        batch = TrainingBatch(
            images=crops.sample(images.permute(0, 3, 1, 2), size, padding_mode="border"),
            mask=crops.sample(parts[:, None] > 0, size, 0.5),
            xy=crops.swap_sides(crops.map_to_input(xy, size), recipe.keypoints),
            weight=weight,
            label_sd_cells=torch.full_like(weight, 0.8),
            is_approximate=torch.zeros_like(crops.is_mirrored),
        )
        part_size = size[0] // _PART_STRIDE_PX, size[1] // _PART_STRIDE_PX
        labels = crops.sample(parts[:, None], part_size, 0.5, mode="nearest", padding_mode="border")[:, 0].long()
        return batch, torch.where(crops.is_mirrored[:, None, None], get_mirror_index(PARTS)[labels], labels)


class WorkerRenderBuffer(RenderBuffer):
    """A buffer that reads the chunks which worker processes write to `directory`."""

    def __init__(self, recipe: DistillationRecipe, capacity: int, directory: Path) -> None:
        super().__init__(recipe, capacity)
        self._directory, self._reader = directory, ThreadPoolExecutor(1)
        self._pending = self._reader.submit(self._read_chunks)

    def refresh(self) -> None:
        """Take in the chunks that have been read, without waiting for more."""
        if not self._pending.done():
            return
        for chunk in self._pending.result():
            self.add_chunk(chunk)
        self._pending = self._reader.submit(self._read_chunks)

    def wait_for(self, count: int) -> None:
        """Block until `count` renders have arrived."""
        while self.total_count < count:
            if not multiprocessing.active_children():
                raise RuntimeError("Every render process has exited; its traceback is printed above.")
            time.sleep(0.05)
            self.refresh()

    def close(self) -> None:
        self._reader.shutdown()

    def _read_chunks(self) -> list[dict[str, Tensor]]:
        chunks = []
        for path in islice(self._directory.glob("*.npz"), _MAX_CHUNKS_PER_REFRESH):
            with np.load(path) as arrays:
                chunk = {name: torch.from_numpy(arrays[name]) for name in arrays}
            chunks.append({name: t.pin_memory() for name, t in chunk.items()} if DEVICE.type == "cuda" else chunk)
            path.unlink()
        return chunks


@contextmanager
def start_rendering(
    recipe: DistillationRecipe, archive_path: Path, capacity: int, worker_count: int
) -> Iterator[WorkerRenderBuffer]:
    """Run `worker_count` render processes for the duration of the context."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as name:
        workers = [
            context.Process(target=render_chunks, args=(recipe, archive_path, Path(name), seed), daemon=True)
            for seed in range(worker_count)
        ]
        for worker in workers:
            worker.start()
        buffer = WorkerRenderBuffer(recipe, capacity, Path(name))
        try:
            yield buffer
        finally:
            buffer.close()
            for worker in workers:
                worker.terminate()
                worker.join()
