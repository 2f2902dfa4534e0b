"""Decode a pose network's outputs (heatmaps, SimCC, cell distributions, BlazePose) to keypoints in its input's
pixels.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import cv2
import numpy as np

from marey.cameras.lens_models import kernel
from marey.core.arrays import Bools, Floats, Ints
from marey.core.name_matching import get_mirror_indices
from marey.vision.image_crop import Crop, ImageSource, apply_affine, compute_crop_angle
from marey.vision.inference import CpuModel, Shape
from marey.vision.model_card import Card, Input


class Decoder(Protocol):
    """Reads one kind of output."""

    def __init__(self, card: Card) -> None: ...

    def select_outputs(self, shapes: Sequence[Shape]) -> Sequence[int]:
        """Which of a model's outputs to compute. Raises ValueError if it has none of this kind."""

    def __call__(self, outputs: Sequence[Floats]) -> tuple[Floats, Floats]:
        """Positions (points × 2) and confidences."""


def compute_sigmoid(logits: Floats) -> Floats:
    return 0.5 + 0.5 * np.tanh(logits / 2)


def find_heatmap_output(shapes: Sequence[Shape], count: int) -> list[int]:
    indices = [index for index, shape in enumerate(shapes) if len(shape) == 4 and shape[1] == count]
    if not indices:
        raise ValueError(f"none of its outputs {shapes} holds {count} heatmaps")
    return indices[-1:]


class HeatmapDecoder:
    """One Gaussian heatmap a keypoint, covering the input: HRNet, ViTPose, ResNet."""

    def __init__(self, card: Card) -> None:
        self._count, self._size = len(card.keypoints), np.array(card.input.size)

    def select_outputs(self, shapes: Sequence[Shape]) -> Sequence[int]:
        return find_heatmap_output(shapes, self._count)

    def __call__(self, outputs: Sequence[Floats]) -> tuple[Floats, Floats]:
        maps = outputs[0]
        points, cells = np.arange(len(maps)), np.array(maps.shape[:0:-1])
        rows, columns = np.divmod(maps.reshape(len(maps), -1).argmax(axis=1), cells[0])
        peaks = np.column_stack(
            [_refine_peaks(maps[points, rows], columns), _refine_peaks(maps[points, :, columns], rows)]
        )
        # Such networks are trained with heatmap = input / stride, both counted from the first pixel's centre.
        return peaks * self._size / cells, np.clip(maps[points, rows, columns], 0, 1)


class SimccDecoder:
    """One row of scores along x and one along y for each keypoint: RTMPose."""

    def __init__(self, card: Card) -> None:
        self._count, self._size = len(card.keypoints), card.input.size

    def select_outputs(self, shapes: Sequence[Shape]) -> Sequence[int]:
        indices = [index for index, shape in enumerate(shapes) if len(shape) == 3 and shape[1] == self._count]
        if len(indices) != 2:
            raise ValueError(f"its outputs {shapes} are not one of x and one of y for {self._count} keypoints")
        first, second = (shapes[index][2] for index in indices)
        return indices if first * self._size[1] == second * self._size[0] else indices[::-1]

    def __call__(self, outputs: Sequence[Floats]) -> tuple[Floats, Floats]:
        axes = zip(outputs, self._size, strict=True)
        xy = np.column_stack([_refine_peaks(rows, rows.argmax(axis=1)) * size / rows.shape[1] for rows, size in axes])
        return xy, np.clip(np.minimum(*(rows.max(axis=1) for rows in outputs)), 0, 1)


def _refine_peaks(rows: Floats, peaks: Ints) -> Floats:
    """Return each row's sub-cell peak: the maximum of the Gaussian through `peaks` and its two neighbors."""
    middle = np.clip(peaks, 1, rows.shape[1] - 2)
    before, at, after = np.log(np.maximum(np.take_along_axis(rows, middle[:, None] + np.arange(-1, 2), 1), 1e-10)).T
    curvature = np.maximum(2 * at - before - after, 1e-10)
    return np.clip(middle + (after - before) / (2 * curvature), peaks - 0.5, peaks + 0.5)


