"""Track one subject from frame to frame, with its state and the scheduling of interleaved cameras."""

from collections.abc import Collection, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace

import numpy as np

from marey.core.arrays import Floats
from marey.core.rig import Rig
from marey.vision.image_crop import ImageSource, compute_extent
from marey.vision.pose_network import Pose
from marey.vision.tracking.detection import (
    MAX_DUPLICATE_DISTANCE,
    CameraGeometry,
    Detection,
    Detector,
    ImagesByCamera,
    PendingPoses,
    compute_median_distance,
)
from marey.vision.tracking.track_recorder import FrameBuffer

MAX_BYSTANDER_STEP = 0.3  # in body sizes, between two searches
_MAX_BYSTANDER_COUNT = 12
_MIN_RETURNING_SIZE_RATIO = 0.5  # of the subject's own, so far


@dataclass(frozen=True, eq=False)
class SceneScan:
    """The subject and the most prominent other detection, at a time when the whole scene was searched."""

    time: float
    segment: int
    """Incremented each time that the subject is detected anew rather than tracked."""
    subject: Detection
    competitor: Detection | None


@dataclass(frozen=True, eq=False)
class TrackHistory:
    """A subject's points at each time step, without its views."""

    times: Floats
    points: Floats
    step_duration_s: float
    """The maximum time difference between the frames of one time step."""

    def get_detection(self, time: float) -> Detection | None:
        row = int(np.searchsorted(self.times, time, "right")) - 1
        return Detection(self.points[row], {}) if row >= 0 and time - self.times[row] < self.step_duration_s else None

    def select_time_range(self, start: float, end: float) -> "TrackHistory":
        rows = slice(*np.searchsorted(self.times, [start - self.step_duration_s, end]))
        return TrackHistory(self.times[rows], self.points[rows], self.step_duration_s)


@dataclass(frozen=True, eq=False)
class TrackerState:
    """A tracker's state at one time, which can be stored and passed to another tracker."""

    subject: Detection | None = None
    """None while it is lost."""
    seen_at: float = -np.inf
    velocity: Floats | float = 0.0
    recent: Mapping[int, tuple[float, Pose]] = field(default_factory=dict)
    bystanders: Sequence[Detection] = ()
    sizes: Sequence[float] = ()
    """The subject's apparent size in the latest scene scans."""


def is_similar(first: Detection, second: Detection) -> bool:
    return (
        first.compute_distance(second) <= MAX_BYSTANDER_STEP and 0.6 < first.apparent_size / second.apparent_size < 1.67
    )


def merge_bystanders(seen: Sequence[Detection], known: Sequence[Detection]) -> list[Detection]:
    """Return `seen` plus the `known` bystanders that it lacks, since a search sometimes misses small individuals."""
    unseen = [other for other in known if not any(is_similar(other, detection) for detection in seen)]
    return [*seen, *unseen][:_MAX_BYSTANDER_COUNT]


def is_large_enough(detection: Detection, sizes: Sequence[float]) -> bool:
    """Whether this may be the returning subject, which had these apparent sizes."""
    return bool(detection.apparent_size >= _MIN_RETURNING_SIZE_RATIO * (np.median(sizes) if sizes else 0))


class CameraScheduler:
    """Selects the least recently used cameras whose optical axes are closest to perpendicular."""

    def __init__(self, rig: Rig | None, count: int) -> None:
        """`count` cameras are selected at each time step."""
        self.count = count
        axes = np.array([camera.rotation[2] for camera in rig] if rig else [[0, 0, 1]])
        self._crossing = np.linalg.norm(np.cross(axes[:, None], axes), axis=2)
        self._waited = np.ones(len(axes))

    def choose_cameras(self, cameras: Collection[int], count: int | None = None) -> list[int]:
        chosen: list[int] = []
        scores = np.ones(len(self._waited))
        for _ in range(min(count or self.count, len(cameras))):
            chosen.append(max(set(cameras) - set(chosen), key=lambda camera: self._waited[camera] * scores[camera]))
            scores = 0.2 + self._crossing[chosen].mean(axis=0)
        self._waited += 1
        self._waited[chosen] = 1
        return chosen


