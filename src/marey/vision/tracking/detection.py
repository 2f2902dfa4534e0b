"""Detect subjects in the frames of one time step, in the world of a calibrated rig or in the image of a single
camera.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Protocol

import numpy as np

from marey.cameras.projection import project_points, undistort_points
from marey.core.arrays import Floats
from marey.core.rig import Rig
from marey.reconstruction.triangulation import triangulate
from marey.vision.image_crop import Crop, ImageSource, compute_crop_angle, compute_crop_rotation, compute_extent
from marey.vision.pose_network import Network, Pose

_MAX_RELATIVE_RESIDUAL = 0.1  # how far a view may be from the other views, as a fraction of the detection's size in it
_MIN_POINT_COUNT = 3
_DEPTHS = np.geomspace(0.25, 4, 17)  # in distances between two cameras


@dataclass(frozen=True, eq=False)
class Detection:
    """One individual at one time step."""

    points: Floats
    """Keypoints × 3 in a rig's world, or × 2 for a lone camera; NaN where unknown."""
    poses: Mapping[int, Pose]
    """The views that agree on it, by camera."""

    @cached_property
    def size(self) -> float:
        return compute_extent(self.points) or 1e-9

    @cached_property
    def prominence(self) -> float:
        """Increases with the number of cameras that detect the instance, and with its size and confidence in each."""
        return sum(
            (compute_extent(p.confident_xy) or 1) / p.image_diagonal * p.confidence.mean() for p in self.poses.values()
        )

    @property
    def apparent_size(self) -> float:
        """The prominence per view, which is comparable between detections with different camera counts."""
        return self.prominence / len(self.poses)

    def compute_distance(self, other: "Detection") -> float:
        """The median distance between matching keypoints, in body sizes, whichever side each calls left."""
        mirror = next(iter(self.poses.values())).mirror
        return (
            min(compute_median_distance(points, other.points) for points in (self.points, self.points[mirror]))
            / self.size
        )


class CameraGeometry(Protocol):
    """The geometry that relates a detection to its views."""

    def locate_detection(self, poses: Mapping[int, Pose]) -> Detection | None:
        """Return the detection that is consistent with most of `poses`, or None."""

    def project_detection(self, camera: int, detection: Detection) -> tuple[Floats, float]:
        """Return a detection's keypoints in `camera`'s image, and the crop angle that makes it upright."""

    def sample_along_ray(self, camera: int, pose: Pose, other: int) -> list[Detection]:
        """Return candidate positions along one camera's ray, for another camera to check."""


class SingleCamera:
    """The geometry of one camera, in which a detection is its 2D pose."""

    def locate_detection(self, poses: Mapping[int, Pose]) -> Detection | None:
        return Detection(poses[0].confident_xy, poses) if poses else None

    def project_detection(self, camera: int, detection: Detection) -> tuple[Floats, float]:
        return detection.points, detection.poses[camera].angle

    def sample_along_ray(self, camera: int, pose: Pose, other: int) -> list[Detection]:
        return []


