"""Time offsets between cameras, from the epipolar geometry of the moving subject.

Cameras are joined into groups by the votes of their pairs, all offsets are refined together to a fraction of a frame,
and offsets that do not differ significantly are made equal.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple, TypeAlias

import numpy as np

from marey.calibration.synchronization.keypoint_tracks import build_tracks, reduce_long_recording
from marey.calibration.synchronization.lag_search import (
    TIME_BLOCK_COUNT,
    LagCandidates,
    LocalMinimum,
    PairSearch,
    compute_track_matrix,
    estimate_lag_update,
    evaluate_pair,
    search_pair,
)
from marey.core.arrays import Bools, Floats, Ints
from marey.core.keypoints import Keypoints
from marey.core.name_matching import get_mirror_indices
from marey.core.parallel import map_in_threads
from marey.core.resampling import estimate_sample_interval
from marey.core.rig import Rig

PairCandidates: TypeAlias = Mapping[tuple[int, int], LagCandidates]
REJECTION_Z_SCORE = 3.0
"""Standard errors by which an offset must fit worse than another to be out of the question."""
SOUND_ERROR_S = 0.02
"""Sound takes this long for 7 m."""
_MAX_VOTE_Z_SCORE = 6.0  # so that two pairs outvote one
_MAX_SHORTLIST_LENGTH = 200
_MAX_MARGIN_Z_SCORE = 12.0  # standard errors, beyond which one margin is as good as another


@dataclass(eq=False)
class CameraGroups:
    labels: Ints
    """For each camera, the first camera of its group."""
    seconds: Floats
    """Only the differences within a group have a meaning."""

    def join(self, kept: int, moved: int, shift: float) -> None:
        self.seconds[self.labels == moved] += shift
        self.labels[np.isin(self.labels, (kept, moved))] = min(kept, moved)

    def compute_shift(self, kept: int, moved: int, offsets: Floats) -> float:
        """Compute the shift of group `moved` that gives the cameras these `offsets`; NaN if a group has none."""
        known = [(offsets - self.seconds)[(self.labels == label) & np.isfinite(offsets)] for label in (kept, moved)]
        return float(np.median(known[1]) - np.median(known[0])) if all(map(len, known)) else np.nan

    def collect_votes(
        self, kept: int, moved: int, pair_candidates: PairCandidates
    ) -> list[tuple[LagCandidates, Floats]]:
        """List the pairs between two groups, each with the shifts that its minima imply."""
        signs = {(kept, moved): 1, (moved, kept): -1}
        return [
            (candidates, sign * (candidates.seconds - self.seconds[b] + self.seconds[a]))
            for (a, b), candidates in pair_candidates.items()
            if (sign := signs.get((self.labels[a], self.labels[b])))
        ]


class _Proposal(NamedTuple):
    rank: tuple[int, float, float]
    """The least goes first: what the motion settles before what needs a guess, then the clearest, closest fit."""
    kept: int
    moved: int
    shift: float


def join_by_motion(
    groups: CameraGroups, pair_candidates: PairCandidates, expected: Floats | None = None, tolerance: float = 0.0
) -> None:
    """Where several offsets fit alike, one within `tolerance` seconds of the `expected` offsets is taken."""
    while True:
        couples = combinations(np.unique(groups.labels).tolist(), 2)
        proposals = [
            proposal
            for couple in couples
            if (proposal := _propose_join(groups, *couple, pair_candidates, expected=expected, tolerance=tolerance))
        ]
        if not proposals:
            return
        groups.join(*min(proposals)[1:])


def join_by_stride_phase(groups: CameraGroups, pair_candidates: PairCandidates) -> None:
    """Where the offsets that fit differ by whole periods of a movement on the spot, take the smallest."""
    periodic = {
        cameras: candidates for cameras, candidates in pair_candidates.items() if _has_equivalent_minima(candidates)
    }
    join_by_motion(groups, periodic, np.zeros(len(groups.labels)), np.inf)


def _has_equivalent_minima(candidates: LagCandidates) -> bool:
    """Return whether the calibration fits, and each camera's track repeats from the minimum nearest to 0 to the
    competing ones.

    A subject that travels also fits the epipolar lines one stride later, but at a wrong distance.
    """
    seconds = candidates.seconds[candidates.z_scores < REJECTION_Z_SCORE]
    nearest, *competitors = seconds[np.argsort(np.abs(seconds))]
    periods = [
        abs(competitor - nearest)
        for competitor in competitors
        if abs(competitor - nearest) > 2 * compute_tolerance(candidates)
    ][:2]
    best = candidates.minima[0]
    return best.calibrated and all(t.is_stationary and all(map(t.is_periodic, periods)) for t in (best.a, best.b))


def join_by_sound(groups: CameraGroups, pair_candidates: PairCandidates, hints: Floats) -> None:
    """Join the groups by `hints` where the motion is uninformative. A hint within the travel time of sound is no
    offset.
    """
    for kept, moved in combinations(np.unique(groups.labels).tolist(), 2):
        shift = groups.compute_shift(kept, moved, hints)
        if np.isfinite(shift) and not groups.collect_votes(kept, moved, pair_candidates):
            level = groups.seconds[kept] - groups.seconds[moved]
            groups.join(kept, moved, shift if abs(shift - level) > SOUND_ERROR_S else level)


def compute_tolerance(candidates: LagCandidates) -> float:
    """Return the seconds within which two offsets belong to the same minimum."""
    return candidates.width + 1.5 * candidates.minima[0].a.step


def _propose_join(
    groups: CameraGroups,
    kept: int,
    moved: int,
    pair_candidates: PairCandidates,
    *,
    expected: Floats | None,
    tolerance: float,
) -> _Proposal | None:
    votes = groups.collect_votes(kept, moved, pair_candidates)
    if not votes:
        return None
    expected_shift = np.nan if expected is None else groups.compute_shift(kept, moved, expected)
    shifts = np.concatenate(
        [
            _select_shortlist(implied_shifts[candidates.z_scores < _MAX_VOTE_Z_SCORE], expected_shift)
            for candidates, implied_shifts in votes
        ]
    )
    # Pairs share cameras, and so their errors: many votes count for less than their number.
    total_costs = sum(
        _compute_vote_cost(candidates, implied_shifts, shifts) for candidates, implied_shifts in votes
    ) / np.sqrt(len(votes))
    order = np.argsort(total_costs)
    needed = REJECTION_Z_SCORE + 0.3 * np.log(len(pair_candidates))  # among more pairs, one errs further by chance
    plausible = shifts[order[np.sort(total_costs) < np.min(total_costs) + needed**2]]
    same, cost = (
        max(compute_tolerance(candidates) for candidates, _ in votes),
        min(candidates.minima[0].cost for candidates, _ in votes),
    )
    if np.abs(plausible - plausible[0]).max() <= 2 * same:
        competitors = [
            candidates.z_scores[np.abs(implied_shifts - plausible[0]) > 2 * same]
            for candidates, implied_shifts in votes
        ]
        margin = max(excess.min(initial=_MAX_MARGIN_Z_SCORE) for excess in competitors)
        return _Proposal((0, -margin, cost), kept, moved, float(np.median(plausible)))
    if expected is None:
        return None
    distances = np.abs(plausible - expected_shift)
    within = tolerance + min(candidates.width / 2 + candidates.minima[0].a.step / 4 for candidates, _ in votes)
    return (
        _Proposal((1, 0, cost), kept, moved, float(plausible[distances.argmin()]))
        if distances.min() <= within
        else None
    )


def _select_shortlist(implied_shifts: Floats, expected_shift: float) -> Floats:
    """Select the best shifts and the one nearest to `expected_shift`: in a long recording, thousands of strides may fit
    equally.
    """
    best, rest = implied_shifts[:_MAX_SHORTLIST_LENGTH], implied_shifts[_MAX_SHORTLIST_LENGTH:]
    return (
        np.r_[best, rest[np.abs(rest - expected_shift).argmin()]] if len(rest) and np.isfinite(expected_shift) else best
    )


def _compute_vote_cost(candidates: LagCandidates, implied_shifts: Floats, shifts: Floats) -> Floats:
    near = np.abs(implied_shifts - shifts[:, None]) <= compute_tolerance(candidates)
    costs = np.where(near, candidates.z_scores, np.inf).min(axis=1).clip(max=_MAX_VOTE_Z_SCORE) ** 2
    # Two cameras that never filmed together still match at every stride, and know nothing of the true offset.
    beyond = (shifts < implied_shifts.min() - compute_tolerance(candidates)) | (
        shifts > implied_shifts.max() + compute_tolerance(candidates)
    )
    return np.where(beyond & ((candidates.z_scores < REJECTION_Z_SCORE).sum() > 2), 0, costs)


_SIGNIFICANT_Z_SCORE = 3.0  # standard errors
_MIN_VARIANCE_FRACTION = 0.6  # of a pair's; cameras share a network's bias, so their mean is little surer than each
_NEGLIGIBLE_OFFSET_FRAMES = 0.04  # frames


def merge_equal_offsets(seconds: Floats, errors: Floats, frame: float) -> Floats:
    """Give cameras whose `seconds` do not differ significantly their mean. `errors` (cameras × cameras) are those of
    the differences.
    """
    # Among more cameras, one strays further by chance. That is forgiven only while all could have one trigger.
    by_chance = np.minimum((_SIGNIFICANT_Z_SCORE + 1.2 * np.log(len(seconds))) * errors[0], frame / 2)
    if (np.abs(seconds - seconds[0]) <= np.maximum(by_chance, (_SIGNIFICANT_Z_SCORE - 0.5) * errors[0])).all():
        return np.full_like(seconds, seconds.mean())

    def compute_separation(couple: tuple[list[int], list[int]]) -> float:
        """Return the difference of two sets' means, divided by the smallest significant one."""
        a, b = couple
        between, in_a, in_b = ((errors[np.ix_(*subset)] ** 2).mean() for subset in (couple, (a, a), (b, b)))
        error = np.sqrt(max(between - (in_a + in_b) / 2, _MIN_VARIANCE_FRACTION * between))
        return float(
            abs(seconds[a].mean() - seconds[b].mean())
            / max(_SIGNIFICANT_Z_SCORE * error, _NEGLIGIBLE_OFFSET_FRAMES * frame)
        )

    sets, level = [[camera] for camera in range(len(seconds))], seconds.copy()
    while len(sets) > 1 and compute_separation(nearest := min(combinations(sets, 2), key=compute_separation)) <= 1:
        joined = nearest[0] + nearest[1]
        sets = [joined, *(subset for subset in sets if subset not in nearest)]
        level[joined] = seconds[joined].mean()
    return level


