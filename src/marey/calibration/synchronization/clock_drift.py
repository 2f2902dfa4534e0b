"""Checks of synchronized clocks: each camera's drift relative to the first, and whether a camera of undetermined offset
is aligned.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import pairwise

import numpy as np

from marey.calibration.synchronization.epipolar_cost import compute_epipolar_residuals, fit_lags
from marey.calibration.synchronization.keypoint_tracks import (
    KeypointTrack,
    build_tracks,
    reduce_long_recording,
    select_representative_keypoints,
)
from marey.calibration.synchronization.lag_search import (
    DOUBLE_RESIDUAL_COST,
    MIN_MOTION_SIGNIFICANCE,
    POOR_FIT_COST,
    TIME_BLOCK_COUNT,
    LocalMinimum,
    compute_track_matrix,
    estimate_lag_update,
)
from marey.calibration.synchronization.offsets import compute_standard_error
from marey.core.arrays import Floats
from marey.core.keypoints import Keypoints
from marey.core.parallel import map_in_threads
from marey.core.rig import Rig

_WINDOW_COUNTS = (4, 8)
_WINDOW_FRAMES = (24, 150)
_WINDOW_SAMPLES = 300
_MAX_DRIFT_FRACTION = 0.03  # of the elapsed time
_LAG_RANGE_S = (0.3, 2.0)
_MIN_SIGNIFICANCE = 5.0  # standard errors of the slope
_MIN_DRIFT_FRAMES = 0.3  # over the whole recording
_MIN_JUMP_S, _MIN_JUMP_FRAMES = 0.05, 2.0
_MIN_JUMP_GAIN = 0.8  # in the sum of the windows' costs; three times that if a drift is significant too


@dataclass(frozen=True)
class Drift:
    """The correction of one camera's clock: `time * scale + shift`."""

    scale: float = 1.0
    shift: float = 0.0
    has_jumps: bool = False
    """Whether no linear correction fits, as when frames were lost without a trace in the timestamps."""


_MIN_TRIGGERED_CAMERA_COUNT, _MOBILITY_SAMPLE_FRAMES, _TRIGGER_COST_SAMPLES = 3, 100, 1000
_MAX_TRIGGER_LAG_FRAMES, _MAX_TRIGGER_BLOCK_LAG_FRAMES = 0.1, 0.3
_MAX_BLOCK_RESIDUAL_RATIO = 2.0


def is_triggered_together(keypoints: Sequence[Keypoints], rig: Rig) -> bool:
    """Whether all cameras agree to a tenth of a frame as they are, and stay in step, so that no lag search is needed.

    On a treadmill, two cameras may agree by chance a whole stride apart, so three are required.
    """
    if len(rig) < _MIN_TRIGGERED_CAMERA_COUNT:
        return False
    tracks = build_tracks(select_representative_keypoints(keypoints, _MOBILITY_SAMPLE_FRAMES), rig)
    lags = [0.0]
    for (a, camera_a), (b, camera_b) in pairwise(zip(tracks, rig, strict=True)):
        if a is None or b is None:
            return False
        lag, matrix = (a.start - b.start) / a.step, compute_track_matrix(a, b, camera_a, camera_b)
        fit = fit_lags(a, b, np.array([lag]), matrix, _TRIGGER_COST_SAMPLES)
        if not (fit.costs[0] < POOR_FIT_COST and fit.overlaps[0] > min(a.count, b.count) / 2):
            return False
        if _has_poor_time_block(a, b, lag, matrix):
            return False
        update = estimate_lag_update(LocalMinimum(a, b, lag, matrix, 0.0, a.count, a.count, True, 0.0), 0.0)
        if update.row is None or update.significance < MIN_MOTION_SIGNIFICANCE:
            return False
        lags.append(lags[-1] + update.row[0] / a.step)
        block_lags = TIME_BLOCK_COUNT * update.row[1 : 1 + TIME_BLOCK_COUNT] / a.step
        if np.ptp(lags) > _MAX_TRIGGER_LAG_FRAMES or np.abs(block_lags).max() > _MAX_TRIGGER_BLOCK_LAG_FRAMES:
            return False
    return True


def _has_poor_time_block(a: KeypointTrack, b: KeypointTrack, lag: float, matrix: Floats) -> bool:
    """Whether a block of time has much larger residuals than the best, as after a lag too large for a Newton step."""
    sample_indices = a.samples[0][np.argsort(a.samples[0][:, 1])]
    residuals = np.abs(compute_epipolar_residuals(a, b, lag, matrix, sample_indices)[0])
    levels = [np.quantile(block, 0.75) for block in np.array_split(residuals[np.isfinite(residuals)], TIME_BLOCK_COUNT)]
    return bool(max(levels) > _MAX_BLOCK_RESIDUAL_RATIO * min(levels))


