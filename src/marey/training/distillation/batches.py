"""Training batches on the GPU: random numbers, affine crops and the set of real images.

Nothing here copies from the host during a step, since each copy would synchronize with the GPU.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields
from functools import cache
from typing import get_args

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from marey.core.name_matching import get_mirror_indices
from marey.training.augmentation import ABSENT_COORDINATE
from marey.training.distillation.archives import ImageRecord, RecordKind
from marey.training.distillation.recipes import DistillationRecipe
from marey.training.trainer import select_device

DEVICE = select_device()


@dataclass
class TrainingBatch:
    images: Tensor
    """Samples × RGB × rows × columns, from 0 to 255."""
    mask: Tensor
    """Samples × 1 × rows × columns: 1 on the subject, where its outline is known."""
    xy: Tensor
    """In input pixels. A keypoint outside the image is to be called absent."""
    weight: Tensor
    label_sd_cells: Tensor
    is_approximate: Tensor
    """For each sample, whether its labels follow other definitions than the network's keypoints."""


@dataclass(frozen=True, eq=False)
class AffineCrops:
    """For each sample, the map `centre + matrix @ u` to source pixel edges, where u spans -1 to 1 over the crop."""

    centre: Tensor
    matrix: Tensor
    is_mirrored: Tensor

    @classmethod
    def from_extent(
        cls, centre: Tensor, extent: Tensor, angle: Tensor, is_mirrored: Tensor, aspect_scale: Tensor
    ) -> "AffineCrops":
        """`extent` is the crop's width and height after the source is stretched horizontally by `aspect_scale`."""
        ones = torch.ones_like(angle)
        rotation = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], dim=1).view(-1, 2, 2)
        half_extent = extent / 2 * torch.stack([1 - 2 * is_mirrored.float(), ones], dim=1)
        return cls(
            centre, rotation * half_extent[:, None] * torch.stack([1 / aspect_scale, ones], 1)[..., None], is_mirrored
        )

    def sample(self, images: Tensor, size: tuple[int, int], source_scale: float = 1, **options: str) -> Tensor:
        """Resample `images`, which are `source_scale` times the size of the source, to `size`."""
        half_size = get_constant((images.shape[3] / 2 / source_scale, images.shape[2] / 2 / source_scale))
        matrix, offset = (self.matrix / half_size[:, None])[:, None, None], (self.centre / half_size - 1)[:, None, None]
        x, y = ((torch.arange(length, device=DEVICE) + 0.5) * 2 / length - 1 for length in size)
        grid = matrix[..., 0] * x[:, None] + (matrix[..., 1] * y[:, None, None] + offset)
        return F.grid_sample(images.float(), grid, align_corners=False, **options)

    def map_to_input(self, xy: Tensor, size: tuple[int, int]) -> Tensor:
        a, b, c, d = self.matrix.flatten(1)[..., None].unbind(1)
        x, y = (xy + 0.5 - self.centre[:, None]).unbind(2)
        unit = torch.stack([d * x - b * y, a * y - c * x], dim=2) / (a * d - b * c)[..., None]
        return (unit + 1) * get_constant(size) / 2 - 0.5

    def map_from_input(self, xy: Tensor, size: tuple[int, int]) -> Tensor:
        unit = (xy + 0.5) * 2 / get_constant(size) - 1
        return (unit[:, :, None] * self.matrix[:, None]).sum(dim=3) + self.centre[:, None] - 0.5

    def swap_sides(self, values: Tensor, names: tuple[str, ...]) -> Tensor:
        """Exchange left and right along the second axis of `values`, in the mirrored samples."""
        is_mirrored = self.is_mirrored.view(-1, *[1] * (values.ndim - 1))
        return torch.where(is_mirrored, values[:, get_mirror_index(names)], values)


@cache
def get_constant(values: tuple) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=DEVICE)


@cache
def get_mirror_index(names: tuple[str, ...]) -> Tensor:
    return torch.tensor(get_mirror_indices(names), device=DEVICE)


def concatenate_batches(batches: list[TrainingBatch]) -> TrainingBatch:
    return TrainingBatch(
        *(torch.cat([getattr(batch, field.name) for batch in batches]) for field in fields(TrainingBatch))
    )


def draw_uniform(low: float, high: float, *shape: int) -> Tensor:
    return torch.empty(shape, device=DEVICE).uniform_(low, high)


def draw_normal(sd: float, *shape: int) -> Tensor:
    return torch.empty(shape, device=DEVICE).normal_(0, sd)


def draw_bernoulli(probability: float, *shape: int) -> Tensor:
    return torch.rand(shape, device=DEVICE) < probability


def draw_rows(values: Tensor, count: int) -> Tensor:
    """Draw `count` rows of `values` with replacement."""
    return values[torch.randint(len(values), (count,), device=DEVICE)]


_DISTANT_CROP_FRACTION, _CLOSE_CROP_FRACTION = (
    0.08,
    0.05,
)  # crops as a search meets the subject, rather than as tracking frames it


