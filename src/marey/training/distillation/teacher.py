"""The teacher network (DINOv2 with a heatmap head, not shipped), pseudo-labeling and validation."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from marey.training.distillation.batches import DEVICE, AffineCrops, PhotoSet
from marey.training.trainer import enable_mixed_precision
from marey.vision.pose_cnn import HEATMAP_STRIDE_PX, PART_COUNT, AttentionBlock
from marey.vision.pose_transformer import compute_cell_probabilities, normalize_images

_BATCH_SIZE = 256 if DEVICE.type == "cuda" else 4
_MIN_POINT_CONFIDENCE, _MIN_IMAGE_CONFIDENCE = 0.35, 0.5
_MAX_LABEL_ERROR_CELLS = 5
_MIN_POINTS_FOR_BOX = 20


@dataclass(frozen=True)
class LabellingPlan:
    """The passes over each photo that make its pseudo-labels."""

    search_margins: tuple[float, ...]
    """Each of these passes crops round the keypoints of the one before."""
    views: tuple[tuple[float, float, bool], ...]
    """The margin, the angle in radians, and whether the view is mirrored."""
    max_deviation_cells: float
    """The greatest distance from the views' median at which a view counts for a keypoint."""


THOROUGH_LABELLING = LabellingPlan(
    (1.1, 1.2), tuple((*view, flip) for view in ((1.2, 0.0), (1.12, 0.06), (1.32, -0.06)) for flip in (False, True)), 2
)
QUICK_LABELLING = LabellingPlan((1.05,), ((1.2, 0.0, False), (1.15, 0.03, True)), 1.2)


@dataclass(frozen=True, eq=False)
class _CanvasPrediction:
    xy: Tensor
    """In canvas pixels."""
    confidence: Tensor
    cell_size_px: Tensor
    crops: AffineCrops
    part_logits: Tensor


