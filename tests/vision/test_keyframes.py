"""Keyframes, optical flow and the confirmation of tracks, on dots whose positions are known."""

import numpy as np
import pytest
from support import dot_network
from support.recording_copies import write_video

from marey.cameras.projection import project_points
from marey.formats.weights.network_store import load_network
from marey.vision.pose_network import Network
from marey.vision.tracking.chunked_tracking import track_subject
from marey.vision.tracking.optical_flow import merge_flow
from marey.vision.video_reader import Video


def load_dots_network(directory, **settings):
    card = dot_network.write_network(directory / "network") / "card.toml"
    card.write_text("".join(f"{key} = {value}\n" for key, value in settings.items()) + card.read_text())
    return load_network(card.parent)


def track_dots(directory, network, brightness, rate=60):
    """Return the true and the tracked positions of swaying dots, drawn with the given brightness in each frame."""
    times = np.arange(len(brightness)) / rate
    expected = project_points(
        dot_network.build_ring_rig()[0],
        dot_network.simulate_sway(times) + 0.03 * np.sin(20 * times[:, None, None] + dot_network.BODY * 9),
    )
    frames = [(dot_network.draw(xy) * gain).astype(np.uint8) for xy, gain in zip(expected, brightness, strict=True)]
    [keypoints] = track_subject(
        [Video(write_video(directory / "dots.mp4", frames, rate=rate))], None, network, lambda _: None
    )
    return expected, keypoints


@pytest.fixture
def seen_frames(monkeypatch):
    """The numbers of the frames on which the network runs."""
    seen_frames, submit = set(), Network.submit

    def record_and_submit(network, views, *arguments):
        seen_frames.update(frame.number for frame, _ in views)
        return submit(network, views, *arguments)

    monkeypatch.setattr(Network, "submit", record_and_submit)
    return seen_frames


@pytest.mark.parametrize(("max_aspect_ratio", "step"), [(10, 4), (0.01, 2)])
def test_end_on_subject_gets_fewer_keyframes(tmp_path, monkeypatch, seen_frames, max_aspect_ratio, step):
    monkeypatch.setattr("marey.vision.tracking.tracker._MAX_END_ON_ASPECT_RATIO", max_aspect_ratio)
    network = load_dots_network(tmp_path, keyframe_rate_hz=30, end_on_keyframe_rate_hz=10)
    expected, keypoints = track_dots(tmp_path, network, np.ones(62))
    assert set(np.diff(sorted(seen_frames))[-8:-1]) == {step}
    assert np.linalg.norm(keypoints.xy - expected, axis=2).max() < 1.0


def test_frames_between_keyframes_get_keypoints_from_optical_flow(tmp_path, seen_frames):
    expected, keypoints = track_dots(tmp_path, load_dots_network(tmp_path, keyframe_rate_hz=20), np.ones(62))
    assert seen_frames <= {*range(0, 62, 3), 61}
    assert np.linalg.norm(keypoints.xy - expected, axis=2).max() < 1.0


@pytest.mark.parametrize("settings", [{}, {"keyframe_rate_hz": 30}])
def test_frames_before_the_first_successful_search_are_tracked_backwards(tmp_path, settings):
    network = load_dots_network(tmp_path, least_confidence=0.7, **settings)
    expected, keypoints = track_dots(tmp_path, network, [0.6] * 15 + [1] * 25)
    assert np.linalg.norm(keypoints.xy - expected, axis=2).max() < 1.0


def test_a_track_that_never_regains_the_search_confidence_is_dropped(tmp_path):
    _, keypoints = track_dots(tmp_path, load_dots_network(tmp_path, least_confidence=0.7), [1] + [0.6] * 39)
    assert not keypoints.confidence.any()


def test_a_time_lapse_keeps_every_frame(tmp_path):
    _, keypoints = track_dots(tmp_path, load_dots_network(tmp_path, least_confidence=0.7), np.ones(4), rate=2)
    assert keypoints.confidence.all()


def build_noisy_track(rng):
    times = np.arange(120) / 60
    expected = np.array([[0, 0], [300, 400]]) + 10 * np.sin(9 * times)[:, None, None]
    keypoints = np.dstack([expected + rng.normal(0, 2, expected.shape), np.ones(expected.shape[:2])])
    flow = np.dstack([np.diff(expected, axis=0, prepend=np.nan), np.zeros(expected.shape[:2])])
    return times, expected, keypoints, flow


