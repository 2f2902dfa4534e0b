"""One interface to every pose network."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from marey.core.arrays import Floats, Image, Ints
from marey.core.name_matching import get_mirror_indices
from marey.core.parallel import get_cpu_count
from marey.reconstruction.triangulation import MIN_CONFIDENCE
from marey.vision.image_crop import (
    Crop,
    ImageSource,
    apply_affine,
    apply_brightening,
    clamp_crop,
    compute_crop_angle,
    compute_crop_rotation,
    compute_extent,
    fit_crop_to_box,
)
from marey.vision.inference import CpuModel
from marey.vision.inference_cuda import OnnxRuntimeModel, TorchModel, select_cuda_backend
from marey.vision.model_card import Card
from marey.vision.output_decoding import (
    BlazePoseDecoder,
    Decoder,
    DistributionDecoder,
    HeatmapDecoder,
    PersonDetector,
    SimccDecoder,
)

_DECODERS: dict[str, type[Decoder]] = {
    "blazepose": BlazePoseDecoder,
    "heatmap": HeatmapDecoder,
    "simcc": SimccDecoder,
    "distribution": DistributionDecoder,
}
_MIN_CONFIDENT_FRACTION = 0.25  # of the keypoints; with fewer there is no detection
_MAX_MIRROR_DISTANCE = 0.06  # in body sizes

View = tuple[ImageSource, Crop]
_Read = TypeVar("_Read")


@dataclass(frozen=True, eq=False)
class Pose:
    """One detection in one image. Every point has a position, whatever its confidence."""

    xy: Floats
    confidence: Floats
    confident_xy: Floats
    """`xy` as tracking uses it: NaN below `MIN_CONFIDENCE`, and left and right perhaps exchanged."""
    mirror: Ints
    """The order of the points that exchanges left and right."""
    angle: float
    """The angle of the crop that it was found in."""
    image_diagonal: float
    """In pixels."""
    runner_up: Floats | None = None
    """Keypoints × (x, y, confidence) of each one's second peak, where the decoding gives one."""
    is_exchanged: bool = False
    """Whether `confident_xy` has left and right the other way round than `xy`."""
    has_jump: bool = False
    """Whether a keypoint moved far from the previous keyframe, so that the next one gets both passes at once."""

    def swap_sides(self) -> "Pose":
        """Return the pose with left and right exchanged, for a network that confused front and back."""
        return replace(self, confident_xy=self.confident_xy[self.mirror], is_exchanged=not self.is_exchanged)


def _mirror_views(views: Sequence[View]) -> list[View]:
    return [(source, replace(crop, width=-crop.width)) for source, crop in views]


def _has_jump(peaks: Floats, previous: Pose | None) -> bool:
    """Whether a confident keypoint has moved far relative to the body since `previous`, or there is none."""
    if previous is None:
        return True
    is_confident = np.minimum(peaks[:, 0, 2], previous.confidence) >= MIN_CONFIDENCE
    steps = (peaks[:, 0, :2] - previous.xy)[is_confident]
    limit_px = _MAX_MIRROR_DISTANCE * compute_extent(previous.xy)
    return not len(steps) or bool(np.linalg.norm(steps - np.median(steps, axis=0), axis=1).max() > limit_px)


def create_decoder(card: Card) -> Decoder:
    return _DECODERS[card.decoding](card)