class PhotoSet:
    """Each image in the corner of a square canvas, whose fourth channel masks the subject."""

    def __init__(self, records: Sequence[ImageRecord], recipe: DistillationRecipe) -> None:
        self.recipe = recipe
        canvases = np.zeros((len(records), recipe.canvas_size_px, recipe.canvas_size_px, 4), np.uint8)
        with ThreadPoolExecutor(8) as pool:
            boxes = list(pool.map(_fill_canvas, records, canvases))
        missing = [np.nan, np.nan]
        labels = [[record.points.get(name, missing) for name in recipe.keypoints] for record in records]
        self.canvases = torch.from_numpy(canvases).to(DEVICE).permute(0, 3, 1, 2)
        self.boxes = torch.tensor(boxes, dtype=torch.float32, device=DEVICE) + 0.5
        self.labels = torch.tensor(labels, dtype=torch.float32, device=DEVICE)
        self.aspect_scale = torch.tensor([record.aspect_scale for record in records], device=DEVICE)
        kinds = np.array([record.kind for record in records])
        self.rows = {kind: torch.from_numpy(np.flatnonzero(kinds == kind)).to(DEVICE) for kind in get_args(RecordKind)}
        self.pseudo_rows = self.rows["labelled"][:0]
        self.pseudo_xy, self.pseudo_confidence = torch.zeros_like(self.labels), torch.zeros_like(self.labels[..., 0])
        self.person_rows = self.rows["occluder" if len(self.rows["occluder"]) else "labelled"]
        """The images whose masks cut out a person."""

    def fit_extent(self, boxes: Tensor, aspect_scale: Tensor) -> Tensor:
        """Return the smallest extents of the input's aspect ratio that hold the stretched `boxes`."""
        extent = (boxes[:, 1] - boxes[:, 0]) * torch.stack([aspect_scale, torch.ones_like(aspect_scale)], dim=1)
        input_size = get_constant(self.recipe.input_size)
        return (extent / input_size).amax(dim=1, keepdim=True).clamp(min=0.05) * input_size

    def store_masks(self, rows: Tensor, crops: AffineCrops, masks: Tensor) -> None:
        """Resample `masks`, which span `crops`, into the canvases of `rows`. Values are clamped to 0 and 1."""
        side, size = self.recipe.canvas_size_px, (masks.shape[3], masks.shape[2])
        centre = crops.map_to_input(torch.full_like(crops.centre[:, None], (side - 1) / 2), size)[:, 0] + 0.5
        inverse = AffineCrops(
            centre, get_constant(size)[:, None] * crops.matrix.inverse() * side / 4, crops.is_mirrored
        )
        self.canvases[rows, 3] = (255 * inverse.sample(masks, (side, side))[:, 0].clamp(0, 1)).byte()

    def draw_labelled(self, count: int) -> TrainingBatch:
        rows = draw_rows(self.rows["labelled"], count)
        xy = self.labels[rows]
        return self._crop(rows, xy, xy[..., 0].isfinite().float(), is_approximate=self.recipe.has_renders)

    def draw_pseudo_labelled(self, count: int) -> TrainingBatch:
        rows = draw_rows(self.pseudo_rows, count)
        return self._crop(rows, self.pseudo_xy[rows], self.pseudo_confidence[rows])

    def draw_negatives(self, count: int) -> TrainingBatch:
        """Crops in which every keypoint is absent. The occluders count, where people are not the subject."""
        rows = draw_rows(torch.cat([self.rows["negative"], self.rows["occluder"]]), count)
        xy = self.labels[rows]
        return self._crop(rows, xy, torch.ones_like(xy[..., 0]), zoom=draw_uniform(0.3, 1.1, count, 1))

    def _crop(
        self, rows: Tensor, xy: Tensor, confidence: Tensor, is_approximate: bool = False, zoom: Tensor | None = None
    ) -> TrainingBatch:
        recipe, count = self.recipe, len(rows)
        boxes, aspect_scale = self.boxes[rows], self.aspect_scale[rows] * draw_normal(0.11, count).exp()
        is_search = draw_bernoulli(_DISTANT_CROP_FRACTION + _CLOSE_CROP_FRACTION if zoom is None else 1, count, 1)
        if zoom is None:
            is_distant = draw_bernoulli(
                _DISTANT_CROP_FRACTION / (_DISTANT_CROP_FRACTION + _CLOSE_CROP_FRACTION), count, 1
            )
            zoom = torch.where(is_distant, draw_uniform(1.3, 3.4, count, 1), draw_uniform(0.5, 0.85, count, 1))
            zoom = torch.where(is_search, zoom, draw_normal(recipe.zoom_sd, count, 1).exp())
        tight_extent = self.fit_extent(boxes, aspect_scale)
        extent = tight_extent * recipe.crop_margin * zoom
        shift = is_search * draw_uniform(-0.4, 0.4, count, 2) * (extent - tight_extent).abs()
        centre = boxes.mean(dim=1) + shift + draw_normal(0.035, count, 2) * extent
        angle = draw_normal(1, count) * (0.08 + 0.24 * draw_bernoulli(0.3, count))
        crops = AffineCrops.from_extent(centre, extent, angle, draw_bernoulli(0.5, count), aspect_scale)
        pixels = crops.sample(self.canvases[rows], recipe.input_size)
        confidence = crops.swap_sides(confidence, recipe.keypoints)
        return TrainingBatch(
            images=pixels[:, :3],
            mask=pixels[:, 3:] / 255,
            xy=crops.swap_sides(
                crops.map_to_input(xy.nan_to_num(ABSENT_COORDINATE), recipe.input_size), recipe.keypoints
            ),
            weight=confidence * get_constant(tuple(recipe.keypoint_weights)),
            label_sd_cells=recipe.label_sd_cells + 2 * (1 - confidence),
            is_approximate=torch.full_like(crops.is_mirrored, is_approximate),
        )


def _fill_canvas(record: ImageRecord, canvas: np.ndarray) -> list[list[float]]:
    """Write the record's image and mask into `canvas`, and return its box."""
    image = record.decode_image()
    height, width = image.shape[:2]
    canvas[:height, :width, :3] = image
    if record.outline:
        mask = np.zeros((height, width), np.uint8)
        cv2.fillPoly(mask, [(8 * np.array(record.outline)).astype(np.int32)], (255,), cv2.LINE_AA, shift=3)
        canvas[:height, :width, 3] = mask
    return record.box or [[0, 0], [width - 1, height - 1]]