def test_exact_flow_removes_noise_and_keeps_the_amplitude():
    times, expected, keypoints, flow = build_noisy_track(np.random.default_rng(0))
    fused = merge_flow(times, keypoints, flow)[..., :2]
    assert np.std(fused - expected) < 0.7 * np.std(keypoints[..., :2] - expected)
    assert np.polyfit(expected[:, 0, 0], fused[:, 0, 0], 1)[0] == pytest.approx(1, abs=0.05)


def test_an_error_that_alternates_between_keyframes_is_removed_although_the_flow_sometimes_fails():
    times, expected, keypoints, flow = build_noisy_track(np.random.default_rng(0))
    keypoints[..., :2] = expected + 8 * (-1) ** np.arange(len(times))[:, None, None]
    flow[10::17, :, :2] += 50
    assert np.abs(merge_flow(times, keypoints, flow)[..., :2] - expected).mean() > 2
    assert np.abs(merge_flow(times, keypoints, flow, is_alternating=True)[..., :2] - expected).max() < 0.5


@pytest.mark.parametrize(("jump_limit", "frame_steps"), [(10, {2}), (1e-9, {0, 2})])
def test_keyframes_are_mirrored_in_turn_and_get_both_passes_after_a_jump(
    tmp_path, monkeypatch, jump_limit, frame_steps
):
    monkeypatch.setattr("marey.vision.pose_network._MAX_MIRROR_DISTANCE", jump_limit)
    passes, prepare_input = [], Network._prepare_input

    def record_and_prepare(network, view):
        passes.append((view[0].number, view[1].width < 0))
        return prepare_input(network, view)

    monkeypatch.setattr(Network, "_prepare_input", record_and_prepare)
    monkeypatch.setattr("marey.vision.tracking.tracker.Tracker._scan_scene", lambda *arguments: None)
    network = load_dots_network(tmp_path, keyframe_rate_hz=30, mirror="true")
    expected, keypoints = track_dots(tmp_path, network, np.ones(61))
    numbers, is_mirrored = np.array(sorted(passes)[-15:]).T
    assert set(np.diff(numbers)) == frame_steps
    assert np.diff(is_mirrored).all()
    assert np.linalg.norm(keypoints.xy - expected, axis=2).max() < 1.0


def test_flow_that_follows_the_background_does_not_hold_a_fast_keypoint_back():
    times, expected, keypoints, flow = build_noisy_track(np.random.default_rng(0))
    keypoints[..., :2] = expected = expected + 100 * np.sin(9 * times)[:, None, None]
    flow[1:] = 0
    assert np.abs(merge_flow(times, keypoints, flow)[..., :2] - expected).max() < 4


def test_a_foreground_subject_replaces_a_much_smaller_background_track(tmp_path):
    """The large instance is first below `least_confidence`, so it counts as a bystander when the small one is lost."""
    shape = np.array([[20, 0], [70, 40], [0, 70], [50, 110], [10, 150], [65, 175]])
    expected, background_xy = 2 * shape + [450, 60], 0.6 * shape + [70, 70]
    large, small = dot_network.draw(expected, (640, 480), 12), dot_network.draw(background_xy, (640, 480), 5)
    frames = [np.maximum(small, (0.72 * large).astype(np.uint8))] * 5 + [large] * 25
    video = Video(write_video(tmp_path / "dots.mp4", frames, rate=10))
    [keypoints] = track_subject([video], None, load_dots_network(tmp_path, least_confidence=0.8), lambda _: None)
    assert np.abs(keypoints.xy[5:] - expected).max() < 4


def test_a_background_track_is_not_continued_by_a_much_larger_instance(tmp_path):
    shape = np.array([[20, 0], [70, 40], [0, 70], [50, 110], [10, 150], [65, 175]])
    expected = 2 * shape + [450, 60]
    large, small = dot_network.draw(expected, (640, 480), 12), dot_network.draw(0.6 * shape + [70, 70], (640, 480), 5)
    video = Video(write_video(tmp_path / "dots.mp4", [small] * 8 + [large] * 25, rate=10))
    [keypoints] = track_subject([video], None, load_dots_network(tmp_path, least_confidence=0.7), lambda _: None)
    assert not keypoints.confidence[:8].any()
    assert np.abs(keypoints.xy[8:] - expected).max() < 4
