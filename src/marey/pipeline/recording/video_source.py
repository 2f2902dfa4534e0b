"""Track subjects in video with a pose network, in cached chunk tasks."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from marey.core.errors import InputError
from marey.core.keypoints import Keypoints
from marey.core.parallel import get_cpu_count
from marey.core.provenance import KeypointSource
from marey.core.rig import Rig
from marey.core.warning_codes import WarningCode
from marey.formats.weights.network_store import load_network, locate_network, read_built_in_cards
from marey.pipeline.many.task_executor import is_executor_local, run_tasks
from marey.pipeline.recording.camera_inputs import CameraInput
from marey.pipeline.run_log import RunLog
from marey.pipeline.storage.cache import Cache
from marey.reconstruction.single_view.limb_swaps import repair_sides
from marey.reconstruction.subject_selection import MultiViewTrack, select_by_rank
from marey.species import Species
from marey.vision.inference_cuda import select_cuda_backend
from marey.vision.pose_network import Network, Pose
from marey.vision.tracking.chunked_tracking import (
    ProgressCallback,
    TrackedChunk,
    TrackingJob,
    track_all_subjects,
    track_chunk,
)
from marey.vision.tracking.detection import Detection
from marey.vision.tracking.tracker import SceneScan, TrackerState, TrackHistory
from marey.vision.video_reader import Video

_CACHED_TYPES = (TrackedChunk, TrackerState, SceneScan, TrackHistory, Detection, Pose)
_EXTERNAL_WEIGHT_SUFFIXES = (".bin", ".data", ".onnx_data")
_NETWORK_LOAD_LOCK = threading.Lock()


class LazyNetwork:
    """A network that is loaded on first use, and pickled by name."""

    def __init__(self, network: str | Path) -> None:
        self.card, self._directory = locate_network(network)
        self._name = network if str(network).lower() in read_built_in_cards() else Path(network).absolute()
        self._on_gpu = select_cuda_backend(self.card) is not None
        self.max_inference_frames = None if self._on_gpu else self.card.looks
        self._loaded: Network | None = None

    def get_network(self) -> Network:
        with _NETWORK_LOAD_LOCK:
            self._loaded = self._loaded or load_network(self._name)
        return self._loaded

    def compute_cache_key(self, cache: Cache) -> list[Any]:
        """Identify the network by its card, which holds the backbone's hash, and by its graph and external weight
        files.
        """
        named = [self._directory / card_file.file for card_file in self.card.files]
        external_weights = sorted(
            path for suffix in _EXTERNAL_WEIGHT_SUFFIXES for path in named[0].parent.glob(f"*{suffix}")
        )
        hashes = [cache.hash_file(path) for path in (*named, *external_weights) if path.is_file()]
        return [self.card.model_dump_json(), hashes, self._on_gpu]

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_loaded": None}


def track_chunks_cached(
    chunks: Sequence[TrackingJob], network: LazyNetwork, cache: Cache, advance: ProgressCallback
) -> Iterator[TrackedChunk]:
    """Yield each chunk's result in order. A cache miss becomes a task, which stores its result when it finishes."""
    entries = [
        cache.get_entry("keypoints", partial(_list_chunk_inputs, chunk, network, cache), _CACHED_TYPES)
        for chunk in chunks
    ]
    stored, is_local = [entry.read() for entry in entries], is_executor_local()
    missing = [
        (entry, uncached_chunk)
        for entry, uncached_chunk, cached_result in zip(entries, chunks, stored, strict=True)
        if cached_result is None
    ]
    track_function = partial(_run_chunk_task, network=network, advance=advance if is_local else _discard_progress)
    done = run_tasks([partial(entry.get, partial(track_function, chunk)) for entry, chunk in missing])
    for chunk, cached_result in zip(chunks, stored, strict=True):
        chunk_result = cached_result or next(done)
        if cached_result or not is_local:
            advance(chunk.skip * sum(map(len, chunk_result.times)))
        yield chunk_result


def _list_chunk_inputs(chunk: TrackingJob, network: LazyNetwork, cache: Cache) -> list[Any]:
    videos = [[*map(cache.hash_file, video.paths), video.settings] for video in chunk.videos]
    return [replace(chunk, videos=[]), videos, network.compute_cache_key(cache)]


def _run_chunk_task(chunk: TrackingJob, network: LazyNetwork, advance: ProgressCallback) -> TrackedChunk:
    return track_chunk(chunk, network.get_network(), advance)


def _discard_progress(_: int) -> None:
    """Ignore progress, which a remote process cannot report."""


