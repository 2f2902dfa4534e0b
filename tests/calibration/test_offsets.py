from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.interpolate import CubicSpline
from support.unsynchronized_cameras import (
    Scene,
    add_keypoint_errors,
    apply_round_robin,
    cut,
    mask_keypoints,
    mirror_view,
    read_recorded_views,
)

from marey.calibration.synchronization.clock_drift import is_triggered_together
from marey.calibration.synchronization.offsets import estimate_time_offsets

RATES, OFFSETS = (30, 50, 59.94), np.array([0, 1.234, -0.777, 0.008])
TENTH = 0.1 / 60


@cache
def build_scene(path):
    if path == "uneven":
        return build_scene("treadmill").with_varying_tempo(0.03)
    if path == "still":
        return replace(build_scene("treadmill"), at=CubicSpline([0, 9], [build_scene("treadmill").at(0)] * 2))
    return Scene.from_horse(-2.1, 8.1, **({"treadmill": True} if path == "treadmill" else {"radius": 4}))


def simulate_recording(path, offsets=OFFSETS, rates=RATES, seconds=5, seed=0):
    rig = build_scene(path).build_rig(len(offsets), seed)
    return build_scene(path).simulate_views(rig, offsets, rates, seconds, seed=seed), rig


def check(actual, offsets=OFFSETS, within=TENTH):
    assert actual.determined.all()
    assert actual.seconds == pytest.approx(offsets, abs=within)


@settings(max_examples=8)
@given(st.lists(st.floats(-2, 2), min_size=1, max_size=3), st.permutations(RATES))
def test_a_steady_trot_is_timed_to_a_tenth_of_a_frame(later, rates):
    check(estimate_time_offsets(*simulate_recording("circle", [0, *later], rates)), [0, *later], 0.1 / min(rates))


@pytest.mark.parametrize("path", ["circle", "treadmill"])
@pytest.mark.parametrize("seed", range(3))
def test_a_synchronised_rig_with_poor_keypoints_is_left_exactly_as_it_is(path, seed):
    views, rig = simulate_recording(path, np.zeros(4), [60], 3, seed)
    actual = estimate_time_offsets(
        [add_keypoint_errors(view, np.random.default_rng([seed, i])) for i, view in enumerate(views)], rig
    )
    assert not actual.seconds.any()


def test_poor_keypoints_widen_the_uncertainty_as_they_should():
    views, rig = simulate_recording("circle")
    rng = np.random.default_rng(0)
    clean, actual = (
        estimate_time_offsets(views, rig),
        estimate_time_offsets([add_keypoint_errors(view, rng) for view in views], rig),
    )
    assert (np.abs(actual.seconds - OFFSETS) <= 4 * actual.uncertainty).all()
    assert 2 * clean.uncertainty.max() < actual.uncertainty.max() < 3 * TENTH


def test_identical_strides_stay_at_zero_if_that_fits():
    check(estimate_time_offsets(*simulate_recording("treadmill", np.zeros(4))), 0, 0)


def test_identical_strides_are_undetermined_until_sound_says_which():
    views, rig = simulate_recording("treadmill", OFFSETS[:3])
    actual = estimate_time_offsets(views, rig)
    assert (actual.determined.tolist(), actual.seconds.any()) == ([True, False, False], False)
    check(estimate_time_offsets(views, rig, hints=[0, 1.26, -0.8]), OFFSETS[:3])


def test_motion_overrules_a_wrong_hint_but_not_a_typed_offset():
    views, rig = simulate_recording("circle")
    check(estimate_time_offsets(views, rig, hints=[0, 0.3, None, -1.5]))
    assert estimate_time_offsets(views, rig, fixed=[None, 1.2, None, None]).seconds[1] == 1.2
    check(estimate_time_offsets(views, rig, fixed=[None, 1.234, None, None]))


def test_a_still_subject_leaves_it_to_sound():
    views, rig = simulate_recording("still")
    actual = estimate_time_offsets(views, rig, hints=[0, 1.25, None, 0.011])
    assert (actual.seconds.tolist(), actual.determined.tolist()) == ([0, 1.25, 0, 0], [True, True, False, True])
    rng = np.random.default_rng(0)
    actual = estimate_time_offsets([add_keypoint_errors(view, rng, 12) for view in views], rig)
    assert not actual.seconds.any()
    assert not actual.determined[1:].any()


def test_without_a_calibration():
    check(estimate_time_offsets(simulate_recording("uneven")[0], None))


@pytest.mark.parametrize("fault", ["mirrored", "exchanged", "at one place"])
@pytest.mark.parametrize("path", ["uneven", "circle"])
def test_a_wrong_calibration_gives_the_right_offset_or_none(path, fault):
    views, rig = simulate_recording(path)
    if fault == "mirrored":
        views[1] = mirror_view(views[1], rig[1])
    else:
        rig = (rig[0], rig[2], rig[1] if fault == "exchanged" else rig[2], rig[3])
    actual = estimate_time_offsets(views, rig)
    assert actual.determined.all() if path == "uneven" else actual.determined[[0, 3]].all()
    assert actual.seconds[actual.determined] == pytest.approx(OFFSETS[actual.determined], abs=TENTH)