def estimate_drifts(keypoints: Sequence[Keypoints], rig: Rig) -> list[Drift]:
    """Compare each camera with the first. `keypoints` have their offsets applied already."""
    reference, *tracks = build_tracks(reduce_long_recording(keypoints), rig)

    def estimate_camera_drift(index: int) -> Drift:
        if reference is None or (track := tracks[index]) is None:
            return Drift()
        return _estimate_drift(reference, track, compute_track_matrix(reference, track, rig[0], rig[index + 1]))

    return [Drift(), *map_in_threads(estimate_camera_drift, range(len(tracks)))]


def _estimate_drift(reference: KeypointTrack, track: KeypointTrack, matrix: Floats) -> Drift:
    windows = _split_windows(reference, track)
    if len(windows) < _WINDOW_COUNTS[0]:
        return Drift()
    step = track.step
    centres = np.array([window.start + step * window.xy.shape[1] / 2 for window in windows])
    max_lag = round(np.clip(_MAX_DRIFT_FRACTION * np.ptp(centres), *_LAG_RANGE_S) / step)
    lags = np.arange(-max_lag, max_lag + 1.0)
    base_lags = [(window.start - track.start) / step for window in windows]
    pairs = list(zip(windows, base_lags, strict=True))
    costs = np.array([fit_lags(window, track, base + lags, matrix, _WINDOW_SAMPLES).costs for window, base in pairs])
    costs = np.minimum(costs, POOR_FIT_COST + DOUBLE_RESIDUAL_COST)
    line = _search_line(costs, centres, max_lag, _MAX_DRIFT_FRACTION * np.ptp(centres) / step)
    line_costs = costs[np.arange(len(costs)), line.round().astype(int) + max_lag]
    if np.quantile(line_costs, 0.25) > POOR_FIT_COST:
        return Drift()
    jump_gain = _compute_jump_gain(costs, line_costs, max(_MIN_JUMP_FRAMES, _MIN_JUMP_S / step))
    measured = np.array([_measure_lag(w, track, matrix, base, lag) for (w, base), lag in zip(pairs, line, strict=True)])
    drift = _fit_drift(centres, measured[:, 0], measured[:, 1], step)
    return Drift(has_jumps=True) if jump_gain > _MIN_JUMP_GAIN * (1 if drift.scale == 1 else 3) else drift


