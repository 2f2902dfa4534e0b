"""Crops for a network's input, and image sources that can be cropped without converting or rotating them whole."""

from dataclasses import dataclass
from functools import reduce
from typing import Protocol

import numpy as np

from marey.core.arrays import Floats, Image


@dataclass(frozen=True)
class Crop:
    """A rotated rectangle in an image, in pixels."""

    x: float
    y: float
    width: float
    height: float
    angle: float = 0.0
    """The clockwise rotation of the crop relative to the image, in radians."""

    def compute_image_from_input(self, size: tuple[int, int]) -> Floats:
        """Return the 3 × 3 map to the image from a network input of this width and height."""
        linear = compute_crop_rotation(self.angle) * [self.width / size[0], self.height / size[1]]
        return build_affine(linear, np.array([self.x, self.y]) - linear @ ((np.array(size) - 1) / 2))


def fit_crop_to_box(centre: Floats, box: Floats, size: tuple[int, int], angle: float = 0.0) -> Crop:
    """The smallest crop of an input's shape that holds a box of this width and height."""
    scale = max(box[0] / size[0], box[1] / size[1], 0.05)
    return Crop(centre[0], centre[1], scale * size[0], scale * size[1], angle)


def clamp_crop(crop: Crop, image_size: tuple[int, int], min_fraction: float) -> Crop:
    """Return `crop` inside the image, at no less than `min_fraction` of the scale at which it holds the whole image."""
    if not min_fraction or crop.angle:
        return crop
    sides = np.abs([crop.width, crop.height])
    whole = np.max(image_size / sides)
    zoom, middle = np.clip(1, min_fraction * whole, whole), (np.array(image_size) - 1) / 2
    margin = np.maximum(image_size - zoom * sides, 0) / 2
    x, y = np.clip([crop.x, crop.y], middle - margin, middle + margin)
    return Crop(x, y, zoom * crop.width, zoom * crop.height)


def compute_crop_rotation(angle: float) -> Floats:
    """The 2 × 2 rotation of a crop with this angle."""
    cos, sin = np.cos(angle), np.sin(angle)
    return np.array([[cos, -sin], [sin, cos]])


def compute_crop_angle(up: Floats) -> float:
    """Return the crop angle that makes the image direction `up` point up."""
    return float(np.arctan2(up[0], -up[1]))


def build_affine(linear: Floats, shift: Floats) -> Floats:
    """A 3 × 3 matrix for `linear @ xy + shift`."""
    matrix = np.eye(3)
    matrix[:2, :2], matrix[:2, 2] = linear, shift
    return matrix


def apply_affine(matrix: Floats, xy: Floats) -> Floats:
    """Points (… × 2) carried through a 3 × 3 affine matrix."""
    return xy @ matrix[:2, :2].T + matrix[:2, 2]


def compute_extent(points: Floats) -> float:
    """The diagonal of the box round the points (count × 2 or 3) that are not missing; 0 if all are."""
    present = points[~np.isnan(points[:, 0])]
    return float(np.linalg.norm(np.ptp(present, axis=0))) if len(present) else 0.0


_MIN_MEDIAN_LEVEL, _MIN_GAMMA = 0.4, 0.45


class ImageSource(Protocol):
    """A photo or a video frame, the right way up."""

    @property
    def size(self) -> tuple[int, int]:
        """Width and height."""

    def sample(self, image_from_input: Floats, size: tuple[int, int]) -> Image:
        """Return an RGB image of `size` (width, height), black beyond the source's edges."""

    def sample_luma(self, image_from_input: Floats, size: tuple[int, int]) -> Image:
        """Like `sample`, but return gray levels."""


@dataclass(frozen=True, eq=False)
class RgbImage:
    """An image source held as an RGB array."""

    rgb: Image

    @property
    def size(self) -> tuple[int, int]:
        return self.rgb.shape[1], self.rgb.shape[0]

    def sample(self, image_from_input: Floats, size: tuple[int, int]) -> Image:
        return warp_plane(self.rgb, image_from_input, size, 0)

    def sample_luma(self, image_from_input: Floats, size: tuple[int, int]) -> Image:
        return self.sample(image_from_input, size).mean(axis=2).round().astype(np.uint8)


def read_full_image(source: ImageSource) -> Image:
    """Return all of `source` as RGB."""
    return source.sample(np.eye(3), source.size)


def apply_brightening(image: Image) -> Image:
    """Apply the gamma that lifts a dark image's median to `_MIN_MEDIAN_LEVEL`. Black padding does not count."""
    import cv2

    levels = reduce(np.maximum, image[::4, ::4].transpose(2, 0, 1))
    median = np.median(levels[levels > 0]) / 255 if levels.any() else 1
    if median >= _MIN_MEDIAN_LEVEL:
        return image
    gamma = max(np.log(_MIN_MEDIAN_LEVEL) / np.log(median), _MIN_GAMMA)
    return np.asarray(cv2.LUT(image, (255 * np.linspace(0, 1, 256) ** gamma).round().astype(np.uint8)))


def compute_downsampling_map(factor: int) -> Floats:
    """The map into an image whose pixels each average `factor` × `factor` pixels."""
    return build_affine(np.eye(2) / factor, np.full(2, 0.5 / factor - 0.5))


def warp_plane(plane: Image, plane_from_input: Floats, size: tuple[int, int], border: int) -> Image:
    """Resample a window, halving it first while it is much finer than the result, so that it does not alias."""
    import cv2  # a run on keypoint files does not import OpenCV

    corners = apply_affine(plane_from_input, np.array([[-1, -1], [size[0], -1], [-1, size[1]], size], dtype=float))
    limits = plane.shape[1::-1]
    start = np.clip(corners.min(axis=0) - 1, 0, limits).astype(int) // 8 * 8
    stop = np.clip(corners.max(axis=0) + 2, 0, limits).astype(int)
    window = plane[start[1] : stop[1], start[0] : stop[0]]
    if window.size == 0:
        return np.full((size[1], size[0], *plane.shape[2:]), border, np.uint8)
    window_from_input = build_affine(np.eye(2), -start.astype(float)) @ plane_from_input
    while np.hypot(*window_from_input[:2, 0]) > 1.7 and min(window.shape[:2]) >= 2:
        rows, columns = window.shape[0] // 2, window.shape[1] // 2
        window = np.asarray(
            cv2.resize(window[: 2 * rows, : 2 * columns], (columns, rows), interpolation=cv2.INTER_AREA)
        )
        window_from_input = compute_downsampling_map(2) @ window_from_input
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return np.asarray(cv2.warpAffine(window, window_from_input[:2], size, flags=flags, borderValue=(border,) * 3))
