"""Lucas-Kanade optical flow of keypoints between keyframes, and its least-squares fusion with the network's
positions.
"""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.linalg import solveh_banded

from marey.core.arrays import Floats, Image
from marey.vision.image_crop import Crop, ImageSource, apply_affine

# In body sizes, the diagonal of the keypoints' box.
_NETWORK_SD = 0.004  # of a fully confident keypoint
_FLOW_SD = 0.002  # of a step of 1/30 s on which both directions of tracking agree
_ACCELERATION_SD_PER_S2 = 40.0  # above that of a limb, so that it interpolates and does not smooth
_MAX_CLOSURE = 0.1  # past this, a keypoint has jumped, as to the other limb, and has no position in between
_REFERENCE_STEP_S = 1 / 30
_ALTERNATION_WINDOW = 9  # in keyframes


def merge_flow(times: Floats, keypoints: Floats, flow: Floats, is_alternating: bool = False) -> Floats:
    """Return `keypoints` (frames × keypoints × (x, y, confidence)) steadied, and filled in between keyframes.

    `flow` is frames × keypoints × (dx, dy, uncertainty) from the frame before, and NaN where none was measured. Each
    run of frames that flow connects is one weighted least squares problem for each keypoint.
    `is_alternating` says that the network saw every second keyframe mirrored.
    """
    fused = keypoints.astype(float)
    edges = np.flatnonzero(np.diff(np.isfinite(flow[1:, 0, 0]), prepend=False, append=False))
    for first, last in edges.reshape(-1, 2):
        fused[first : last + 1] = _merge_run(
            times[first : last + 1], fused[first : last + 1], flow[first + 1 : last + 1], is_alternating
        )
    return fused


def _merge_run(times: Floats, keypoints: Floats, flow: Floats, is_alternating: bool) -> Floats:
    keyframes, steps_s = np.flatnonzero(np.isfinite(keypoints[:, 0, 0])), np.diff(times)
    sizes = np.maximum(np.linalg.norm(np.ptp(keypoints[keyframes, :, :2], axis=1), axis=1), 1)
    size = np.interp(times, times[keyframes], sizes)[:, None]
    network_sd = _NETWORK_SD * size / np.maximum(keypoints[..., 2], 0.03)
    position_weights = np.isfinite(keypoints[..., 0]) / network_sd**2
    flow_variance = (_FLOW_SD * size[1:]) ** 2 * (steps_s / _REFERENCE_STEP_S)[:, None] + flow[..., 2] ** 2

    # Flow that follows the background or another limb does not arrive where the network does.
    flow_steps = np.add.reduceat(flow[..., :2], keyframes[:-1])
    if is_alternating:
        keypoints[keyframes, :, :2] -= _estimate_alternation(flow_steps - np.diff(keypoints[keyframes, :, :2], axis=0))
    closure = flow_steps - np.diff(keypoints[keyframes, :, :2], axis=0)
    tolerance = 2 * (network_sd[keyframes[1:]] ** 2 + network_sd[keyframes[:-1]] ** 2)
    squared_closure = (closure**2).sum(axis=2)
    flow_variance += np.repeat(squared_closure * (squared_closure / tolerance) ** 2 / 4, np.diff(keyframes), axis=0)

    # Rows of the second derivative on an uneven clock, divided by its standard deviation.
    before, after = 1 / steps_s[:-1], 1 / steps_s[1:]
    stencil = np.array([before, -before - after, after]) * 2 / (steps_s[:-1] + steps_s[1:])
    stencil /= _ACCELERATION_SD_PER_S2 * size[1:-1, 0]
    smoothness = np.zeros((3, len(times)))
    for row in range(3):
        for column in range(row + 1):
            smoothness[row - column, column : column + len(before)] += stencil[row] * stencil[column]

    fused = np.empty_like(keypoints)
    for index in range(keypoints.shape[1]):
        bands, weights = smoothness.copy(), 1 / flow_variance[:, index]
        bands[0] += position_weights[:, index] + np.convolve(weights, [1, 1])
        bands[1, :-1] -= weights
        targets = position_weights[:, index, None] * np.nan_to_num(keypoints[:, index, :2])
        targets -= np.diff(weights[:, None] * flow[:, index, :2], axis=0, prepend=0, append=0)
        fused[:, index, :2] = solveh_banded(bands[: len(times)], targets, lower=True)
    confidence, frames = keypoints[keyframes, :, 2], np.arange(len(times))
    neighbours = np.searchsorted(keyframes, frames, "right") - 1, np.searchsorted(keyframes, frames)
    fused[..., 2] = np.minimum(*(confidence[indices] for indices in neighbours))
    is_unknown = np.repeat(squared_closure > (_MAX_CLOSURE * sizes[1:, None]) ** 2, np.diff(keyframes), axis=0)
    is_unknown[keyframes[:-1]] = False
    fused[:-1][is_unknown] = np.nan, np.nan, 0
    return fused