def _split_windows(reference: KeypointTrack, track: KeypointTrack) -> list[KeypointTrack]:
    """Return windows of `reference`, spread evenly over the time that both tracks cover."""
    first = max(round((track.start - reference.start) / track.step), 0)
    stop = min(round((track.start - reference.start) / track.step) + track.xy.shape[1], reference.xy.shape[1])
    count = min((stop - first) // _WINDOW_FRAMES[0], _WINDOW_COUNTS[1])
    if count < 1:
        return []
    length = min((stop - first) // count, _WINDOW_FRAMES[1])
    windows = (
        replace(reference, start=reference.start + row * track.step, xy=reference.xy[:, row : row + length].copy())
        for row in np.linspace(first, stop - length, count).astype(int)
    )
    return [window for window in windows if window.count >= _WINDOW_SAMPLES / 4]


def _search_line(costs: Floats, centres: Floats, max_lag: int, max_change: float) -> Floats:
    """Return each window's lag on the straight line with the least total cost in `costs` (windows × lags)."""
    first, last = np.mgrid[-max_lag : max_lag + 1, -max_lag : max_lag + 1].reshape(2, -1, 1)
    lines = first + (last - first) * (centres - centres[0]) / np.ptp(centres)
    lines = lines[np.abs(last - first)[:, 0] <= max_change + 1]
    totals = costs[np.arange(len(costs)), lines.round().astype(int) + max_lag].mean(axis=1)
    # Identical strides give parallel lines of equal cost. The one nearest to the current offset is taken.
    return np.asarray(lines[np.argmin(totals + 0.3 * np.abs(lines).mean(axis=1) / max_lag)])


def _compute_jump_gain(costs: Floats, line_costs: Floats, min_jump: float) -> float:
    """Return how much better than the line two constant lags fit, if they are at least `min_jump` frames apart."""
    before = np.cumsum(costs, axis=0)[:-1]
    after = costs.sum(axis=0) - before
    is_jump = np.abs(before.argmin(axis=1) - after.argmin(axis=1)) >= min_jump
    return float(line_costs.sum() - (before.min(axis=1) + after.min(axis=1))[is_jump].min(initial=np.inf))


def _measure_lag(
    window: KeypointTrack, track: KeypointTrack, matrix: Floats, base_lag: float, lag: float
) -> tuple[float, float]:
    """Refine `lag` in one window. Return the seconds to add to the times of `track`, and their standard error."""
    minimum = LocalMinimum(window, track, base_lag, matrix, 0.0, window.count, window.count, True, 0.0)
    seconds, error = -lag * track.step, np.inf
    for _ in range(3):
        if (row := estimate_lag_update(minimum, seconds).row) is None:
            return seconds, np.inf
        seconds += float(np.clip(row[0], -track.step, track.step))
        error = max(float(compute_standard_error(row)), 0.01 * track.step)
        if abs(row[0]) < max(error, 0.1 * track.step):
            break
    return seconds, error


def _fit_drift(times: Floats, offsets: Floats, errors: Floats, step: float) -> Drift:
    """Fit a weighted line to the windows' `offsets`, and keep it only if its slope is significant."""
    valid = np.isfinite(errors)
    if valid.sum() < _WINDOW_COUNTS[0]:
        return Drift()
    times, offsets, errors = times[valid], offsets[valid], errors[valid]
    (slope, intercept), covariance = np.polyfit(times, offsets, 1, w=1 / errors, cov="unscaled")
    dispersion = (((offsets - slope * times - intercept) / errors) ** 2).sum() / (len(times) - 2)
    standard_error = np.sqrt(covariance[0, 0] * max(dispersion, 1))
    if abs(slope) < max(_MIN_SIGNIFICANCE * standard_error, _MIN_DRIFT_FRAMES * step / np.ptp(times)):
        return Drift()
    return Drift(float(1 / (1 - slope)), float(intercept / (1 - slope)))


_MAX_LAG_S = 0.5
_TOLERANCE_S = 0.04
_DISTANT_S = 0.15
_MIN_CONTRAST = 2 * np.log(1.1)  # a tenth more distance
_SAMPLE_COUNT = 1500
_MAX_REFERENCES = 3


class Alignment(Enum):
    SYNCHRONIZED = auto()
    UNSYNCHRONIZED = auto()
    UNKNOWN = auto()


def verify_alignment(keypoints: Sequence[Keypoints], rig: Rig, references: Sequence[int]) -> list[Alignment]:
    """Judge each camera against the cameras at the indices `references`. `keypoints` are on one clock.

    A camera in which the subject does not move counts as in step, since no offset would change its keypoints.
    """
    tracks = build_tracks(reduce_long_recording(keypoints), rig)
    moving = [(other, rig[index]) for index in references if (other := tracks[index])][:_MAX_REFERENCES]
    alignments = []
    for index, (track, camera) in enumerate(zip(tracks, rig, strict=True)):
        if index in references or track is None or not moving:
            alignments.append(Alignment.SYNCHRONIZED)
            continue
        lags = np.arange(-round(_MAX_LAG_S / track.step), round(_MAX_LAG_S / track.step) + 1.0)
        profiles = []
        for other, other_camera in moving:
            matrix = compute_track_matrix(other, track, other_camera, camera)
            costs = fit_lags(other, track, (other.start - track.start) / track.step + lags, matrix, _SAMPLE_COUNT).costs
            profiles += [costs] if np.isfinite(costs[len(lags) // 2]) else []
        alignments.append(
            _classify_alignment(np.mean(profiles, axis=0), lags, track.step) if profiles else Alignment.UNKNOWN
        )
    return alignments


def _classify_alignment(costs: Floats, lags: Floats, step: float) -> Alignment:
    """Classify as synchronized if lag 0 fits well, no other lag fits better, and the cost rises on both sides."""
    current, near = costs[lags == 0][0], costs[np.abs(lags) <= max(_TOLERANCE_S / step, 1)].min()
    if near > POOR_FIT_COST or near - costs.min() > DOUBLE_RESIDUAL_COST / 2:
        return Alignment.UNSYNCHRONIZED
    sides = [costs[(sign * lags > 0) & (sign * lags <= max(_DISTANT_S / step, 2))] for sign in (-1, 1)]
    has_contrast = all(len(side) and side.max() > current + _MIN_CONTRAST for side in sides)
    return Alignment.SYNCHRONIZED if has_contrast and current - costs.min() < _MIN_CONTRAST else Alignment.UNKNOWN