_MAX_REFINEMENT_ITERATIONS = 6
_MIN_ERROR_FRAMES, _MAX_STEP_FRAMES = 0.003, 1.5  # frames
_CONVERGED_STEP_Z_SCORE = 0.4  # standard errors
_SMALL_SAMPLE_FACTOR = 1.1  # the scatter of so few about their own fit is too small by this factor


def refine_offsets(groups: CameraGroups, pair_candidates: PairCandidates, held: Bools) -> Floats:
    """Refine the offsets of the cameras that are not `held`; return the errors of their differences (cameras ×
    cameras).

    A true lag shows in all keypoints at all times, and a bias in some. The standard error therefore comes from the
    scatter between keypoints, or between blocks of time if that is larger.
    """
    count = len(held)
    minima, errors = _select_consistent_minima(groups, pair_candidates), np.where(np.eye(count), 0, np.inf)
    for _ in range(_MAX_REFINEMENT_ITERATIONS):
        updates = {(a, b): estimate_lag_update(minima[a, b], groups.seconds[b] - groups.seconds[a]) for a, b in minima}
        rows = {pair: update.row for pair, update in updates.items() if update.row is not None}
        if not rows:
            break
        frame = next(iter(minima.values())).a.step
        table = np.array(list(rows.values()))
        weights = 1 / np.maximum(compute_standard_error(table), _MIN_ERROR_FRAMES * frame)[:, None]
        design = np.array([np.eye(count)[b] - np.eye(count)[a] for a, b in rows]) * ~held
        inverse = np.linalg.pinv(design * weights, 1e-8)
        solved = inverse @ (table * weights)
        groups.seconds += solved[:, 0].clip(-_MAX_STEP_FRAMES * frame, _MAX_STEP_FRAMES * frame)
        reached = inverse @ (design * weights) - np.diag(~held)
        tied = np.abs(reached[:, None] - reached).max(axis=2) < 1e-6
        errors = np.where(tied, compute_standard_error(solved[:, None] - solved), np.inf)
        if (
            np.abs(solved[:, 0])
            < _CONVERGED_STEP_Z_SCORE * np.maximum(compute_standard_error(solved), _MIN_ERROR_FRAMES * frame)
        ).all():
            break
    return errors