def _estimate_alternation(closure: Floats) -> Floats:
    """Return each keyframe's error that changes sign from one keyframe to the next, as with mirrored passes in turn.

    `closure` is the flow's step less the network's. A running median ignores the steps in which the flow failed.
    """
    if len(closure) < _ALTERNATION_WINDOW:
        return np.zeros((len(closure) + 1, *closure.shape[1:]))
    signs = (-1.0) ** np.arange(len(closure) + 1)[:, None, None]
    amplitudes = np.pad(
        signs[1:-1] * np.diff(closure, axis=0) / 4, [(_ALTERNATION_WINDOW // 2 + 1,), (0,), (0,)], "reflect"
    )
    return signs * np.median(sliding_window_view(amplitudes, _ALTERNATION_WINDOW, axis=0), axis=3)


_CROP_SIDE_PX, _CROP_MARGIN = 400, 1.2
_WINDOW_PX, _PYRAMID_LEVEL = 13, 1
_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 0.03)


def measure_flow(sources: Sequence[ImageSource], first_xy: Floats, last_xy: Floats) -> Floats:
    """Return (frames - 1) × keypoints × (dx, dy, uncertainty): each keypoint's motion into the next frame.

    `first_xy` and `last_xy` are the keypoints in the first and the last frame. They are tracked forwards from one
    and backwards from the other. The motion is the mean of the two, and its uncertainty is their difference in
    pixels, or infinite where either is lost.
    """
    both = np.concatenate([first_xy, last_xy])
    (x, y), extent = (both.min(axis=0) + both.max(axis=0)) / 2, np.maximum(np.ptp(both, axis=0), 1)
    scale = _CROP_MARGIN * extent.max() / _CROP_SIDE_PX
    width, height = np.minimum(extent / scale + 4 * _WINDOW_PX, _CROP_SIDE_PX).astype(int).tolist()
    image_from_crop = Crop(x, y, width * scale, height * scale).compute_image_from_input((width, height))
    images = [source.sample_luma(image_from_crop, (width, height)) for source in sources]
    first, last = (apply_affine(np.linalg.inv(image_from_crop), xy) for xy in (first_xy, last_xy))
    forward, backward = _track_points(images, first, last), -_track_points(images[::-1], last, first)[::-1]
    uncertainty = np.nan_to_num(np.linalg.norm(forward - backward, axis=2, keepdims=True), nan=np.inf)
    return scale * np.concatenate([np.nan_to_num(forward + backward) / 2, uncertainty], axis=2)


def _track_points(images: Sequence[Image], start: Floats, end: Floats) -> Floats:
    """Return the steps of points that begin at `start`. Each search begins on the straight line to `end`."""
    steps, xy = np.empty((len(images) - 1, *start.shape)), start.astype(np.float32)
    for index in range(len(steps)):
        guess = (xy + (end - xy) / (len(steps) - index)).astype(np.float32)
        tracked_xy, is_tracked, _ = cv2.calcOpticalFlowPyrLK(
            images[index],
            images[index + 1],
            xy,
            guess.copy(),
            winSize=(_WINDOW_PX, _WINDOW_PX),
            maxLevel=_PYRAMID_LEVEL,
            criteria=_CRITERIA,
            flags=cv2.OPTFLOW_USE_INITIAL_FLOW,
        )
        steps[index], xy = np.where(is_tracked, tracked_xy - xy, np.nan), np.where(is_tracked, tracked_xy, guess)
    return steps
