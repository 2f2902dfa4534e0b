"""Each camera's keypoints resampled at one uniform rate, in units of the subject's size."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from marey.cameras.projection import undistort_points
from marey.core.arrays import Bools, Floats, Ints, compute_nanmean, compute_nanquantile
from marey.core.chunking import MAX_UNCHUNKED_FRAME_COUNT, is_long_recording
from marey.core.keypoints import Keypoints
from marey.core.name_matching import get_mirror_indices
from marey.core.parallel import map_in_threads
from marey.core.resampling import estimate_sample_interval, interpolate_cubic
from marey.core.rig import Camera, Rig
from marey.reconstruction.clock import MAX_SPARSENESS
from marey.reconstruction.triangulation import MIN_CONFIDENCE

_MOBILITY_RANKS = np.array([0, 0.08, 0.2, 0.4, 0.7])  # among the points that are often seen, the most mobile first
_MIN_RELATIVE_VISIBILITY = 0.5  # as the point that is seen most


def reduce_long_recording(keypoints: Sequence[Keypoints]) -> Sequence[Keypoints]:
    """Return the representative keypoints of a long recording, and all keypoints of any other."""
    is_long = is_long_recording(max(len(view.times) for view in keypoints))
    return select_representative_keypoints(keypoints, MAX_UNCHUNKED_FRAME_COUNT) if is_long else keypoints


def select_representative_keypoints(keypoints: Sequence[Keypoints], sample_frame_count: int) -> Sequence[Keypoints]:
    """Keep up to five keypoints from all over the body, and their contralateral ones."""
    names = keypoints[0].names
    if len(names) <= 2 * len(_MOBILITY_RANKS):
        return keypoints
    samples = [view.at(slice(None, None, len(view.times) // sample_frame_count + 1)) for view in keypoints]
    seen, mobility = np.sum([_compute_visibility_and_mobility(sample) for sample in samples], axis=0)
    mirror_indices, order = get_mirror_indices(names), np.argsort(-mobility / np.maximum(seen, 1))
    order = order[seen[order] >= _MIN_RELATIVE_VISIBILITY * seen.max()]
    chosen = order[(_MOBILITY_RANKS * len(order)).astype(int)]
    kept = np.union1d(chosen, mirror_indices[chosen])
    kept_names = tuple(names[point] for point in kept)
    return [
        replace(view, names=kept_names, xy=view.xy[:, kept], confidence=view.confidence[:, kept]) for view in keypoints
    ]


def _compute_visibility_and_mobility(view: Keypoints) -> Floats:
    """Compute 2 × points: how often each is visible, and its summed distance from its mean position in the body."""
    confident = view.confidence >= MIN_CONFIDENCE
    xy = np.where(confident[..., None], view.xy, np.nan)
    poses = xy - compute_nanmean(xy, 1)[:, None]
    return np.array([confident.sum(axis=0), np.nansum(np.abs(poses - compute_nanmean(poses)), axis=(0, 2))])


MIN_TRACK_FRAMES = 8
MAX_SAMPLE_COUNT = 16_000
_MAX_GAP_INTERVALS = 3.2  # in the camera's usual intervals
_HALF_BAND_TAPS = np.array([-1, 0, 9, 16, 9, 0, -1]) / 32
_SMOOTHING_TAPS = np.array([1, 2, 1]) / 4
_MAX_PERIODIC_DISTANCE = 0.5  # of the reach; half a period moves the most mobile keypoints by twice the reach
_MAX_STATIONARY_DRIFT = 0.12  # of the subject's size
_MIN_MOTION_AMPLITUDE = 0.03  # of the subject's size; below it, a keypoint counts as stationary


@dataclass(frozen=True, eq=False)
class KeypointTrack:
    start: float
    """The camera's own time at the first frame."""
    step: float
    xy: Floats
    """Points × frames × 2: cubic B-splines' coefficients, blurred so that noise is alike at any fraction of a frame.

    Interpolation would average noise away between frames only, and so draw every lag towards a half.
    """
    image_from_track: Floats
    """3 × 3, to normalised coordinates, or to pixels where there is no calibration."""
    has_jumps: bool
    """Whether keypoints leap now and then, as they do when limbs are mistaken."""

    @cached_property
    def positions(self) -> Floats:
        """Points × (frames − 2) × 2: the splines at the inner frames."""
        return (self.xy[:, :-2] + 4 * self.xy[:, 1:-1] + self.xy[:, 2:]) / 6

    @cached_property
    def count(self) -> int:
        return int(np.isfinite(self.positions[..., 0]).sum())

    @property
    def amplitude(self) -> float:
        """The 98th percentile of the keypoints' distances from their mean positions."""
        sample_indices, xy = self.samples
        complex_xy, points = xy[:, 0] + 1j * xy[:, 1], sample_indices[:, 0]
        sums = np.bincount(points, complex_xy.real) + 1j * np.bincount(points, complex_xy.imag)
        return (
            float(np.quantile(np.abs(complex_xy - sums[points] / np.bincount(points)[points]), 0.98))
            if len(xy)
            else 0.0
        )

    @cached_property
    def is_stationary(self) -> bool:
        """Whether the keypoints have the same mean positions in the first and the last third of their frames."""
        rows = np.flatnonzero(np.isfinite(self.positions[..., 0]).any(axis=0))
        first, _, last = (compute_nanmean(self.positions[:, part], 1) for part in np.array_split(rows, 3))
        return compute_nanquantile(np.linalg.norm(last - first, axis=1)) < _MAX_STATIONARY_DRIFT

    def is_periodic(self, period: float) -> bool:
        """Whether the keypoints return to their positions after `period` seconds, relative to how far they move."""
        (points, frames), positions = self.samples[0].T, self.samples[1]
        later = frames - 1 + round(period / self.step)
        inside = later < self.positions.shape[1]
        distances = np.linalg.norm(self.positions[points[inside], later[inside]] - positions[inside], axis=1)
        return compute_nanquantile(distances, 0.9) < _MAX_PERIODIC_DISTANCE * self.amplitude

    @cached_property
    def samples(self) -> tuple[Ints, Floats]:
        """(point, frame) indices and positions of keypoints in random order, so that any prefix is a random sample."""
        present = np.flatnonzero(np.isfinite(self.positions[..., 0]))
        chosen = np.random.default_rng(0).choice(present, min(len(present), MAX_SAMPLE_COUNT), replace=False)
        points, frames = np.divmod(chosen, self.positions.shape[1])
        return np.column_stack([points, frames + 1]), self.positions[points, frames]


