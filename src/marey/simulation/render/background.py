"""The background: a textured ground inside a cylindrical wall that shows sky, trees, fences or an indoor school."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from marey.cameras.projection import compute_ray_directions
from marey.core.arrays import Floats, Image
from marey.core.rig import Camera
from marey.simulation.render.rasterizer import Light, compute_bounds

_GROUNDS = (
    (170, 148, 115),
    (110, 92, 72),
    (88, 118, 52),
    (120, 132, 70),
    (128, 126, 122),
    (205, 195, 175),
    (62, 54, 46),
)
_GROUND_TEXELS, _WALL_SIZE = 256, (1024, 160)
_GRID_PX, _PANORAMA_GRID_PX = 4, 16  # between the rays that are traced


@dataclass(frozen=True, eq=False)
class Background:
    ground: Image
    ground_m: float
    """The length after which the ground's texture repeats."""
    wall: Image
    radius_m: float
    light: Light

    @classmethod
    def sample_random(cls, rng: np.random.Generator, radius_m: float = 30.0) -> "Background":
        colour = _perturb_color(_GROUNDS[rng.integers(len(_GROUNDS))], rng)
        ground = _generate_noise_texture(colour, (_GROUND_TEXELS, _GROUND_TEXELS), rng.uniform(0, 0.16), rng)
        if rng.random() < 0.08:  # tiles
            squares = np.arange(_GROUND_TEXELS) * rng.choice([2, 4, 8]) // _GROUND_TEXELS
            ground[(squares[:, None] + squares) % 2 == 0] //= 2
        return cls(ground, rng.uniform(2, 7), _generate_wall_texture(rng), radius_m, Light.sample_random(rng))

    def render_backdrop(self, camera: Camera) -> Image:
        """Render the empty scene for a `camera` inside the wall."""
        directions = np.nan_to_num(compute_ray_directions(camera, _build_pixel_grid(camera.size, _GRID_PX)))
        return self._render_rays(camera.position, directions, camera.size)

    def iterate_backdrops(self, cameras: Sequence[Camera]) -> Iterator[Image]:
        """Yield the empty scene for each pose of one hand-held camera, without the parallax of its sway.

        The images are resampled from one cylindrical panorama, so that the texture does not flicker.
        """
        first, focal_px = cameras[0], cameras[0].matrix[0, 0]
        rays = compute_ray_directions(first, _build_pixel_grid(first.size, _PANORAMA_GRID_PX)) @ first.rotation.T
        headings = np.unwrap([np.arctan2(camera.rotation[2, 2], camera.rotation[2, 0]) for camera in cameras])

        def project_rays(camera_rays: Floats, index: int) -> Floats:
            x, y, z = np.moveaxis(camera_rays @ cameras[index].rotation, -1, 0)
            bearing = (np.arctan2(z, x) - headings[index] + np.pi) % (2 * np.pi) - np.pi + headings[index]
            return focal_px * np.stack([bearing, -y / np.hypot(x, z)], axis=-1)

        border = np.concatenate([rays[0], rays[-1]])
        low, high = compute_bounds(np.concatenate([project_rays(border, index) for index in range(len(cameras))]))
        width, height = (high - low).astype(int).tolist()
        bearing, depression = np.moveaxis((_build_pixel_grid((width, height), _GRID_PX) + low) / focal_px, -1, 0)
        directions = np.dstack([np.cos(bearing), -depression, np.sin(bearing)])
        panorama = self._render_rays(first.position, directions, (width, height))
        for index in range(len(cameras)):
            pixels = _upsample_map(project_rays(rays, index) - low, first.size, _PANORAMA_GRID_PX)
            yield np.asarray(cv2.remap(panorama, pixels, None, cv2.INTER_LINEAR), np.uint8)  # type: ignore[call-overload, unused-ignore]

    def _render_rays(self, eye: Floats, directions: Floats, size: tuple[int, int]) -> Image:
        """Render an image of `size`, given the ray `directions` at the pixels of `_build_pixel_grid`."""
        flat = np.hypot(directions[..., 0], directions[..., 2]) + 1e-9
        along = (directions[..., 0] * eye[0] + directions[..., 2] * eye[2]) / flat
        to_wall = (np.sqrt(np.maximum(along**2 + self.radius_m**2 - eye[0] ** 2 - eye[2] ** 2, 0)) - along) / flat
        on_wall = eye + directions * to_wall[..., None]
        on_ground = eye + directions * np.minimum(eye[1] / np.maximum(-directions[..., 1], 1e-9), to_wall)[..., None]
        bearing = np.unwrap(np.unwrap(np.arctan2(on_wall[..., 2], on_wall[..., 0]), axis=0), axis=1)
        texels = self.wall.shape[1] / np.pi  # the texture goes round twice
        row = np.clip(len(self.wall) - 1 - texels * on_wall[..., 1] / self.radius_m, 0, len(self.wall) - 1.01)
        ground_map = on_ground[..., ::2] * _GROUND_TEXELS / self.ground_m
        wall_map, height = np.dstack([bearing * texels, row]), on_wall[..., 1]
        ground, wall = (
            cv2.remap(texture, _upsample_map(coarse, size), None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_WRAP)  # type: ignore[call-overload, unused-ignore]
            for texture, coarse in ((self.ground, ground_map), (self.wall, wall_map))
        )
        return np.asarray(cv2.copyTo(wall, (_upsample_map(height, size) > 0).view(np.uint8), ground))