def test_cameras_that_overlap_for_a_quarter_of_their_time():
    offsets = [0, 3.26, -1.9]
    rig = build_scene("circle").build_rig(3)
    check(
        estimate_time_offsets(build_scene("circle").simulate_views(rig, offsets, RATES, 4.3)[::-1], rig[::-1]),
        np.add(offsets, 1.9)[::-1],
    )


def test_varying_rates_and_dropped_frames():
    rng, rig = np.random.default_rng(0), build_scene("circle").build_rig(4)
    clocks = [np.cumsum(rng.uniform(0.02, 0.045, 150))[rng.random(150) > 0.1] for _ in rig]
    check(estimate_time_offsets(build_scene("circle").simulate_views_at(rig, OFFSETS, clocks), rig))


@pytest.mark.parametrize("spread", [0, 2])
def test_ten_cameras_that_take_turns(spread):
    rng = np.random.default_rng(0)
    offsets = np.r_[0, rng.uniform(-spread, spread, 9)]
    views, rig = simulate_recording("circle", offsets, [60], 6)
    check(estimate_time_offsets(apply_round_robin(views, rng), rig), offsets, spread * TENTH)


@pytest.mark.parametrize("blind", [0, 2])
@pytest.mark.parametrize("frames", [0, 1, 9])
def test_the_camera_that_sees_too_little_is_the_undetermined_one(blind, frames):
    views, rig = simulate_recording("circle", np.zeros(4), [60], 2)
    views[blind], views[3] = mask_keypoints(views[blind], np.arange(120) >= frames), cut(views[3], 30)
    actual = estimate_time_offsets(views, rig)
    assert np.flatnonzero(~actual.determined).tolist() == [blind]
    assert actual.seconds == pytest.approx([0, 0, 0, 0.5], abs=TENTH)


def test_frames_cut_from_real_keypoints_are_found_within_half_a_frame(data):
    views, rig = read_recorded_views(data / "rig-human" / "balance-openpose", rate=60)
    check(estimate_time_offsets(views, rig), 0, 0)
    for camera, frames in enumerate([12, 1, 40, 3]):
        shorter = [cut(view, frames * (index == camera)) for index, view in enumerate(views)]
        offsets = np.eye(4)[camera] * frames / 60
        check(estimate_time_offsets(shorter, rig), offsets - offsets[0], 0.5 / 60)


@pytest.mark.parametrize("name", ["rig-fly", "rig-mouse"])
def test_real_animals_that_hardly_move_get_no_offset(data, name):
    views, rig = read_recorded_views(data / name)
    assert not any(estimate_time_offsets(views, item).seconds.any() for item in (rig, None))


def test_cameras_in_step_with_each_other_get_one_offset():
    actual = estimate_time_offsets(*simulate_recording("circle", [0, -0.31, -0.31, -0.31], [60], 3))
    assert len({*actual.seconds[1:]}) == 1
    check(actual, [0, -0.31, -0.31, -0.31])


def test_a_real_rig_that_nearly_fits_is_not_searched_without_its_calibration(data, monkeypatch):
    monkeypatch.delattr("marey.calibration.synchronization.lag_search._search_uncalibrated")
    check(estimate_time_offsets(*read_recorded_views(data / "rig-human" / "balance-openpose", rate=60)), 0, 0)


@pytest.mark.parametrize("path", ["circle", "uneven"])
def test_triggered_cameras_are_recognized_and_a_quarter_of_a_frame_is_not_overlooked(path):
    assert is_triggered_together(*simulate_recording(path, np.zeros(4), (60,)))
    assert not is_triggered_together(*simulate_recording(path, np.zeros(2), (60,)))
    for frame_count in (0.25, -1, 7, 20, 42):
        assert not is_triggered_together(*simulate_recording(path, np.array([0, 0, frame_count / 60, 0]), (60,)))


@pytest.mark.parametrize("lost_count", [1, 2, 3, 5, 12, 30])
def test_triggered_cameras_of_which_one_loses_frames_late_are_not_in_step(lost_count):
    scene, times = build_scene("uneven"), np.arange(300) / 60
    rig = scene.build_rig(3)
    views = scene.simulate_views_at(rig, np.zeros(3), [times, times + (times > 4.2) * lost_count / 60, times])
    assert not is_triggered_together([replace(view, times=times) for view in views], rig)


def test_a_still_subject_does_not_prove_a_trigger():
    assert not is_triggered_together(*simulate_recording("still", np.zeros(3), (60,)))