def build_tracks(keypoints: Sequence[Keypoints], rig: Rig | None) -> list[KeypointTrack | None]:
    """Build tracks at the slowest camera's rate; None for a camera that hardly sees the subject move."""
    cameras = rig or [None] * len(keypoints)
    observations = map_in_threads(lambda pair: _extract_observations(*pair), list(zip(keypoints, cameras, strict=True)))
    intervals = [_estimate_sampling_interval(times) for times, _ in observations if len(times) >= MIN_TRACK_FRAMES]
    step = min(max(intervals), 2.5 * float(np.median(intervals))) if intervals else 0.0
    return map_in_threads(lambda pair: _build_track(*pair, step), observations)


def _extract_observations(view: Keypoints, camera: Camera | None) -> tuple[Floats, Floats]:
    """Return times and positions in the frames that show the subject."""
    confident = (view.confidence >= MIN_CONFIDENCE) & np.isfinite(view.xy[..., 0])
    rows = confident.any(axis=1) & (np.diff(view.times, prepend=-np.inf) > 0)
    xy = np.where(confident[rows, :, None], view.xy[rows], np.nan)
    return view.times[rows], undistort_points(camera, xy) if camera else xy


def _estimate_sampling_interval(times: Floats) -> float:
    """Return the frame interval, or the mean time between observations if the camera skips many frames."""
    intervals, frame = np.diff(times), estimate_sample_interval(times)
    mean = float(intervals[intervals <= 4 * np.quantile(intervals, 0.75)].mean())
    return mean if mean > 1.25 * frame else frame