def _build_pixel_grid(size: tuple[int, int], step_px: int) -> Floats:
    """Return rows × columns × 2: pixels `step_px` apart that cover an image of `size`, with a margin."""
    counts = [-(-length // step_px) + 2 for length in size]
    return np.stack(np.meshgrid(*((np.arange(count) - 0.5) * step_px - 0.5 for count in counts)), axis=-1)


def _upsample_map(coarse: Floats, size: tuple[int, int], step_px: int = _GRID_PX) -> Floats:
    """Interpolate values at the pixels of `_build_pixel_grid` to every pixel."""
    fine = cv2.resize(coarse.astype(np.float32), None, fx=step_px, fy=step_px)
    return np.ascontiguousarray(fine[step_px : step_px + size[1], step_px : step_px + size[0]], np.float32)


def _perturb_color(colour: tuple[int, int, int], rng: np.random.Generator) -> Floats:
    return np.clip(colour * np.exp(rng.normal(0, 0.2) + rng.normal(0, 0.06, 3)), 0, 255)


def _generate_noise_texture(colour: Floats, size: tuple[int, int], contrast: float, rng: np.random.Generator) -> Image:
    shades = np.ones(size[::-1], np.float32)
    for cell in (1, 3, 10, 40):
        coarse = rng.standard_normal((size[1] // cell + 1, size[0] // cell + 1), np.float32)
        shades += np.float32(contrast * rng.random()) * cv2.resize(coarse, size)
    return np.asarray(cv2.merge([cv2.convertScaleAbs(shades, alpha=channel) for channel in colour]))


def _generate_wall_texture(rng: np.random.Generator) -> Image:
    (width, height), indoors = _WALL_SIZE, rng.random() < 0.35
    tone = (
        ((150, 125, 95), (200, 200, 195), (70, 65, 60))
        if indoors
        else ((150, 185, 230), (205, 210, 215), (225, 230, 240))
    )
    wall = _generate_noise_texture(_perturb_color(tone[rng.integers(3)], rng), _WALL_SIZE, 0.04, rng)
    if not indoors and rng.random() < 0.8:
        tops = np.interp(np.arange(width), np.linspace(0, width, 90), rng.random(90) ** 2) * rng.uniform(5, 70)
        trees = np.arange(height, 0, -1)[:, None] < tops + rng.uniform(2, 40) + rng.normal(0, 1.5, width)
        cv2.copyTo(
            _generate_noise_texture(_perturb_color((55, 78, 42), rng), _WALL_SIZE, 0.35, rng),
            trees.view(np.uint8),
            wall,
        )
    for _ in range(rng.integers(0, 30)):  # sheds, doors, windows, poles
        x, y = rng.integers(width), height - int(rng.choice([0, 0, 30]) * rng.random())
        shade = rng.uniform(20, 235) * np.exp(rng.normal(0, 0.2, 3))
        cv2.rectangle(
            wall, (int(x), y), (int(x + 50 * rng.random() ** 3), y - int(rng.integers(4, 50))), shade.tolist(), -1
        )
    if rng.random() < 0.6:
        top, paint = (
            int(rng.integers(10, 26)),
            _perturb_color((235, 235, 230) if rng.random() < 0.5 else (70, 55, 42), rng),
        )
        wall[height - top :: int(rng.integers(4, 9))] = paint
        wall[height - top :, :: int(rng.integers(14, 40))] = paint
    return wall