# Sizes, anchors and thresholds are those of MediaPipe's `pose_landmark_cpu` graph.

_LANDMARKS = 39  # the 33 keypoints, and 6 that only steer MediaPipe's own crop
_CELLS = 64  # a heatmap's side
_GRID = np.indices((_CELLS, _CELLS))[::-1].transpose(1, 2, 0)
_WINDOW, _MEAN_SHIFT_COUNT = np.arange(-4, 5), 2
_MIN_PEAK, _MAX_PEAK_DISTANCE_CELLS, _MIN_PEAK_SEPARATION_CELLS = 0.35, 24, 7
_KNEES, _ANKLES, _HEELS, _TOES = [25, 26], [27, 28], [29, 30], [31, 32]
_LEG_JOINTS = ((_KNEES, (), 10), (_ANKLES, (_HEELS, _TOES), 20), (_HEELS, (), 6), (_TOES, (), 8))
"""A left and a right keypoint, those that move with them, and the most cells that they may move."""
_DETECTOR_INPUT = Input(width=224, height=224, mean=(127.5,) * 3, std=(127.5,) * 3)
_ANCHOR_GRIDS = ((28, 2), (14, 2), (7, 6))  # cells a side, anchors a cell


class BlazePoseDecoder:
    """Regressed positions, each moved to its heatmap's peak.

    Where the network cannot tell the left limb from the right, it regresses both to a point between the two, while its
    heatmaps keep a peak on each. Such joints are moved to those peaks first, and take their distal keypoints along.
    """

    def __init__(self, card: Card) -> None:
        self._count, self._size = len(card.keypoints), np.array(card.input.size)

    def select_outputs(self, shapes: Sequence[Shape]) -> Sequence[int]:
        return [shapes.index(shape) for shape in ((1, _LANDMARKS * 5), (1, 1), (1, _CELLS, _CELLS, _LANDMARKS))]

    def __call__(self, outputs: Sequence[Floats]) -> tuple[Floats, Floats]:
        table, person, logits = outputs[0].reshape(_LANDMARKS, 5)[: self._count], outputs[1][0], outputs[2]
        xy = outputs[0].reshape(_LANDMARKS, 5)[:, :2] / self._size * _CELLS
        for pair, distal_pairs, max_shift_cells in _LEG_JOINTS:
            shift = _assign_peaks(logits, pair, xy[pair]) - xy[pair]
            xy[[pair, *distal_pairs]] += shift * (np.linalg.norm(shift, axis=1, keepdims=True) <= max_shift_cells)
        for _ in range(_MEAN_SHIFT_COUNT):
            xy = _shift_to_mean(logits, xy)
        visible, present = compute_sigmoid(table[:, 3:]).T
        # The network places a point behind the body nearly as well as a visible one, so it keeps part of its weight.
        return xy[: self._count] * self._size / _CELLS - 0.5, present * (0.4 + 0.6 * visible) * (person > 0.5)


def _assign_peaks(logits: Floats, pair: list[int], xy: Floats) -> Floats:
    """Return a left and a right joint's cells: `xy`, or the two peaks of their heatmaps if either lies off its own."""
    columns, rows = np.clip(xy.round().astype(int), 0, _CELLS - 1).T
    at_regression = compute_sigmoid(logits[rows, columns, pair])
    if at_regression.min() >= _MIN_PEAK:
        return xy
    offsets = np.arange(_CELLS) - xy.mean(axis=0)[:, None]
    total = compute_sigmoid(logits[..., pair[0]]) + compute_sigmoid(logits[..., pair[1]])
    total[np.hypot(offsets[0], offsets[1, :, None]) >= _MAX_PEAK_DISTANCE_CELLS] = 0
    total[total < cv2.dilate(total, np.ones((_MIN_PEAK_SEPARATION_CELLS,) * 2, np.uint8))] = 0
    peaks = _GRID.reshape(-1, 2)[np.argpartition(total, -2, axis=None)[-2:]]
    if total[peaks[:, 1], peaks[:, 0]].min() < _MIN_PEAK:
        return xy
    peaks = min(peaks, peaks[::-1], key=lambda order: ((order - xy) ** 2).sum())
    return np.where(at_regression[:, None] >= _MIN_PEAK, xy, peaks)