_RECENT_S = 0.06  # a slower camera's last pose still counts for this long
_MAX_END_ON_ASPECT_RATIO = 0.55  # width over height; a horse has 0.3 end-on, and 1.3 from the side
_HOLD_S = 0.3  # how long the last position is tried after the subject vanishes
_SEARCH_INTERVAL_S = 0.2
_FULL_SEARCH_INTERVAL_S = 0.55  # the searches between find only large individuals
_MAX_GROWTH_RATIO, _MAX_GROWTH_INTERVAL_S = 2.5, 1.0  # no individual's image grows faster
_MAX_STEP = 0.25  # in body sizes, from where the subject was expected
_JUMP_RATIO, _JUMP_RANGE = 4, (0.07, 0.15)  # of the usual view's step; in body sizes
_MAX_PREFETCH_ERROR = 0.07  # in body sizes; a crop that was predicted further off is cut again
_CONFIRMING_FRAME_COUNT = 3  # within _HOLD_S, this many frames of a new track must reach `least_confidence`

PosesByTime = dict[float, Mapping[int, Pose]]


@dataclass(eq=False)
class _Candidate:
    """A track that a search began, and that later frames have not yet confirmed."""

    time: float
    detection: Detection
    others: list[Detection]
    poses: PosesByTime
    frame_count: int = 0
    confident_frame_count: int = 0