def compute_standard_error(rows: Floats) -> Floats:
    by_time_block, by_point = rows[..., 1 : 1 + TIME_BLOCK_COUNT], rows[..., 1 + TIME_BLOCK_COUNT :]
    return np.maximum(np.linalg.norm(by_time_block, axis=-1) * _SMALL_SAMPLE_FACTOR, np.linalg.norm(by_point, axis=-1))


def _select_consistent_minima(
    groups: CameraGroups, pair_candidates: PairCandidates
) -> dict[tuple[int, int], LocalMinimum]:
    """Select, for each pair within a group, its best minimum at the voted offset, if it has one."""
    minima = {}
    for (a, b), candidates in pair_candidates.items():
        near = np.abs(candidates.seconds - groups.seconds[b] + groups.seconds[a]) <= 2 * compute_tolerance(candidates)
        if (
            groups.labels[a] == groups.labels[b]
            and near.any()
            and candidates.z_scores[near.argmax()] < 3 * REJECTION_Z_SCORE
        ):
            minima[a, b] = candidates.minima[near.argmax()]
    return minima


_PAIR_DISTANCE_SCHEDULE = (
    (1, 2),
    (3,),
    (4,),
    (5,),
)  # how far apart in their order the cameras are that each round compares
_HINT_TOLERANCE_S = 0.06  # 20 m of sound's travel, or a phone's delay between sound and picture