class CalibratedCameras:
    """A scene in which a detection is the triangulation of two or more poses."""

    def __init__(self, rig: Rig) -> None:
        self._rig = rig

    def locate_detection(self, poses: Mapping[int, Pose]) -> Detection | None:
        agreeing = dict(poses)
        while len(agreeing) >= 2:
            rig, xy = (
                tuple(self._rig[camera] for camera in agreeing),
                np.stack([p.confident_xy for p in agreeing.values()]),
            )
            sizes = np.array(
                [
                    compute_extent(pose.confident_xy) or _MAX_RELATIVE_RESIDUAL * pose.image_diagonal
                    for pose in agreeing.values()
                ]
            )
            weights = np.stack([pose.confidence for pose in agreeing.values()])
            threshold = _MAX_RELATIVE_RESIDUAL * float(np.median(sizes))
            points = triangulate(rig, xy[:, None], weights[:, None], threshold, min_confidence=0.0).xyz[0]
            residuals = [
                compute_median_distance(project_points(camera, points), view)
                for camera, view in zip(rig, xy, strict=True)
            ] / sizes
            # With two views, triangulation splits the residual equally between them.
            if residuals.max() <= _MAX_RELATIVE_RESIDUAL / (2 if len(agreeing) == 2 else 1):
                return Detection(points, agreeing)
            del agreeing[list(agreeing)[residuals.argmax()]]
        return None

    def project_detection(self, camera: int, detection: Detection) -> tuple[Floats, float]:
        xy = project_points(self._rig[camera], detection.points)
        if camera in detection.poses:
            return xy, detection.poses[camera].angle
        ups = [
            -compute_crop_rotation(p.angle)[:, 1] @ self._rig[seen].rotation[:2] for seen, p in detection.poses.items()
        ]
        quarter = np.pi / 2
        return xy, round(compute_crop_angle(self._rig[camera].rotation @ np.mean(ups, axis=0)) / quarter) * quarter

    def sample_along_ray(self, camera: int, pose: Pose, other: int) -> list[Detection]:
        source_camera = self._rig[camera]
        rays = (
            np.column_stack([undistort_points(source_camera, pose.confident_xy), np.ones(len(pose.confident_xy))])
            @ source_camera.rotation
        )
        baseline = np.linalg.norm(source_camera.position - self._rig[other].position)
        return [Detection(source_camera.position + rays * depth * baseline, {camera: pose}) for depth in _DEPTHS]