class Tracker:
    """Crops each frame around the subject's last 3D points, and runs detection when the track is lost.

    Now and then it notes who else is there, so that it never takes one of them for the returning subject.
    """

    def __init__(
        self,
        detector: Detector,
        geometry: CameraGeometry,
        scheduler: CameraScheduler,
        scan_interval_s: float,
        avoid: Sequence[SceneScan] = (),
        taken: Sequence[TrackHistory] = (),
    ) -> None:
        """`avoid` holds the scene scans of a pass that tracked a bystander, `taken` other subjects."""
        self.scans: list[SceneScan] = []
        self.history: dict[float, Floats] = {}
        self._detector, self._geometry, self._scan_interval_s = detector, geometry, scan_interval_s
        self._avoid, self._taken = avoid, taken
        self._scheduler, self._thorough_at = scheduler, -np.inf
        self._subject: Detection | None = None
        self._seen_at = self._searched_at = -np.inf
        self._segment = self._keyframe_count = 0
        self._velocity: Floats | float = 0.0
        self._recent: dict[int, tuple[float, Pose]] = {}
        self._images: dict[int, ImageSource] = {}
        self._scanned_images: ImagesByCamera = {}
        self._bystanders: list[Detection] = []
        self._sizes: list[float] = []
        self._scanned_at = -np.inf
        self._scanned_subject: Detection | None = None
        self._pending: dict[float, tuple[Detection, list[int], PendingPoses]] = {}
        self._buffer: FrameBuffer[ImagesByCamera] = FrameBuffer()
        self._candidate: _Candidate | None = None

    def restore_state(self, state: TrackerState) -> None:
        """Continue from the `state` of another tracker."""
        self._subject, self._seen_at, self._velocity = state.subject, state.seen_at, state.velocity
        self._recent, self._bystanders, self._sizes = dict(state.recent), list(state.bystanders), list(state.sizes)

    def start_recording(self, time: float) -> TrackerState:
        """Discard the history before `time`, and return the state."""
        self.scans, self.history, self._segment = [], {}, 0
        return self._get_state(time)

    def export_state(self, time: float) -> TrackerState:
        """Return the state at `time`, with updated bystander positions."""
        if self._subject and not self._candidate and self._scanned_at < self._seen_at >= time - _RECENT_S:
            self._scan_scene(self._seen_at, self._subject)
        return self._get_state(time)

    def _get_state(self, time: float) -> TrackerState:
        subject = self._subject if time - self._seen_at <= _HOLD_S else None
        return TrackerState(
            subject, self._seen_at, self._velocity, {**self._recent}, [*self._bystanders], [*self._sizes]
        )

    @property
    def is_end_on(self) -> bool:
        """Whether a confirmed subject's keypoints are much taller than wide, as a quadruped's from ahead or behind."""
        if self._subject is None or self._candidate:
            return False
        widths, heights = np.array([np.ptp(pose.xy, axis=0) for pose in self._subject.poses.values()]).T
        return bool((widths < _MAX_END_ON_ASPECT_RATIO * heights).all())

    def submit_prefetch(self, time: float, images: ImagesByCamera) -> None:
        """Start the network on a later time step's frames, in crops predicted from the subject's latest position."""
        if expected := self._predict_subject(time):
            cameras = self._scheduler.choose_cameras(self._detector.list_viewing_cameras(expected, images))
            self._keyframe_count += time not in self._pending
            chosen_images = {camera: images[camera] for camera in cameras}
            get_poses = self._detector.submit_prediction(expected, chosen_images, self._keyframe_count)
            self._pending[time] = expected, cameras, get_poses

    def step(self, time: float, images: ImagesByCamera) -> PosesByTime:
        """Return the subject's poses at `time`, and also earlier ones if this step confirms a new track."""
        self._images.update(images)
        final_poses: PosesByTime = {}
        if (candidate := self._candidate) and time - candidate.time > _HOLD_S:
            # At a very low frame rate, the time ends before enough frames could confirm the track.
            is_confirmed = candidate.confident_frame_count == candidate.frame_count
            final_poses = self.finalize_candidate() if is_confirmed else self._reject_candidate(candidate)
        return final_poses | self._track_step(time, images)

    def _track_step(self, time: float, images: ImagesByCamera) -> PosesByTime:
        detection = self._track_subject(time, images) or (None if self._candidate else self._search_subject(time))
        if self._candidate:
            self._candidate.frame_count += 1
        if detection is None:
            if not self._candidate:
                self._buffer.append(time, images, sum(p.size[0] * p.size[1] for p in images.values()))
            return {}
        self._update_subject(time, detection, images)
        poses: PosesByTime = {time: _select_poses(detection, images)}
        if candidate := self._candidate:
            candidate.poses |= poses
            candidate.confident_frame_count += self._detector.is_confident(detection)
            is_confirmed = (
                candidate.confident_frame_count >= _CONFIRMING_FRAME_COUNT or not self._detector.needs_confirmation
            )
            return self.finalize_candidate() if is_confirmed else {}
        self._buffer.pop_all()
        if time - self._scanned_at >= self._scan_interval_s:
            self._scan_scene(time, detection)
        return poses

    def finalize_candidate(self) -> PosesByTime:
        """Accept any unconfirmed track as the subject. Return its poses, including those tracked backwards."""
        candidate, self._candidate = self._candidate, None
        if candidate is None:
            return {}
        self._segment += 1
        self._record_scan(candidate.time, candidate.detection, candidate.others)
        return self._track_backwards(candidate) | candidate.poses

    def _reject_candidate(self, candidate: _Candidate) -> PosesByTime:
        for time in candidate.poses:
            self.history.pop(time, None)
        self._candidate = self._subject = None
        return {}

    def _track_backwards(self, candidate: _Candidate) -> PosesByTime:
        backward = copy(self)
        poses: PosesByTime = {}
        backward._subject, backward._seen_at, backward._velocity = candidate.detection, candidate.time, 0.0
        backward._recent, backward._pending = {}, {}
        for time, images, _ in reversed(self._buffer.pop_all()):
            if detection := backward._track_subject(time, images):
                backward._update_subject(time, detection, images)
                poses[time] = _select_poses(detection, images)
        return poses

    def _scan_scene(self, time: float, subject: Detection) -> None:
        showing = self._select_search_images(self._detector.list_viewing_cameras(subject, self._images), 2)
        self._record_scan(time, subject, self._exclude_taken(time, self._detector.detect_others(subject, showing)))

    def _is_held(self, time: float) -> bool:
        return abs(time - self._seen_at) <= _HOLD_S

    def _predict_subject(self, time: float) -> Detection | None:
        """Return the subject extrapolated to `time` at constant velocity, or None if it is lost."""
        if self._subject is None or not self._is_held(time):
            return None
        return replace(self._subject, points=self._subject.points + self._velocity * (time - self._seen_at))

    def _track_subject(self, time: float, images: ImagesByCamera) -> Detection | None:
        expected = self._predict_subject(time)
        if expected and (
            time not in self._pending or expected.compute_distance(self._pending[time][0]) > _MAX_PREFETCH_ERROR
        ):
            self.submit_prefetch(time, images)
        pending = self._pending.pop(time, None)
        if pending is None or expected is None:
            return None
        recent = self._recent.items()
        poses = {c: pose for c, (then, pose) in recent if c not in images and abs(time - then) <= _RECENT_S}
        _, chosen, get_poses = pending
        if detection := self._locate_subject(poses := poses | get_poses(expected), chosen, expected):
            return next(iter(self._exclude_taken(time, [detection])), None)
        missing = [camera for camera in self._detector.list_viewing_cameras(expected, images) if camera not in chosen]
        poses |= self._detector.predict_at(expected, {camera: images[camera] for camera in missing})
        detection = self._locate_subject(poses, missing, expected)
        return next(iter(self._exclude_taken(time, [detection])), None) if detection else None

    def _locate_subject(
        self, poses: dict[int, Pose], cameras: Collection[int], expected: Detection
    ) -> Detection | None:
        """Return the detection from `poses`, if one of `cameras` shows it and it is near `expected`."""
        detection = self._geometry.locate_detection(self._drop_jumping_views(poses, expected))
        return (
            detection
            if detection and detection.poses.keys() & cameras and detection.compute_distance(expected) <= _MAX_STEP
            else None
        )

    def _drop_jumping_views(self, poses: dict[int, Pose], expected: Detection) -> dict[int, Pose]:
        """Drop the views that jump while two others do not: there, the network has switched to a neighbor."""
        if len(poses) < 3:
            return poses
        positions = [self._geometry.project_detection(camera, expected)[0] for camera in poses]
        jumps = np.array(
            [
                compute_median_distance(p.confident_xy, xy) / max(compute_extent(xy), 1)
                for p, xy in zip(poses.values(), positions, strict=True)
            ]
        )
        limit = np.clip(_JUMP_RATIO * np.median(jumps), *_JUMP_RANGE)
        steady = {camera: poses[camera] for camera, jump in zip(poses, jumps, strict=True) if jump <= limit}
        return steady if len(steady) >= 2 else poses

    def _exclude_taken(self, time: float, detections: list[Detection]) -> list[Detection]:
        taken = [detection for history in self._taken if (detection := history.get_detection(time))]
        return [
            detection
            for detection in detections
            if all(detection.compute_distance(other) > MAX_DUPLICATE_DISTANCE for other in taken)
        ]

    def _select_search_images(self, cameras: Collection[int], count: int) -> ImagesByCamera:
        """Return the latest images of `cameras`, or of `count` of them if cameras are interleaved."""
        few = self._scheduler.count < len(self._images)
        return {
            camera: self._images[camera]
            for camera in (self._scheduler.choose_cameras(cameras, count) if few else cameras)
        }

    def _search_subject(self, time: float) -> Detection | None:
        if time - self._searched_at < _SEARCH_INTERVAL_S and not self._detector.single_instance:
            return None
        self._searched_at = time
        if time - self._thorough_at >= _FULL_SEARCH_INTERVAL_S:
            self._thorough_at, detections = time, self._detector.detect_all(self._select_search_images(self._images, 5))
        else:
            detections = self._detector.detect_large(self._select_search_images(self._images, 4))
        detections, known = self._exclude_taken(time, detections), list(self._bystanders)
        if self._detector.single_instance:
            known, self._scanned_images = [], {}
        if self._avoid:
            known.append(min(self._avoid, key=lambda scan: abs(scan.time - time)).subject)
        bystanders = [
            detection
            for detection in detections
            if any(is_similar(detection, o) for o in known) or self._is_stationary_bystander(detection)
        ]
        sizes = self._sizes or [
            scan.competitor.apparent_size
            for scan in self._avoid
            if scan.competitor and not is_large_enough(scan.subject, [scan.competitor.apparent_size])
        ]
        large = [
            detection for detection in detections if is_large_enough(detection, sizes) or self._detector.single_instance
        ]
        subject = next((detection for detection in large if detection not in bystanders), None)
        if subject is None:
            self._bystanders = merge_bystanders(bystanders, self._bystanders)
            if bystanders:
                self._record_dominant_bystander(time, bystanders[0])
            return None
        if self._is_impossible_growth(time, subject):
            self._record_dominant_bystander(time, subject)
        self._candidate = _Candidate(
            time, subject, [detection for detection in detections if detection is not subject], {}
        )
        return subject

    def _is_impossible_growth(self, time: float, detection: Detection) -> bool:
        """Whether `detection` is too large to be the subject that was lost a moment ago."""
        if self._subject is None or time - self._seen_at > _MAX_GROWTH_INTERVAL_S:
            return False
        size, last_size = (
            max(compute_extent(pose.xy) for pose in item.poses.values()) for item in (detection, self._subject)
        )
        return size > _MAX_GROWTH_RATIO * last_size

    def _record_dominant_bystander(self, time: float, bystander: Detection) -> None:
        """Add a scan if `bystander` is over twice the size of the lost subject.

        The scans then show that the track was of a background individual, also where the foreground one hid it.
        """
        if self.scans and (self.scans[-1].competitor is None or time - self.scans[-1].time >= _FULL_SEARCH_INTERVAL_S):
            last_scan = self.scans[-1]
            if max(self._sizes) < _MIN_RETURNING_SIZE_RATIO * bystander.apparent_size:
                self.scans.append(replace(last_scan, time=time, competitor=bystander))

    def _is_stationary_bystander(self, detection: Detection) -> bool:
        """Whether the last scene scan shows this instance at the same position, apart from the subject."""
        then = self._geometry.locate_detection(self._detector.predict_at(detection, self._scanned_images))
        subject = self._scanned_subject
        return bool(
            then and subject and is_similar(then, detection) and then.compute_distance(subject) > MAX_BYSTANDER_STEP
        )

    def _update_subject(self, time: float, detection: Detection, images: ImagesByCamera) -> None:
        if self._subject and self._is_held(time) and detection.compute_distance(self._subject) <= _MAX_STEP:
            moved = np.nanmean(detection.points - self._subject.points, axis=0)
            gain = 0.3 if np.any(self._velocity) else 0.8
            self._velocity = (1 - gain) * self._velocity + gain * moved / (time - self._seen_at)
        else:
            self._velocity = 0.0
        self._subject, self._seen_at, self.history[time] = detection, time, detection.points.astype(np.float32)
        self._recent.update({camera: (time, pose) for camera, pose in detection.poses.items() if camera in images})

    def _record_scan(self, time: float, subject: Detection, others: list[Detection]) -> None:
        self.scans.append(SceneScan(time, self._segment, subject, others[0] if others else None))
        self._scanned_images, self._scanned_at, self._scanned_subject = dict(self._images), time, subject
        self._sizes.append(subject.apparent_size)
        self._bystanders = merge_bystanders(others, self._bystanders)


def _select_poses(detection: Detection, images: ImagesByCamera) -> Mapping[int, Pose]:
    return {camera: pose for camera, pose in detection.poses.items() if camera in images}