@dataclass(frozen=True, eq=False)
class TimeOffsets:
    seconds: Floats
    """For each camera, what is added to its own times to get the first camera's; exactly 0 where none shows."""
    determined: Bools
    """False where neither motion nor sound can tell; `seconds` is then the hint or 0.

    The first camera counts as determined, unless others are tied to each other and none to it.
    """
    uncertainty: Floats
    """The standard error in seconds; infinite where undetermined."""


def estimate_time_offsets(
    keypoints: Sequence[Keypoints],
    rig: Rig | None,
    hints: Sequence[float | None] | None = None,
    fixed: Sequence[float | None] | None = None,
    *,
    any_stride: bool = False,
) -> TimeOffsets:
    """`hints` come from sound, and are checked and refined by the motion. `fixed` offsets are taken as they are.

    All cameras have the same keypoint names. A calibration that is absent or does not fit is done without.
    With `any_stride`, a subject that repeats its movement in one place, as on a treadmill, gives the smallest of the
    offsets that fit: the true one up to a whole number of strides.
    """
    audio_offsets, fixed_offsets = (
        _to_relative_offsets(hints, len(keypoints)),
        _to_relative_offsets(fixed, len(keypoints)),
    )
    held = np.isfinite(fixed_offsets)
    groups = CameraGroups(np.where(held, 0, np.arange(len(held))), np.nan_to_num(fixed_offsets))
    pair_candidates = (
        {} if held.all() else _evaluate_pairs(reduce_long_recording(keypoints), rig, groups, audio_offsets)
    )
    join_by_motion(groups, pair_candidates, audio_offsets, _HINT_TOLERANCE_S)
    if any_stride:
        join_by_stride_phase(groups, pair_candidates)
    errors = _finalize_offsets(groups, pair_candidates, held, keypoints)
    moved = groups.labels.copy()
    join_by_sound(groups, pair_candidates, audio_offsets)
    sizes = np.bincount(groups.labels)
    anchor = 0 if sizes[0] > 1 else int(sizes.argmax())
    determined, guesses = groups.labels == anchor, np.nan_to_num(audio_offsets)
    seconds = np.where(determined, groups.seconds - groups.seconds[anchor] + guesses[anchor], guesses)
    uncertainty = np.where(moved == anchor, errors[anchor], SOUND_ERROR_S)
    return TimeOffsets(seconds, determined, np.where(determined, uncertainty, np.inf))