def _shift_to_mean(logits: Floats, xy: Floats) -> Floats:
    """Move each keypoint to the centre of its heatmap's nearby mass, unless there is little."""
    columns, rows = (np.round(xy[:, axis, None]).astype(int) + _WINDOW for axis in (0, 1))
    across, down = (
        np.maximum(1 - ((cells - xy[:, axis, None]) / (_WINDOW[-1] + 0.5)) ** 2, 0) * (cells >= 0) * (cells < _CELLS)
        for axis, cells in enumerate((columns, rows))
    )
    points = np.arange(len(xy))[:, None, None]
    mass = compute_sigmoid(logits[rows[:, :, None] % _CELLS, columns[:, None, :] % _CELLS, points])
    mass *= down[:, :, None] * across[:, None, :]
    means = np.column_stack([(mass.sum(1) * columns).sum(1), (mass.sum(2) * rows).sum(1)])
    means /= np.maximum(mass.sum(axis=(1, 2)), 1e-9)[:, None]
    return xy + np.minimum(mass.max(axis=(1, 2)) / _MIN_PEAK, 1)[:, None] ** 2 * (means - xy)


class PersonDetector:
    """Finds faces and proposes a crop round each one's body."""

    def __init__(self, path: Path) -> None:
        grids = [(np.indices((side, side))[::-1].reshape(2, -1).T + 0.5) / side for side, _ in _ANCHOR_GRIDS]
        repeated = [np.repeat(grid, count, axis=0) for grid, (_, count) in zip(grids, _ANCHOR_GRIDS, strict=True)]
        self._anchors = np.concatenate(repeated) * _DETECTOR_INPUT.width - 0.5
        count = len(self._anchors)
        self._model = CpuModel(path, _DETECTOR_INPUT, lambda shapes: [shapes.index((1, count, n)) for n in (12, 1)])

    def __call__(self, source: ImageSource, window: Crop) -> list[Crop]:
        """Return the people in a square window of the image, by falling score."""
        image_from_input = window.compute_image_from_input(_DETECTOR_INPUT.size)
        boxes, logits = self._model(source.sample(image_from_input, _DETECTOR_INPUT.size))
        scores = compute_sigmoid(logits[:, 0])
        remaining, crops = np.flatnonzero(scores > 0.3), []
        while len(remaining):
            best = remaining[scores[remaining].argmax()]
            faces = boxes[remaining, :2] + self._anchors[remaining] - boxes[best, :2] - self._anchors[best]
            same = np.hypot(*faces.T) <= abs(boxes[best, 2]) / 2
            axis = boxes[remaining[same], 4:8].reshape(-1, 2, 2) + self._anchors[remaining[same], None]
            hips, crown = apply_affine(image_from_input, np.average(axis, axis=0, weights=scores[remaining[same]]))
            side = 2.5 * float(np.hypot(*(crown - hips)))
            crops.append(Crop(hips[0], hips[1], side, side, compute_crop_angle(crown - hips)))
            remaining = remaining[~same]
        return crops


_CONFIDENCE_RADIUS_CELLS = (
    3  # cells; a peak's confidence is the probability within this distance, about a quarter of a horse's radius
)
_MIN_PEAK_DISTANCE_CELLS = 4  # cells; nearer than this, two peaks are one
_MEAN_SHIFT_WIDTH_CELLS = 1.6  # cells; of the window that finds a peak's centre