class VideoSubjectSource:
    """Track subjects with a pose network."""

    def __init__(
        self, network: str | Path | None, max_inference_frames: int | None, species: Species | None, journal: RunLog
    ):
        if network is None:
            raise InputError("These are videos, and no network is known for them. Name one with --network.")
        with journal.record_stage("network", "Loading the network") as stage:
            self._network = LazyNetwork(network)
            card = self._network.card
            stage.detail = f"{card.name}, {len(card.keypoints)} keypoints"
        if species:
            species.check_names(card.keypoints, "the network's keypoints")
        self._species = species
        self._names = species.rename_aliases(card.keypoints) if species else card.keypoints
        journal.record_provenance(keypoint_source=KeypointSource.NETWORK)
        self._max_inference_frames, self._journal = max_inference_frames or self._network.max_inference_frames, journal

    def track_single_video(self, name: str, video: Video, rank: int = 1) -> Keypoints:
        """Track the subject of `rank`, where 1 is the most prominent, in every frame of a single `video`."""
        with self._open_stage("keypoints", "Finding keypoints", {name: video}) as advance:
            track = select_by_rank(self._track_subjects([video], None, advance, None), rank)
            [keypoints] = self._log_detection_count(track.views)
        return replace(keypoints, names=self._names)

    def track_per_camera(self, camera_inputs: Sequence[CameraInput]) -> list[Keypoints]:
        videos, max_inference_frames = (
            _get_aligned_videos(camera_inputs),
            self._max_inference_frames and max(self._max_inference_frames // len(camera_inputs), 1),
        )
        with self._open_stage("alone", "Following the subject in each camera alone", videos) as advance:
            tracks = [self._track_subjects([video], None, advance, max_inference_frames) for video in videos.values()]
            with ThreadPoolExecutor(get_cpu_count()) as pool:
                jobs = [pool.submit(copy_context().run, track_iterator.__next__) for track_iterator in tracks]
                views = [job.result().views[0] for job in jobs]
            views = self._to_camera_clocks(self._log_detection_count(views), camera_inputs)
        # A network that takes a subject's front for its back, for part of a clip, would hide the camera's time offset.
        return [repair_sides(view, self._species)[0] for view in views] if self._species else views

    def track_across_cameras(self, camera_inputs: Sequence[CameraInput]) -> Iterator[MultiViewTrack]:
        videos, rig = _get_aligned_videos(camera_inputs), tuple(camera_input.camera for camera_input in camera_inputs)
        tracks = self._track_subjects(
            list(videos.values()), rig, self._create_progress_callback(videos), self._max_inference_frames
        )
        key, label = "keypoints", "Finding keypoints"
        while True:
            with self._open_stage(key, label, videos):
                if (track := next(tracks, None)) is None:
                    return
                views = self._to_camera_clocks(self._log_detection_count(track.views), camera_inputs)
            yield replace(track, views=views)
            key, label = "others", "Looking for another subject"

    def _track_subjects(
        self, videos: list[Video], rig: Rig | None, advance: ProgressCallback, max_inference_frames: int | None
    ) -> Iterator[MultiViewTrack]:
        chunk_tracker = partial(track_chunks_cached, network=self._network, cache=self._journal.cache, advance=advance)
        return track_all_subjects(videos, rig, self._network.card, chunk_tracker, max_inference_frames)

    def _create_progress_callback(self, videos: Mapping[str, Video]) -> ProgressCallback:
        return partial(
            self._journal.report_progress, total=sum(video.expected_frames for video in videos.values()) or None
        )

    @contextmanager
    def _open_stage(self, key: str, label: str, videos: Mapping[str, Video]) -> Iterator[ProgressCallback]:
        with self._journal.record_stage(key, label):
            yield self._create_progress_callback(videos)
        for name, video in videos.items():
            if video.damaged:
                message = f"{video.path.name} is damaged; the frames that could be read are used."
                self._journal.warn(WarningCode.VIDEO_DAMAGED, message, name)

    def _log_detection_count(self, views: Sequence[Keypoints]) -> Sequence[Keypoints]:
        is_detected = np.concatenate([keypoints.confidence.any(axis=1) for keypoints in views])
        self._journal.stages[-1].detail = f"in {is_detected.sum():,} of {len(is_detected):,} camera frames"
        return views

    def _to_camera_clocks(self, views: Sequence[Keypoints], camera_inputs: Sequence[CameraInput]) -> list[Keypoints]:
        return [
            replace(camera_input.to_camera_clock(camera_keypoints), names=self._names)
            for camera_keypoints, camera_input in zip(views, camera_inputs, strict=True)
        ]


def _get_aligned_videos(camera_inputs: Sequence[CameraInput]) -> dict[str, Video]:
    return {
        camera_input.camera.name: video for camera_input in camera_inputs if (video := camera_input.get_aligned_video())
    }