def _to_relative_offsets(offsets: Sequence[float | None] | None, count: int) -> Floats:
    """Subtract the first camera's offset; NaN where none is given."""
    given = np.array([None] * count if offsets is None else offsets, float)
    given[0] = np.nan_to_num(given[0])
    return given - given[0]


def _finalize_offsets(
    groups: CameraGroups, pair_candidates: PairCandidates, held: Bools, keypoints: Sequence[Keypoints]
) -> Floats:
    """Refine the offsets, set insignificant ones to exactly zero, and return the errors of their differences.

    Among strides that fit equally, one is accepted only if its offset is zero.
    """
    proven = groups.labels.copy()
    join_by_motion(groups, pair_candidates, np.zeros(len(held)))
    errors = refine_offsets(groups, pair_candidates, held)
    leads = np.isfinite(errors).argmax(axis=1)  # a vote that the fine fit cannot bear out is dropped
    for lead in np.unique(leads[~held]):
        cameras = np.union1d(lead, np.flatnonzero((leads == lead) & ~held))
        if len(cameras) > 1:
            frame = min(estimate_sample_interval(keypoints[camera].times) for camera in cameras[1:])
            level = merge_equal_offsets(groups.seconds[cameras], errors[np.ix_(cameras, cameras)], frame)
            groups.seconds[cameras] = groups.seconds[lead] + (level - level[0])
    stays = np.isin(proven, proven[groups.seconds == groups.seconds[leads]])
    groups.labels = np.where(stays, leads, np.maximum(leads, proven))
    return errors


def _evaluate_pairs(
    keypoints: Sequence[Keypoints], rig: Rig | None, groups: CameraGroups, hints: Floats
) -> PairCandidates:
    """Evaluate camera pairs and join their groups. Cameras further apart in the order are compared only while in
    different groups.
    """
    tracks = {camera: track for camera, track in enumerate(build_tracks(keypoints, rig)) if track}
    moving, mirror_indices = list(tracks), get_mirror_indices(keypoints[0].names)

    def search_cameras(cameras: tuple[int, int]) -> PairSearch:
        a, b = cameras
        matrix = compute_track_matrix(tracks[a], tracks[b], rig[a], rig[b]) if rig else None
        return search_pair(tracks[a], tracks[b], matrix, _list_likely_offsets(hints, a, b))

    pair_candidates: dict[tuple[int, int], LagCandidates] = {}
    fitting = np.full((len(keypoints),) * 2, np.nan)  # the offsets of the pairs that fit their calibration

    def evaluate_search(searched: tuple[tuple[int, int], PairSearch]) -> LagCandidates | None:
        (a, b), pair = searched
        return evaluate_pair(pair, mirror_indices, fitting[a] + fitting[:, b])

    for steps in _PAIR_DISTANCE_SCHEDULE:
        ring = dict.fromkeys(
            (moving[i], moving[j]) for distance in steps for i, j in _list_ring_pairs(len(moving), distance)
        )
        untied = [(a, b) for a, b in ring if groups.labels[a] != groups.labels[b]]
        pairs = dict(zip(untied, map_in_threads(search_cameras, untied), strict=True))
        for (a, b), pair in pairs.items():
            if pair.calibration_fits and pair.best_minimum:
                fitting[a, b], fitting[b, a] = pair.best_minimum.seconds, -pair.best_minimum.seconds
        judged = map_in_threads(evaluate_search, pairs.items())
        pair_candidates |= {
            cameras: candidates for cameras, candidates in zip(untied, judged, strict=True) if candidates
        }
        join_by_motion(groups, pair_candidates)
    return pair_candidates


def _list_ring_pairs(count: int, distance: int) -> list[tuple[int, ...]]:
    return sorted({tuple(sorted((i, (i + distance) % count))) for i in range(count) if 2 * distance <= count})


def _list_likely_offsets(hints: Floats, a: int, b: int) -> Floats:
    return np.unique([0.0, np.nan_to_num(hints[b] - hints[a])])
