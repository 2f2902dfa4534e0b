"""Search for the lag between two cameras: a coarse-to-fine scan of the epipolar cost, and its sub-frame refinement.

Keypoint bias and calibration error also give residuals, which a slow movement can turn into a lag of several frames.
They hardly change within a quarter of a second, so the refinement uses the change of the residuals over that time.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter

import numpy as np

from marey.calibration.epipolar import compute_essential_matrix
from marey.calibration.synchronization.epipolar_cost import (
    CAUCHY_SCALE,
    RECTIFIED_MATRIX,
    LagFits,
    compute_epipolar_residuals,
    fit_lags,
    to_log_cost,
)
from marey.calibration.synchronization.keypoint_tracks import MAX_SAMPLE_COUNT, KeypointTrack
from marey.core.arrays import Floats, Ints
from marey.core.rig import Camera

SAMPLING_SD = 2.0
"""Of a cost that rests on one sample."""
_SCAN_SAMPLE_COUNT, _LAG_BATCH_SIZE = 100, 4096
_NEARBY_S = 0.15
_MAX_MINIMA = 2000
_REFINEMENT_SCHEDULE = (
    (500, 3, None),
    (2500, 2, 32),
    (MAX_SAMPLE_COUNT, 0, 4),
)  # samples, steps, and the most candidates


@dataclass(frozen=True, eq=False)
class LocalMinimum:
    """A local minimum of the epipolar cost over the lag."""

    a: KeypointTrack
    b: KeypointTrack
    lag: float
    matrix: Floats
    cost: float
    overlap: float
    samples: int
    calibrated: bool
    median_cost: float
    """The median cost of all lags."""

    @property
    def seconds(self) -> float:
        """What is added to the second camera's times to get the first's."""
        return self.a.start - self.b.start - self.lag * self.a.step

    @property
    def penalized_cost(self) -> float:
        """The cost, with a penalty for a short overlap, which often fits by chance."""
        return self.cost - float(np.log(self.overlap))


def find_local_minima(a: KeypointTrack, b: KeypointTrack, matrix: Floats | None, likely: Floats) -> list[LocalMinimum]:
    """Find the local minima over all lags. Without `matrix`, one is fitted at each lag. Those nearest to the `likely`
    seconds are always included.
    """
    scan = _scan_lags(a, b, matrix)
    minimum_rows = _find_significant_minima(scan.costs, round(_NEARBY_S / a.step))
    if not len(minimum_rows):
        return []
    median_cost = float(np.median(scan.costs[np.isfinite(scan.costs)]))
    max_count = min(8 + len(scan.lags) // 24, _MAX_MINIMA)
    return _refine_minima(
        a, b, scan.select_rows(minimum_rows), likely, max_count=max_count, free=matrix is None, median_cost=median_cost
    )


def refit_minima(minima: Sequence[LocalMinimum], likely: Floats) -> list[LocalMinimum]:
    """Refit the `minima` of a calibration that nearly fits, each with its own geometry."""
    starts = LagFits(*map(np.array, zip(*((v.lag, v.matrix, v.cost, v.overlap) for v in minima), strict=True)))
    return _refine_minima(
        minima[0].a, minima[0].b, starts, likely, max_count=len(minima), free=True, median_cost=minima[0].median_cost
    )


def _refine_minima(
    a: KeypointTrack,
    b: KeypointTrack,
    starts: LagFits,
    likely: Floats,
    *,
    max_count: int,
    free: bool,
    median_cost: float,
) -> list[LocalMinimum]:
    """Refine the `max_count` most promising `starts`, and those nearest to the `likely` seconds."""
    given = np.abs(starts.lags - (a.start - b.start - likely[:, None]) / a.step).argmin(axis=1)
    fits = starts.select_rows(np.r_[given, np.argsort(_rank_fits(starts, np.arange(len(starts.lags))))[:max_count]])
    samples = np.zeros(len(fits.lags), int)
    for count, steps, kept in _REFINEMENT_SCHEDULE:
        rows = _select_contenders(fits, samples, kept, len(given)) if kept else np.arange(len(samples))
        better = fit_lags(a, b, fits.lags[rows], fits.matrices[rows], count, lag_steps=steps, matrix_steps=steps * free)
        for name, values in vars(better).items():
            getattr(fits, name)[rows] = values
        samples[rows] = count
    return [
        LocalMinimum(
            a, b, fits.lags[i], fits.matrices[i], fits.costs[i], fits.overlaps[i], samples[i], not free, median_cost
        )
        for i in _deduplicate_minima(fits, np.lexsort([fits.costs, -samples]))
    ]


def _scan_lags(a: KeypointTrack, b: KeypointTrack, matrix: Floats | None) -> LagFits:
    every = np.arange(-a.xy.shape[1], b.xy.shape[1], 1.0)
    start, steps = (RECTIFIED_MATRIX, 3) if matrix is None else (matrix, 0)
    parts = np.array_split(every, len(every) // _LAG_BATCH_SIZE + 1)
    scans = [vars(fit_lags(a, b, part, start, _SCAN_SAMPLE_COUNT, matrix_steps=steps)).values() for part in parts]
    return LagFits(*map(np.concatenate, zip(*scans, strict=True)))


def _find_significant_minima(costs: Floats, nearby: int) -> Ints:
    """Find the local minima of `costs`, except sampling noise on the slope of a deeper one."""
    minimum_rows = np.flatnonzero(np.isfinite(costs) & (costs < np.roll(costs, 1)) & (costs <= np.roll(costs, -1)))
    around = costs[(minimum_rows[:, None, None] + np.outer([-1, 1], np.arange(nearby + 1))).clip(0, len(costs) - 1)]
    around -= costs[minimum_rows, None, None]
    barriers = around.max(axis=2).min(axis=1)
    return minimum_rows[(around.min(axis=(1, 2)) == 0) | (barriers > 3 * SAMPLING_SD / np.sqrt(_SCAN_SAMPLE_COUNT))]


def _compute_selection_costs(fits: LagFits, rows: Ints) -> Floats:
    """Compute 2 × rows: the cost and the penalized cost, either of which may identify the true lag."""
    return np.array([fits.costs[rows], fits.costs[rows] - np.log(fits.overlaps[rows])])


def _rank_fits(fits: LagFits, rows: Ints) -> Ints:
    return np.asarray(_compute_selection_costs(fits, rows).argsort(axis=1).argsort(axis=1).min(axis=0))


def _select_contenders(fits: LagFits, samples: Ints, max_count: int, given: int) -> Ints:
    """Select the rows that more samples could still show to be the best."""
    rows = _deduplicate_minima(fits, np.argsort(fits.costs))
    measures = _compute_selection_costs(fits, rows)
    behind = (measures - measures.min(axis=1, keepdims=True, initial=np.inf)).min(axis=0)
    return rows[
        (behind < 5 * SAMPLING_SD / np.sqrt(samples[rows])) & ((_rank_fits(fits, rows) < max_count) | (rows < given))
    ]


def _deduplicate_minima(fits: LagFits, order: Ints) -> Ints:
    """Keep the first row, in `order`, of those that converged to each minimum."""
    order = order[np.isfinite(fits.costs[order])]
    rising = np.argsort(fits.lags[order])
    minimum_index = np.empty(len(order), int)
    minimum_index[rising] = np.cumsum(np.diff(fits.lags[order[rising]], prepend=-np.inf) > 1.0)
    return order[np.sort(np.unique(minimum_index, return_index=True)[1])]


# A keypoint's bias and a calibration's error also give misses, and a slow movement can turn them into a lag of several
# frames. They hardly change in so short a time, whereas the misses that a lag gives follow every change of speed.

TIME_BLOCK_COUNT = 10
_SPAN_S, _MIN_SPAN_FRAMES = 0.27, 5  # seconds; frames
_REFINEMENT_SAMPLE_COUNT = 10_000
_CHANGE_CAUCHY_SCALE = 3.5  # in median changes
_VELOCITY_MISMATCH_THRESHOLD = 1.5  # medians; to favour segments below that would favour noise that agrees by chance
_MIN_PERSISTENT_CORRELATION = (
    0.3  # the correlation between a residual and a later one, from which on only their difference is used
)


@dataclass(frozen=True, eq=False)
class LagUpdate:
    row: Floats | None = None
    """Seconds to add to the offset that was tried, then the share in that of each stretch of time and each keypoint."""
    significance: float = 0.0
    """By how many standard errors the two cameras' changes of speed agree."""