def _build_track(times: Floats, xy: Floats, step: float) -> KeypointTrack | None:
    if len(times) < MIN_TRACK_FRAMES:
        return None
    subsample = xy[:: len(xy) // 100 + 1]
    subsample = subsample[np.isfinite(subsample).any(axis=(1, 2))]
    if not len(subsample) or not 4 < np.ptp(times) / step < MAX_SPARSENESS * len(times):
        return None
    low, high = np.fmin.reduce(subsample, axis=1), np.fmax.reduce(subsample, axis=1)
    centre = np.median(low + high, axis=0) / 2
    size = max(np.median(np.hypot(*(high - low).T)), 0.05 * np.hypot(*np.std(low, axis=0))) or 1.0
    interval = _estimate_sampling_interval(times)
    fine = step / 2 if interval < 0.8 * step else step
    grid = times[0] + fine * np.arange(int(np.ptp(times) / fine + 0.01) + 1)
    paths = (np.ascontiguousarray(xy.transpose(1, 0, 2)) - centre) / size
    even = np.stack([_resample_path(times, path, grid, _MAX_GAP_INTERVALS * interval) for path in paths])
    if fine < step:  # a faster camera's extra frames average its noise
        even = _apply_fir_filter(even, _HALF_BAND_TAPS)[:, ::2]
    image_from_track = np.array([[size, 0, centre[0]], [0, size, centre[1]], [0, 0, 1]])
    track = KeypointTrack(
        float(times[0]),
        step,
        np.ascontiguousarray(_apply_fir_filter(even, _SMOOTHING_TAPS)),
        image_from_track,
        _has_jumps(xy),
    )
    return track if track.amplitude > _MIN_MOTION_AMPLITUDE else None


def _resample_path(times: Floats, path: Floats, grid: Floats, max_gap: float) -> Floats:
    rows = np.flatnonzero(np.isfinite(path[:, 0]))
    if len(rows) < MIN_TRACK_FRAMES:
        return np.full((len(grid), 2), np.nan)
    rows = rows[~_detect_spikes(path[rows, 0] + 1j * path[rows, 1])]
    times, path = times[rows], path[rows]
    if len(times) == len(grid) and np.abs(times - grid).max() < 1e-3 * max_gap:
        return path
    spans = np.diff(times, prepend=-np.inf, append=np.inf)[np.searchsorted(times, grid + 1e-3 * max_gap)]
    return np.where(spans[:, None] <= max_gap, interpolate_cubic(times, path, grid), np.nan)


def _has_jumps(xy: Floats) -> bool:
    rows = np.arange(1, len(xy) - 1, len(xy) // 500 + 1)
    bends = np.sort(np.abs(xy[rows - 1] - 2 * xy[rows] + xy[rows + 1]).sum(axis=2), axis=0)
    typical = bends[np.isfinite(bends).sum(axis=0) * 3 // 4, np.arange(bends.shape[1])]
    return bool((bends > 5 * typical).mean() > 0.003)


def _apply_fir_filter(paths: Floats, taps: Floats) -> Floats:
    """Convolve `paths` with `taps`; samples near an end or a gap are unchanged."""
    padded = np.pad(paths, ((0, 0), (len(taps) // 2,) * 2, (0, 0)), constant_values=np.nan)
    low = sum(tap * padded[:, index : index + paths.shape[1]] for index, tap in enumerate(taps))
    return np.where(np.isnan(low), paths, low)


def _detect_spikes(path: Floats) -> Bools:
    """Detect where the complex `path` jumps away and back by more than its typical step."""
    steps = np.abs(np.diff(path))
    typical = np.partition(steps, len(steps) * 2 // 3)[len(steps) * 2 // 3]
    return np.r_[False, np.minimum(steps[:-1], steps[1:]) > np.abs(path[2:] - path[:-2]) + 2 * typical, False]