def compute_median_distance(first: Floats, second: Floats) -> float:
    """The median distance between matching points."""
    distances = np.linalg.norm(first - second, axis=1)
    shared = np.sort(distances[~np.isnan(distances)])
    return float(shared[len(shared) // 2]) if len(shared) >= min(_MIN_POINT_COUNT, len(first)) else np.inf


MAX_DUPLICATE_DISTANCE = 0.12
"""Detections closer than this many body sizes are duplicates."""
_MAX_DETECTIONS_PER_VIEW = 6
_CROPS_PER_TILE, _TILES = 4, (1 / 8, 1 / 2)  # in lengths of the image
_REFINEMENT_COUNT = 2  # each prediction gives the next crop

ImagesByCamera = Mapping[int, ImageSource]
PendingPoses = Callable[[Detection], dict[int, Pose]]
"""Waits for the network, and returns each camera's pose with left and right as in the given detection."""


class Detector:
    """Detects individuals with a network, in one camera geometry."""

    def __init__(self, network: Network, geometry: CameraGeometry) -> None:
        self._network, self._geometry = network, geometry
        self.single_instance = network.card.alone
        self.needs_confirmation = network.card.least_confidence > 0 and not self.single_instance
        """Whether a detection can be a false positive, so that later frames must confirm it."""

    def is_confident(self, detection: Detection) -> bool:
        """Whether the mean confidence reaches the card's `least_confidence` in at least one view."""
        return any(pose.confidence.mean() >= self._network.card.least_confidence for pose in detection.poses.values())

    def predict_at(self, detection: Detection, images: ImagesByCamera) -> dict[int, Pose]:
        """Return each camera's pose at the expected position of `detection`."""
        return self.submit_prediction(detection, images)(detection)

    def submit_prediction(self, detection: Detection, images: ImagesByCamera, keyframe_index: int = 0) -> PendingPoses:
        """Begin `predict_at` in the background."""
        crops = {
            camera: self._compute_crop(p, *self._geometry.project_detection(camera, detection))
            for camera, p in images.items()
        }
        views = {camera: (images[camera], crop) for camera, crop in crops.items() if crop}
        future = self._network.submit(list(views.values()), [*map(detection.poses.get, views)], keyframe_index)

        def get_poses(latest: Detection) -> dict[int, Pose]:
            poses = zip(views, future.result(), strict=True)
            return {
                camera: _match_sides(pose, self._geometry.project_detection(camera, latest)[0])
                for camera, pose in poses
                if pose
            }

        return get_poses

    def list_viewing_cameras(self, detection: Detection, images: ImagesByCamera) -> list[int]:
        """Return the cameras whose images contain the detection's projection."""
        return [
            c for c, image in images.items() if _is_in_view(image, self._geometry.project_detection(c, detection)[0])
        ]

    def detect_large(self, images: ImagesByCamera) -> list[Detection]:
        """Return the large instances in upright images, by descending prominence."""
        return self._assemble_detections(
            self._scan_windows(images, {c: [_build_full_crop(p, 0)] for c, p in images.items()}), images
        )

    def detect_all(self, images: ImagesByCamera) -> list[Detection]:
        """Return all instances by descending prominence, including small ones and those in rotated images."""
        tile = float(np.clip(_CROPS_PER_TILE * self._network.card.framing.smallest or 1, *_TILES))
        poses_by_camera = self._scan_windows(
            images, {camera: _build_windows(image, tile) for camera, image in images.items()}
        )
        empty = {
            camera: image for camera, image in images.items() if not (poses_by_camera[camera] or self.single_instance)
        }
        poses_by_camera |= self._scan_windows(
            images, {c: [_build_full_crop(p, turns) for turns in (1, 2, 3)] for c, p in empty.items()}
        )
        detections = self._assemble_detections(poses_by_camera, images)
        for camera, poses in poses_by_camera.items():
            for pose in poses[:3]:
                if not any(camera in f.poses and _is_same_pose(f.poses[camera], pose) for f in detections):
                    detections += self._search_along_ray(camera, pose, images)
        return _deduplicate_detections(detections)

    def detect_others(self, subject: Detection, images: ImagesByCamera) -> list[Detection]:
        """Return the large instances other than the subject, from one full-frame pass, by descending prominence."""
        expected = {camera: self._geometry.project_detection(camera, subject) for camera in images}
        windows = {c: [_build_full_crop(image, round(expected[c][1] / (np.pi / 2)))] for c, image in images.items()}
        known = {camera: self._compute_crop(image, *expected[camera]) for camera, image in images.items()}
        detections = self._assemble_detections(self._scan_windows(images, windows, known), images)
        return [detection for detection in detections if detection.compute_distance(subject) > MAX_DUPLICATE_DISTANCE]

    def _compute_crop(self, image: ImageSource, xy: Floats, angle: float) -> Crop | None:
        return self._network.compute_crop(xy, angle) if _is_in_view(image, xy) else None

    def _scan_windows(
        self, images: ImagesByCamera, windows: Mapping[int, list[Crop]], known: Mapping[int, Crop | None] | None = None
    ) -> dict[int, list[Pose]]:
        requests = [(camera, window) for camera, group in windows.items() for window in group]
        crops: dict[int, list[Crop]] = {camera: [] for camera in windows}
        proposals = self._network.propose_crops([(images[camera], window) for camera, window in requests])
        for (camera, _), proposed in zip(requests, proposals, strict=True):
            for crop in proposed:
                if not any(
                    _is_same_crop(crop, other) for other in [*crops[camera], (known or {}).get(camera)] if other
                ):
                    crops[camera].append(crop)
        return {camera: self._refine_crops(images[camera], group) for camera, group in crops.items()}

    def _refine_crops(self, image: ImageSource, crops: Sequence[Crop]) -> list[Pose]:
        """The distinct poses that these crops lead to, the most prominent first."""
        for _ in range(_REFINEMENT_COUNT):
            poses = [pose for pose in self._network.predict_poses([(image, crop) for crop in crops]) if pose]
            crops = [self._network.compute_crop(pose.confident_xy, pose.angle) for pose in poses]
        min_confidence = self._network.card.least_confidence
        detections = _deduplicate_detections(
            [Detection(pose.confident_xy, {0: pose}) for pose in poses if pose.confidence.mean() >= min_confidence]
        )
        return [detection.poses[0] for detection in detections[:_MAX_DETECTIONS_PER_VIEW]]

    def _assemble_detections(
        self, poses_by_camera: Mapping[int, list[Pose]], images: ImagesByCamera
    ) -> list[Detection]:
        """Associate poses across views, then run the network on each detection in every camera."""
        pairs = [
            detection
            for poses in self._iterate_pose_pairs(poses_by_camera)
            if (detection := self._geometry.locate_detection(poses))
        ]
        detections: list[Detection] = []
        for pair in sorted(pairs, key=lambda detection: -detection.prominence):
            if not any(_has_common_view(pair, detection) for detection in detections):
                detections.append(self._geometry.locate_detection(self.predict_at(pair, images)) or pair)
        return _deduplicate_detections(detections)

    def _iterate_pose_pairs(self, poses_by_camera: Mapping[int, list[Pose]]) -> Iterator[dict[int, Pose]]:
        views = [(camera, pose) for camera, poses in poses_by_camera.items() for pose in poses]
        if isinstance(self._geometry, SingleCamera):
            yield from ({camera: pose} for camera, pose in views)
        for (camera, pose), (other, match) in combinations(views, 2):
            if camera != other:
                yield from ({camera: pose, other: sided} for sided in (match, match.swap_sides()))

    def _search_along_ray(self, camera: int, pose: Pose, images: ImagesByCamera) -> list[Detection]:
        """Search other cameras along the epipolar line of a pose that was detected in only one."""
        for other in [other for other in images if other != camera][:2]:
            positions = [
                self._geometry.project_detection(other, position)
                for position in self._geometry.sample_along_ray(camera, pose, other)
            ]
            crops = [crop for position in positions if (crop := self._compute_crop(images[other], *position))]
            if detections := self._assemble_detections(
                {camera: [pose], other: self._refine_crops(images[other], crops)}, images
            ):
                return detections
        return []


def _is_in_view(image: ImageSource, xy: Floats) -> bool:
    return bool(((xy >= 0) & (xy < image.size)).all(axis=1).mean() >= 0.2)


def _build_full_crop(image: ImageSource, quarter_turns: int) -> Crop:
    width, height = image.size
    return Crop((width - 1) / 2, (height - 1) / 2, max(width, height), max(width, height), quarter_turns * np.pi / 2)


def _build_windows(image: ImageSource, tile: float) -> list[Crop]:
    """Return the full frame, then overlapping square tiles of the given fraction of its longer side."""
    side = max(image.size) * tile
    counts = [max(1, round(1.5 * (length / side - 1)) + 1) for length in image.size]
    xs, ys = (
        np.linspace(side / 2, length - side / 2, count) if count > 1 else [length / 2]
        for length, count in zip(image.size, counts, strict=True)
    )
    return [_build_full_crop(image, 0), *(Crop(x, y, side, side) for x in xs for y in ys)]


def _is_same_crop(first: Crop, second: Crop) -> bool:
    near = np.hypot(first.x - second.x, first.y - second.y) < 0.12 * min(first.width, second.width)
    return bool(near and 0.6 < first.width / second.width < 1.67 and np.cos(first.angle - second.angle) > 0.5)


def _match_sides(pose: Pose, xy: Floats) -> Pose:
    return min(pose, pose.swap_sides(), key=lambda sided: compute_median_distance(sided.confident_xy, xy))


def _is_same_pose(first: Pose, second: Pose) -> bool:
    return (
        Detection(first.confident_xy, {0: first}).compute_distance(Detection(second.confident_xy, {0: second}))
        < MAX_DUPLICATE_DISTANCE
    )


def _has_common_view(first: Detection, second: Detection) -> bool:
    return any(
        _is_same_pose(pose, second.poses[camera]) for camera, pose in first.poses.items() if camera in second.poses
    )


def _deduplicate_detections(detections: Sequence[Detection]) -> list[Detection]:
    kept: list[Detection] = []
    for detection in sorted(detections, key=lambda detection: -detection.prominence):
        if all(detection.compute_distance(other) > MAX_DUPLICATE_DISTANCE for other in kept):
            kept.append(detection)
    return kept