class DistributionDecoder:
    """Decodes each keypoint's peak. If left and right have the same two peaks, each gets one, in the likelier order."""

    def __init__(self, card: Card) -> None:
        self._count, self._size, self._mirror = (
            len(card.keypoints),
            np.array(card.input.size),
            get_mirror_indices(card.keypoints),
        )

    def select_outputs(self, shapes: Sequence[Shape]) -> Sequence[int]:
        return find_heatmap_output(shapes, self._count)

    def __call__(self, outputs: Sequence[Floats]) -> tuple[Floats, Floats]:
        chosen = self.find_peaks(outputs)[:, 0]
        return chosen[:, :2], chosen[:, 2]

    def find_peaks(self, outputs: Sequence[Floats]) -> Floats:
        """Return keypoints × 2 × (x, y, confidence): the chosen peak, then the other one."""
        maps, peaks = np.ascontiguousarray(outputs[0]), np.empty((self._count, 2, 3))
        _find_two_peaks(maps, peaks)
        best, second, flipped_peaks = peaks[:, 0], peaks[:, 1], peaks[self._mirror]

        def is_separate(first: Floats, other: Floats) -> Bools:
            return np.hypot(*(first - other)[:, :2].T) > _MIN_PEAK_DISTANCE_CELLS

        # A left/right pair on one peak, while both leave much probability on another: the one that loses less moves
        # there.
        is_ambiguous = (
            ~is_separate(best, flipped_peaks[:, 0])
            & ~is_separate(second, flipped_peaks[:, 1])
            & (second[:, 2] + flipped_peaks[:, 1, 2] > 0.5)
        )
        moves = is_ambiguous & (second[:, 2] * flipped_peaks[:, 0, 2] > best[:, 2] * flipped_peaks[:, 1, 2])
        peaks[moves] = peaks[moves, ::-1]
        peaks[..., :2] = (peaks[..., :2] + 0.5) * self._size / maps.shape[:0:-1] - 0.5
        peaks[..., 2] = np.minimum(peaks[..., 2], 1)
        return peaks


@kernel
def _find_two_peaks(maps: Floats, peaks: Floats) -> None:
    """Each map's two heaviest peaks as column, row and probability."""
    for p in range(len(maps)):
        for rank in range(2):
            top, x, y = -1.0, 0, 0
            for row in range(maps.shape[1]):
                for column in range(maps.shape[2]):
                    if maps[p, row, column] > top and not (
                        rank
                        and (column - peaks[p, 0, 0]) ** 2 + (row - peaks[p, 0, 1]) ** 2
                        < (_MIN_PEAK_DISTANCE_CELLS + 1) ** 2
                    ):
                        top, x, y = maps[p, row, column], column, row
            peaks[p, rank, 0], peaks[p, rank, 1], peaks[p, rank, 2] = _compute_peak_center(maps[p], x, y)
        if peaks[p, 1, 2] > peaks[p, 0, 2]:
            for k in range(3):
                peaks[p, 0, k], peaks[p, 1, k] = peaks[p, 1, k], peaks[p, 0, k]


@kernel
def _compute_peak_center(cells: Floats, column: int, row: int) -> tuple[float, float, float]:
    """The centre of a peak by mean shift, and the probability near it."""
    x, y, near = float(column), float(row), 0.0
    for _ in range(5):
        total, sum_x, sum_y, near = 1e-30, 1e-30 * x, 1e-30 * y, 0.0
        for j in range(max(row - _MIN_PEAK_DISTANCE_CELLS, 0), min(row + _MIN_PEAK_DISTANCE_CELLS + 1, cells.shape[0])):
            for i in range(
                max(column - _MIN_PEAK_DISTANCE_CELLS, 0), min(column + _MIN_PEAK_DISTANCE_CELLS + 1, cells.shape[1])
            ):
                squared = (i - x) ** 2 + (j - y) ** 2
                weight = cells[j, i] / (1 + squared / (4 * _MEAN_SHIFT_WIDTH_CELLS**2)) ** 2
                total, sum_x, sum_y = total + weight, sum_x + weight * i, sum_y + weight * j
                near += cells[j, i] * (squared <= _CONFIDENCE_RADIUS_CELLS**2)
        x, y = sum_x / total, sum_y / total
    return x, y, near