class Network:
    """A card with its compiled models."""

    def __init__(self, card: Card, directory: Path, weights: Mapping[str, Floats] | None = None) -> None:
        """`weights` are the named weights of one of Marey's own architectures, for PyTorch or to fill the graph."""
        self.card = card
        self._decode = create_decoder(card)
        self._model: CpuModel | TorchModel | OnnxRuntimeModel
        backend, model_path = select_cuda_backend(card), directory / card.model.file
        if backend == "torch" and weights:
            self._model = TorchModel(card, weights)
        elif backend == "onnxruntime":
            self._model = OnnxRuntimeModel(model_path, card.input, self._decode.select_outputs)
        else:
            self._model = CpuModel(model_path, card.input, self._decode.select_outputs, weights, card.exact)
        self._detect = PersonDetector(directory / card.detector.file) if card.detector else None
        anchors = card.framing.centre, card.framing.top, card.framing.bottom or card.framing.centre
        self._centre, self._top, self._bottom = ([card.keypoints.index(name) for name in names] for names in anchors)
        self._mirror = get_mirror_indices(card.keypoints)
        self._pool, self._background = ThreadPoolExecutor(get_cpu_count()), ThreadPoolExecutor(get_cpu_count())

    def submit(self, views: Sequence[View], previous: Sequence[Pose | None], index: int) -> Future[list[Pose | None]]:
        """Predict the poses of keyframe `index` in the background, so that several frames keep several cores busy.

        `previous` holds each view's latest pose. Where optical flow steadies the track, most keyframes get one pass.
        """
        if self.card.has_alternating_mirror:
            return self._background.submit(self._predict_alternately, views, previous, index % 2 == 1)
        return self._background.submit(self.predict_poses, views, allow_mirror=self.card.keyframe_rate_hz is None)

    def predict_poses(self, views: Sequence[View], allow_mirror: bool = True) -> list[Pose | None]:
        """Return the pose in each crop, or None where there is none."""
        views = self._clamp_views(views)
        if not (self.card.mirror and allow_mirror) or (
            isinstance(self._decode, DistributionDecoder) and len(views) != 1
        ):
            peaks = self._run_model(views, self._decode_peaks)
        elif isinstance(self._decode, DistributionDecoder):
            plain, mirrored = self._run_model([*views, *_mirror_views(views)], lambda _, outputs: outputs[0].copy())
            peaks = [self._decode_peaks(views[0], [(plain + mirrored[self._mirror, :, ::-1]) / 2])]
        else:
            both = self._run_model([*views, *_mirror_views(views)], self._decode_peaks)
            peaks = [self._average_peaks(*pair) for pair in zip(both[: len(views)], both[len(views) :], strict=True)]
        return [self._build_pose(*arguments) for arguments in zip(views, peaks, strict=True)]

    def _predict_alternately(
        self, views: Sequence[View], previous: Sequence[Pose | None], is_mirrored: bool
    ) -> list[Pose | None]:
        """Make the plain or the mirrored pass, and both after a jump, for which the passes may choose other limbs."""
        views = self._clamp_views(views)
        passes, rows = {False: views, True: _mirror_views(views)}, range(len(views))
        results: dict[tuple[int, bool], Floats] = {}

        def run_passes(both_rows: Sequence[int]) -> None:
            keys = [(row, is_mirrored) for row in rows] + [(row, not is_mirrored) for row in both_rows]
            keys = [key for key in keys if key not in results]
            peaks = self._run_model([passes[flip][row] for row, flip in keys], self._decode_peaks)
            results.update(zip(keys, peaks, strict=True))

        def merge_passes(row: int) -> Floats:
            if (row, not is_mirrored) in results:
                return self._average_peaks(results[row, False], results[row, True])
            return results[row, True][self._mirror] if is_mirrored else results[row, False]

        run_passes([row for row, pose in enumerate(previous) if pose is None or pose.has_jump])
        run_passes([row for row in rows if _has_jump(merge_passes(row), previous[row])])
        merged = [merge_passes(row) for row in rows]
        poses = map(self._build_pose, views, merged)
        return [
            pose and replace(pose, has_jump=_has_jump(peaks, before))
            for pose, peaks, before in zip(poses, merged, previous, strict=True)
        ]

    def _clamp_views(self, views: Sequence[View]) -> list[View]:
        return [(source, clamp_crop(crop, source.size, self.card.framing.smallest)) for source, crop in views]

    def predict_keypoints(self, image: Image) -> tuple[Floats, Floats]:
        """Positions and confidences in an image of the input's size."""
        return self._decode(self._model(image) if isinstance(self._model, CpuModel) else self._model([image])[0])

    def predict_full_frames(self, sources: Sequence[ImageSource]) -> list[Pose | None]:
        """Predict on whole images, for a full-frame network."""
        return self.predict_poses([(source, self._fit_crop(0, 0, *source.size, 0)) for source in sources])

    @property
    def max_inference_frames(self) -> int | None:
        """The inference budget above which cameras are interleaved; None on a GPU."""
        return self.card.looks if isinstance(self._model, CpuModel) else None

    def propose_crops(self, views: Sequence[View]) -> list[list[Crop]]:
        """For each square window, the crops in it that may contain an instance."""
        if detect := self._detect:
            return list(self._pool.map(lambda view: detect(*view), views))
        filled = [(source, self._fit_crop(w.x, w.y, w.width, w.height, w.angle)) for source, w in views]
        return [
            [self.compute_crop(pose.confident_xy, pose.angle)] if pose else [] for pose in self.predict_poses(filled)
        ]

    def compute_crop(self, xy: Floats, angle: float) -> Crop:
        """The crop that the network expects round these keypoints, of which some may be NaN.

        `angle` holds unless the card names keypoints to turn by.
        """
        present = xy[~np.isnan(xy[:, 0])]
        margin = self.card.framing.margin
        if self._centre and not np.isnan(xy[self._centre + self._top]).any():
            centre, top, bottom = (xy[anchor].mean(axis=0) for anchor in (self._centre, self._top, self._bottom))
            side = 2 * margin * np.hypot(*(present - centre).T).max()
            return self._fit_crop(
                centre[0], centre[1], side, side, compute_crop_angle(top - (centre if np.isnan(bottom[0]) else bottom))
            )
        rotation = compute_crop_rotation(angle)
        low, high = (present @ rotation).min(axis=0), (present @ rotation).max(axis=0)
        (x, y), (width, height) = rotation @ (low + high) / 2, (high - low) * margin
        return self._fit_crop(x, y, width, height, angle)

    def _fit_crop(self, x: float, y: float, width: float, height: float, angle: float) -> Crop:
        return fit_crop_to_box(np.array([x, y]), np.array([width, height]), self.card.input.size, angle)

    def _run_model(self, views: Sequence[View], read: Callable[[View, Sequence[Floats]], _Read]) -> list[_Read]:
        model = self._model
        if isinstance(model, CpuModel):
            map_function = self._pool.map if len(views) > 1 else map
            return list(map_function(lambda view: read(view, model(self._prepare_input(view))), views))
        if not views:
            return []
        outputs = model(list(self._pool.map(self._prepare_input, views)))
        return list(self._pool.map(read, views, outputs))

    def _prepare_input(self, view: View) -> Image:
        source, crop = view
        image = source.sample(crop.compute_image_from_input(self.card.input.size), self.card.input.size)
        return apply_brightening(image) if self.card.input.brighten else image

    def _decode_peaks(self, view: View, outputs: Sequence[Floats]) -> Floats:
        """Return keypoints × peaks × (x, y, confidence), in the source image's pixels."""
        source, crop = view
        if isinstance(self._decode, DistributionDecoder):
            peaks = self._decode.find_peaks(outputs)
        else:
            peaks = np.column_stack(self._decode(outputs)).astype(float)[:, None]
        peaks[..., :2] = apply_affine(crop.compute_image_from_input(self.card.input.size), peaks[..., :2])
        peaks[..., 2] *= ((peaks[..., :2] >= -0.5) & (peaks[..., :2] <= np.array(source.size) - 0.5)).all(axis=2)
        return peaks

    def _average_peaks(self, plain: Floats, mirrored: Floats) -> Floats:
        """Average the two passes by confidence. In each left-right pair, a point goes with the nearer of the two.

        Where the passes chose different limbs, their mean would lie on neither, so the more confident pass stands.
        """
        options = mirrored, mirrored[self._mirror]
        straight, crossed = (np.linalg.norm((option - plain)[:, 0, :2], axis=1) for option in options)
        is_crossed = crossed + crossed[self._mirror] <= straight + straight[self._mirror]
        both = np.stack([plain, np.where(is_crossed[:, None, None], *options[::-1])])
        weights = both[..., 2:] + 1e-6
        is_far = np.where(is_crossed, crossed, straight) > _MAX_MIRROR_DISTANCE * compute_extent(plain[:, 0, :2])
        is_far |= is_far[self._mirror]
        weights[weights[:, is_far].sum(axis=(1, 2, 3)).argmin(), is_far] = 0
        return (both * weights).sum(axis=0) / weights.sum(axis=0)

    def _build_pose(self, view: View, peaks: Floats) -> Pose | None:
        source, crop = view
        xy, confidence, runner_up = peaks[:, 0, :2], peaks[:, 0, 2], peaks[:, 1] if peaks.shape[1] > 1 else None
        is_confident = confidence >= MIN_CONFIDENCE
        if is_confident.mean() < _MIN_CONFIDENT_FRACTION and not self.card.is_full_frame:
            return None
        kept = np.where(is_confident[:, None], xy, np.nan)
        return Pose(xy, confidence, kept, self._mirror, crop.angle, float(np.hypot(*source.size)), runner_up)