def compute_logits(network: nn.Module, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Run a teacher or a student on samples × RGB × rows × columns, from 0 to 255."""
    with enable_mixed_precision(DEVICE):
        inputs = normalize_images(images.permute(0, 2, 3, 1)).contiguous(memory_format=torch.channels_last)
        return network.compute_logits(inputs)  # type: ignore[operator]


def update_pseudo_labels(network: nn.Module, photos: PhotoSet, plan: LabellingPlan = THOROUGH_LABELLING) -> None:
    """Find each photo's subject by re-cropping, then store its mask and the keypoints on which the views agree."""
    for rows in torch.cat([photos.rows["labelled"], photos.rows["unlabelled"]]).split(_BATCH_SIZE):
        boxes = photos.boxes[rows]
        for margin in plan.search_margins:
            prediction = _predict_in_boxes(network, photos, rows, boxes, margin)
            is_detected = (prediction.confidence > 0.25)[..., None]
            corners = [
                prediction.xy.where(is_detected, 1e4).amin(dim=1),
                prediction.xy.where(is_detected, -1e4).amax(dim=1),
            ]
            boxes = torch.stack(corners, dim=1).where((is_detected.sum(dim=1) >= _MIN_POINTS_FOR_BOX)[..., None], boxes)
        views = [_predict_in_boxes(network, photos, rows, boxes, *view) for view in plan.views]
        background = views[0].part_logits.float().softmax(dim=1)[:, :1]
        photos.store_masks(rows, views[0].crops, 3 - 4 * background)
        xy, cell_size_px = torch.stack([view.xy for view in views]), views[0].cell_size_px
        agrees = (xy - xy.quantile(0.5, dim=0)).norm(dim=3) < plan.max_deviation_cells * cell_size_px
        weight = torch.stack([view.confidence for view in views]) * agrees + 1e-6
        mean_xy = (xy * weight[..., None]).sum(dim=0) / weight.sum(dim=0)[..., None]
        contradicts_label = (mean_xy - photos.labels[rows]).norm(dim=2) > _MAX_LABEL_ERROR_CELLS * cell_size_px
        confidence = weight.mean(dim=0) * ~contradicts_label
        is_kept = confidence.mean(dim=1, keepdim=True) > _MIN_IMAGE_CONFIDENCE
        photos.pseudo_xy[rows] = mean_xy
        photos.pseudo_confidence[rows] = confidence * (confidence > _MIN_POINT_CONFIDENCE) * is_kept
        photos.boxes[rows] = boxes.where(is_kept[..., None], photos.boxes[rows])
    photos.pseudo_rows = photos.pseudo_confidence.any(dim=1).nonzero()[:, 0]


def compute_validation_errors(network: nn.Module, photos: PhotoSet) -> Tensor:
    """Return the error of each labelled validation keypoint in input pixels, in crops round the labelled boxes."""
    errors = []
    for rows in photos.rows["validation"].split(_BATCH_SIZE):
        prediction = _predict_in_boxes(network, photos, rows, photos.boxes[rows], 1.15)
        distances = (prediction.xy - photos.labels[rows]).norm(dim=2) / prediction.cell_size_px * HEATMAP_STRIDE_PX
        errors.append(distances[distances.isfinite()])
    return torch.cat(errors)


@torch.no_grad()
def _predict_in_boxes(
    network: nn.Module,
    photos: PhotoSet,
    rows: Tensor,
    boxes: Tensor,
    margin: float,
    angle: float = 0,
    is_mirrored: bool = False,
) -> _CanvasPrediction:
    recipe, aspect_scale = photos.recipe, photos.aspect_scale[rows]
    extent, angles = photos.fit_extent(boxes, aspect_scale) * margin, torch.full_like(aspect_scale, angle)
    crops = AffineCrops.from_extent(
        boxes.mean(dim=1), extent, angles, torch.full_like(rows, is_mirrored).bool(), aspect_scale
    )
    was_training = network.training
    with torch.compiler.set_stance("force_eager"), torch.backends.cudnn.flags(enabled=True, benchmark=False):
        logits = compute_logits(network.eval(), crops.sample(photos.canvases[rows, :3], recipe.input_size))
    network.train(was_training)
    xy, confidence = _find_peaks(compute_cell_probabilities(*logits[:2]))
    return _CanvasPrediction(
        xy=crops.swap_sides(crops.map_from_input(xy, recipe.input_size), recipe.keypoints),
        confidence=crops.swap_sides(confidence, recipe.keypoints),
        cell_size_px=extent[:, 1:] / recipe.input_size[1] * HEATMAP_STRIDE_PX,
        crops=crops,
        part_logits=logits[2],
    )


def _find_peaks(maps: Tensor) -> tuple[Tensor, Tensor]:
    """Return each map's mode by mean shift, in input pixels, and the probability within 3 cells of it."""
    rows, columns = (torch.arange(length, device=DEVICE) for length in maps.shape[2:])
    peak = F.avg_pool2d(maps, 3, 1, 1).flatten(2).argmax(dim=2)
    x, y = (peak % len(columns)).float(), (peak // len(columns)).float()
    for _ in range(3):
        squared_distance = (columns - x[..., None]).square()[:, :, None] + (rows - y[..., None]).square()[..., None]
        window = maps * (-squared_distance / 12).exp() + 1e-20
        total = window.sum(dim=(2, 3))
        x, y = (window.sum(dim=2) * columns).sum(dim=2) / total, (window.sum(dim=3) * rows).sum(dim=2) / total
    return (torch.stack([x, y], dim=2) + 0.5) * HEATMAP_STRIDE_PX - 0.5, (maps * (squared_distance <= 9)).sum(
        dim=(2, 3)
    )


_PATCH_PX, _INPUT_PX_PER_PATCH = 14, 16
_HEAD_WIDTH, _TAP_COUNT, _DROP_PATH_RATE = 64, 3, 0.1
_PUBLISHED_NAMES = {
    "proj": "attention.output.dense",
    "fc1": "mlp.fc1",
    "fc2": "mlp.fc2",
    "norm1": "norm1",
    "norm2": "norm2",
}


class Teacher(nn.Module):
    """Runs on the student's input, shrunk to 14 pixels a patch. The first quarter of its blocks is frozen."""

    def __init__(self, keypoint_count: int, input_size: tuple[int, int], pretrained: Mapping[str, Tensor]) -> None:
        """`pretrained` holds the weights of a DINOv2 under its publisher's names, and sets the width and depth."""
        super().__init__()
        width = pretrained["embeddings.cls_token"].shape[2]
        depth = sum(name.endswith("norm1.bias") for name in pretrained)
        self.grid = input_size[1] // _INPUT_PX_PER_PATCH, input_size[0] // _INPUT_PX_PER_PATCH
        self.patch = nn.Conv2d(3, width, _PATCH_PX, _PATCH_PX).requires_grad_(False)
        self.patch.load_state_dict(
            {
                parameter_name: pretrained[f"embeddings.patch_embeddings.projection.{parameter_name}"]
                for parameter_name in ("weight", "bias")
            }
        )
        self.position = nn.Parameter(_resize_positions(pretrained, self.grid), requires_grad=False)
        self.blocks = nn.ModuleList(
            _load_block(pretrained, index, width, index >= depth // 4) for index in range(depth)
        )
        self.head = nn.ModuleDict(
            {
                "tokens": nn.Linear(_TAP_COUNT * width, 4 * 192),
                "coarse": nn.Conv2d(192, 192, 3, padding=1),
                "upsample": nn.Conv2d(192, 4 * 96, 1),
                "edges": nn.Sequential(nn.Conv2d(3, 32, 4, 2, 1), nn.GELU(), nn.Conv2d(32, 96, 4, 2, 1)),
                "fine": nn.Conv2d(96, 96, 3, padding=1),
                "maps": nn.Conv2d(96, keypoint_count, 1),
                "shortcut": nn.Conv2d(192, keypoint_count, 1),
                "parts": nn.Conv2d(192, PART_COUNT, 1),
                "absent": nn.Linear(_TAP_COUNT * width, keypoint_count),
            }
        )

    def compute_logits(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the logits of the heatmap cells, of absence and of the body parts, for normalised images."""
        patches = self.patch(F.interpolate(images, [_PATCH_PX * count for count in self.grid], mode="bilinear"))
        tokens, taps, head = F.pad(patches.flatten(2).mT, (0, 0, 1, 0)) + self.position, [], self.head
        for number, block in enumerate(self.blocks, 1):
            tokens = block(tokens)
            if number % (len(self.blocks) // _TAP_COUNT) == 0:
                taps.append(F.layer_norm(tokens, tokens.shape[2:]))
        stacked = torch.cat(taps, dim=2)
        coarse = F.pixel_shuffle(head["tokens"](stacked[:, 1:]).unflatten(1, self.grid).permute(0, 3, 1, 2), 2)
        coarse = coarse + head["coarse"](F.gelu(coarse))
        fine = F.pixel_shuffle(head["upsample"](F.gelu(coarse)), 2) + head["edges"](images)
        fine = fine + head["fine"](F.gelu(fine))
        maps = head["maps"](F.gelu(fine)) + F.interpolate(head["shortcut"](coarse), scale_factor=2, mode="bilinear")
        return maps, head["absent"](stacked[:, 0] + stacked[:, 1:].mean(dim=1)), head["parts"](coarse)


def _resize_positions(pretrained: Mapping[str, Tensor], grid: tuple[int, int]) -> Tensor:
    """Return the class token, then the position embeddings of `grid`."""
    positions = pretrained["embeddings.position_embeddings"]
    side = round((positions.shape[1] - 1) ** 0.5)
    resized = F.interpolate(positions[:, 1:].unflatten(1, (side, side)).permute(0, 3, 1, 2), grid, mode="bicubic")
    return torch.cat([positions[:, :1] + pretrained["embeddings.cls_token"], resized.flatten(2).mT], dim=1)


def _load_block(pretrained: Mapping[str, Tensor], index: int, width: int, is_trained: bool) -> AttentionBlock:
    prefix = f"encoder.layer.{index}."
    state = {f"scale{number}": pretrained[f"{prefix}layer_scale{number}.lambda1"] for number in (1, 2)}
    for parameter_name in ("weight", "bias"):
        projections = [
            pretrained[f"{prefix}attention.attention.{name}.{parameter_name}"] for name in ("query", "key", "value")
        ]
        state[f"qkv.{parameter_name}"] = torch.cat(projections)
        state |= {
            f"{local_name}.{parameter_name}": pretrained[f"{prefix}{published_name}.{parameter_name}"]
            for local_name, published_name in _PUBLISHED_NAMES.items()
        }
    block = AttentionBlock(width, width // _HEAD_WIDTH, 4, 1.0, _DROP_PATH_RATE * is_trained)
    block.load_state_dict(state)
    return block.requires_grad_(is_trained)