def estimate_lag_update(minimum: LocalMinimum, seconds: float) -> LagUpdate:
    """Take one Newton step from `seconds`. Its slope is the product of both cameras' speeds, in which their noise
    cancels.

    If the calibration fits and the residuals are uncorrelated in time, there is no bias, and the residuals themselves
    are used.
    """
    a, lag = minimum.a, minimum.lag + (minimum.seconds - seconds) / minimum.a.step
    first = np.resize(a.samples[0], (min(_REFINEMENT_SAMPLE_COUNT, 2 * a.count), 2))
    max_span = max(round(_SPAN_S / a.step), _MIN_SPAN_FRAMES)
    spans = np.random.default_rng(0).integers(max_span // 4 + 2, max_span + 1, len(first))  # varied, to miss no rhythm
    early, late = (
        compute_epipolar_residuals(a, minimum.b, lag, minimum.matrix, sample_indices)
        for sample_indices in (first, first + np.outer(spans, [0, 1]))
    )
    both = np.flatnonzero(np.isfinite(early[0] + late[0]))
    if len(both) < 5 * TIME_BLOCK_COUNT:
        return LagUpdate()
    early, late, (points, frames) = early[:, both], late[:, both], first[both].T
    correlation = np.sin(np.pi / 2 * np.sign(early[0] * late[0]).mean())  # a correlation that outliers leave alone
    changes = early - late * (np.clip(correlation / _MIN_PERSISTENT_CORRELATION, 0, 1) if minimum.calibrated else 1)
    gradients, slope = _compute_newton_terms(
        changes, _compute_segment_weights(changes, frames // max_span * len(a.xy) + points)
    )
    if not slope > 0:
        return LagUpdate()
    steps, time_blocks = (
        gradients * a.step / slope,
        np.cumsum(np.bincount(frames))[frames] * TIME_BLOCK_COUNT // (len(both) + 1),
    )
    row = np.r_[steps.sum(), np.bincount(time_blocks, steps, TIME_BLOCK_COUNT), np.bincount(points, steps, len(a.xy))]
    return LagUpdate(row, _compute_motion_significance(early - late, frames, points))


def _compute_motion_significance(changes: Floats, frames: Ints, points: Ints) -> float:
    """Compute the z-score of the cameras' agreement in acceleration, clustered by keypoint or by time, whichever is
    lower.
    """
    _, by_b, by_a = changes
    squares = by_a**2 + by_b**2
    agreement = by_a * by_b / (squares + np.median(squares[:2000]) + 1e-20)
    alone, together = (
        np.bincount(frames // 5 * (points.max() + 1) + points, agreement),
        np.bincount(frames // 2, agreement),
    )
    return float(agreement.sum() / max(np.linalg.norm(alone), np.linalg.norm(together), 1e-20))


def _compute_segment_weights(changes: Floats, segments: Ints) -> Floats:
    """Compute lower weights for the `segments` in which a keypoint jumps in one camera, as it does behind a
    bystander.
    """
    mismatch = np.bincount(segments, np.abs(changes[1] - changes[2]))[segments] / np.bincount(segments)[segments]
    return np.maximum(mismatch / (_VELOCITY_MISMATCH_THRESHOLD * np.median(mismatch[:2000]) + 1e-4), 1) ** -2


def _compute_newton_terms(changes: Floats, segment_weights: Floats) -> tuple[Floats, float]:
    """Compute each sample's contribution to the lag's gradient, and the slope of their sum."""
    residual, by_b, by_a = changes
    robust_weights = 1 / (1 + (residual / (_CHANGE_CAUCHY_SCALE * np.median(np.abs(residual[:2000])) + 1e-4)) ** 2)
    leverage = by_a**2 + by_b**2  # a few leaps must not outweigh all other motion
    weights = segment_weights * robust_weights / (1 + leverage / (2 * np.quantile(leverage[:2000], 0.9) + 1e-20))
    return weights * residual * (by_a + by_b) / 2, float((weights * by_a * by_b) @ (2 * robust_weights - 1))


POOR_FIT_COST = 2 * np.log(0.03)  # a typical residual of 3% of the subject's size
DOUBLE_RESIDUAL_COST = 2 * np.log(2)
_MAX_COST = POOR_FIT_COST + DOUBLE_RESIDUAL_COST
MIN_MOTION_SIGNIFICANCE = 4.5  # standard errors by which the two cameras must see the same motion
_MIN_COST_SD = 0.007  # of a cost
_SAME_OFFSET_TOLERANCE_S = 0.1  # biased keypoints move a local minimum by a few frames
_VARIANCE_BLOCK_COUNT = 10
# standard errors added to a local minimum for each time that its overlap goes into the best minimum's, after two
_SHORT_OVERLAP_PENALTY = 3.0
_get_penalized_cost = attrgetter("penalized_cost")


@dataclass(frozen=True, eq=False)
class LagCandidates:
    """The local minima of one camera pair, best first."""

    minima: list[LocalMinimum]
    z_scores: Floats
    """By how many standard errors each fits worse than the best."""
    width: float
    """Seconds by which the keypoints' errors may have moved a valley."""

    @cached_property
    def seconds(self) -> Floats:
        return np.array([minimum.seconds for minimum in self.minima])


@dataclass(frozen=True, eq=False)
class PairSearch:
    """The lag search of two cameras, with their calibration if they have one."""

    a: KeypointTrack
    b: KeypointTrack
    likely: Floats
    """Offsets that are always looked at."""
    minima: list[LocalMinimum]

    @cached_property
    def best_minimum(self) -> LocalMinimum | None:
        return min(self.minima, key=_get_penalized_cost, default=None)

    @cached_property
    def calibration_fits(self) -> bool:
        """Whether the calibration does about as well as any geometry."""
        if not (best := self.best_minimum):
            return False
        free = fit_lags(best.a, best.b, np.array([best.lag]), best.matrix, 1000, lag_steps=3, matrix_steps=4)
        return bool(best.cost < min(POOR_FIT_COST, free.costs[0] + DOUBLE_RESIDUAL_COST))


def compute_track_matrix(a: KeypointTrack, b: KeypointTrack, camera_a: Camera, camera_b: Camera) -> Floats:
    """Return the two cameras' essential matrix in the coordinates of their tracks."""
    return b.image_from_track.T @ compute_essential_matrix(camera_a, camera_b) @ a.image_from_track


def search_pair(a: KeypointTrack, b: KeypointTrack, matrix: Floats | None, likely: Floats) -> PairSearch:
    return PairSearch(a, b, likely, [] if matrix is None else find_local_minima(a, b, matrix, likely))


def evaluate_pair(pair: PairSearch, mirror_indices: Ints, implied: Floats) -> LagCandidates | None:
    """Rank the lags of `pair`; None if the motion is uninformative. `implied` are its offsets through each third camera
    that fits both, or NaN.

    A calibration that nearly fits at such an offset is only refitted, which saves a search of every lag.
    """
    minima, best_minimum = pair.minima, pair.best_minimum
    if not pair.calibration_fits:
        nearly = (
            best_minimum
            and best_minimum.cost < POOR_FIT_COST
            and (np.abs(implied - best_minimum.seconds) < _SAME_OFFSET_TOLERANCE_S).any()
        )
        free = refit_minima(minima, pair.likely) if nearly else _search_uncalibrated(pair, mirror_indices)
        best_uncalibrated = min(free, key=_get_penalized_cost, default=None)
        if best_uncalibrated and (
            not best_minimum
            or best_uncalibrated.cost < best_minimum.cost - DOUBLE_RESIDUAL_COST
            or best_minimum.cost > _MAX_COST
        ):
            minima, best_minimum = free, best_uncalibrated
    if not best_minimum:
        return None
    candidates = _rank_minima(minima, best_minimum)
    return candidates if _is_informative(candidates.minima[0]) else None


def _search_uncalibrated(pair: PairSearch, mirror_indices: Ints) -> list[LocalMinimum]:
    """Fit the geometry at each lag, also with left and right exchanged, as in a mirrored video."""
    a, b = pair.a, pair.b
    sides = (
        [b, replace(b, xy=b.xy[mirror_indices])] if (mirror_indices != np.arange(len(mirror_indices))).any() else [b]
    )
    return [minimum for track in sides for minimum in find_local_minima(a, track, None, pair.likely)]


def _is_informative(best: LocalMinimum) -> bool:
    """Return whether both cameras see one motion: by their accelerations, or by a deep minimum with a long overlap."""
    if best.cost > _MAX_COST:
        return False
    depth = (best.median_cost - best.cost) / DOUBLE_RESIDUAL_COST
    if depth > 1 and best.overlap > min(best.a.count, best.b.count) / 3:
        return True
    return estimate_lag_update(best, best.seconds).significance > MIN_MOTION_SIGNIFICANCE / (2 if depth > 2 else 1)


def _rank_minima(minima: list[LocalMinimum], best_minimum: LocalMinimum) -> LagCandidates:
    variance, speed = _estimate_cost_variance(best_minimum)
    longest = max(
        (minimum for minimum in minima if minimum.cost < best_minimum.cost + DOUBLE_RESIDUAL_COST),
        key=attrgetter("overlap"),
    )
    if longest is not best_minimum and (
        best_minimum.a.has_jumps or best_minimum.b.has_jumps
    ):  # the best minimum may just avoid the bad intervals
        variance = max(variance, _estimate_cost_variance(longest)[0])
    costs, overlaps, samples = np.array([(minimum.cost, minimum.overlap, minimum.samples) for minimum in minima]).T
    shorter = np.maximum(best_minimum.overlap / overlaps, 1)
    costs += _SHORT_OVERLAP_PENALTY * np.sqrt(variance) * np.maximum(shorter - 2, 0)
    order = np.argsort(costs)
    sampling = SAMPLING_SD**2 * np.abs(1 / np.minimum(samples, overlaps) - 1 / overlaps)
    errors = np.sqrt(variance * shorter[order[0]] + sampling + sampling[order[0]])
    width = np.exp(best_minimum.cost / 2) / (speed + 1e-9) * best_minimum.a.step
    return LagCandidates([minima[i] for i in order], ((costs - costs.min()) / errors)[order], float(width))


def _estimate_cost_variance(minimum: LocalMinimum) -> tuple[float, float]:
    """Estimate the variance of the cost, and the speed of the faster keypoints across the epipolar lines.

    Keypoint errors are correlated in time, so the variance comes from blocks of time.
    """
    sample_indices = minimum.a.samples[0]
    results = compute_epipolar_residuals(minimum.a, minimum.b, minimum.lag, minimum.matrix, sample_indices)
    both = np.flatnonzero(np.isfinite(results[0]))
    residuals, rates, _ = results[:, both[np.argsort(sample_indices[both, 1])]]
    losses = [
        block.mean() for block in np.array_split(np.log1p((residuals / CAUCHY_SCALE) ** 2), _VARIANCE_BLOCK_COUNT)
    ]
    variance = np.var(to_log_cost(np.array(losses)), ddof=1) / _VARIANCE_BLOCK_COUNT + _MIN_COST_SD**2
    return float(variance), float(np.quantile(np.abs(rates), 0.8))
