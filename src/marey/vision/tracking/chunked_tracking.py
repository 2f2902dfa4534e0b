"""Track subjects through videos, in time chunks that are processed independently and then joined.

Each chunk first takes the detection that is most prominent just before its start. If that is not the subject with which
the previous chunk ended, it is tracked again from that chunk's state.
"""

from bisect import bisect
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, dropwhile, groupby, islice, pairwise

import numpy as np

from marey.core.arrays import Floats
from marey.core.keypoints import Keypoints
from marey.core.name_matching import get_mirror_indices
from marey.core.parallel import get_cpu_count
from marey.core.rig import Rig
from marey.reconstruction.subject_selection import MAX_SUBJECT_COUNT, MultiViewTrack, is_competing_subject, is_subject
from marey.vision.image_crop import ImageSource
from marey.vision.model_card import Card
from marey.vision.pose_network import Network, Pose
from marey.vision.tracking.detection import MAX_DUPLICATE_DISTANCE, CalibratedCameras, Detector, SingleCamera
from marey.vision.tracking.optical_flow import merge_flow
from marey.vision.tracking.peak_selection import is_plausible_track, select_peaks
from marey.vision.tracking.track_recorder import EXCHANGED, FLOW, MAX_KEYFRAME_STEP, PEAKS, TrackRecorder
from marey.vision.tracking.tracker import (
    CameraScheduler,
    SceneScan,
    Tracker,
    TrackerState,
    TrackHistory,
    is_large_enough,
    is_similar,
    merge_bystanders,
)
from marey.vision.video_reader import Frame, Video, compute_half_period, iterate_time_steps

WARMUP_S = 1.5
"""A chunk without the previous chunk's state starts this much early, to find its subject."""
_BATCH_SIZE = 16
_RATE_TOLERANCE = 1.1  # a video that is no more than so much faster than the keyframes has only keyframes
# The network starts on a frame this early. The count does not depend on the cores, so that results do not either.
_LOOKAHEAD_S, _MAX_LOOKAHEAD_COUNT = 0.1, 4

ProgressCallback = Callable[[int], None]
"""Receives the number of frames just completed."""
POSE_OBSERVER: ContextVar[Callable[[Frame, Sequence[str], Pose], None] | None] = ContextVar("observer", default=None)
"""Receives a keyframe, the keypoint names and the pose in that keyframe, for a live preview."""


@dataclass(frozen=True, eq=False)
class TrackingJob:
    """The inputs of `track_chunk`, except the network."""

    videos: Sequence[Video]
    rig: Rig | None
    cameras_per_step: int
    """The number of cameras on which the network runs in each time step."""
    skip: int
    """The frame stride of inference."""
    scan_interval_s: float
    avoid: Sequence[SceneScan] = ()
    taken: Sequence[TrackHistory] = ()
    start: float = -np.inf
    end: float = np.inf
    state: TrackerState | None = None
    keyframe_rate_hz: float | None = None
    """If set, the network sees only keyframes, and optical flow is measured between them."""


@dataclass(frozen=True, eq=False)
class TrackedChunk:
    """The tracking result for the frames from a chunk's start up to its end."""

    times: Sequence[Floats]
    rows: Sequence[Floats]
    """For each camera, the table of a `TrackRecorder`."""
    damaged: Sequence[bool]
    scans: Sequence[SceneScan]
    """Segment 0 is the track segment that was active at the chunk's start."""
    history: TrackHistory
    start_state: TrackerState
    end_state: TrackerState


def track_chunk(job: TrackingJob, network: Network, advance: ProgressCallback) -> TrackedChunk:
    lead = 0 if job.state or network.card.is_full_frame else WARMUP_S
    videos = [video.with_time_range(job.start - lead, job.end) for video in job.videos]
    scene = CalibratedCameras(job.rig) if job.rig else SingleCamera()
    scheduler, count = CameraScheduler(job.rig, job.cameras_per_step), len(network.card.keypoints)
    tracker = Tracker(Detector(network, scene), scene, scheduler, job.scan_interval_s, job.avoid, job.taken)
    if job.state:
        tracker.restore_state(job.state)
    skip = 1 if network.card.is_full_frame else job.skip
    with ThreadPoolExecutor(get_cpu_count()) as pool:
        recorders = [TrackRecorder(count, pool if job.keyframe_rate_hz else None, len(videos)) for _ in videos]

        def store_poses(poses_by_time: Mapping[float, Mapping[int, Pose | None]]) -> None:
            for camera, recorder in enumerate(recorders):
                recorder.add_poses({time: poses.get(camera) for time, poses in poses_by_time.items()})

        start_state = None
        for step in (
            _iterate_full_frame_steps(videos, network)
            if network.card.is_full_frame
            else _iterate_tracked_steps(videos, job, tracker, network.card)
        ):
            chunk_frames = {camera: frame for camera, frame in step.frames.items() if frame.time >= job.start}
            if chunk_frames and start_state is None:
                start_state = tracker.start_recording(job.start)
            for camera, frame in chunk_frames.items():
                recorders[camera].add_frame(frame, step.time if camera in step.keyframes else None)
            store_poses(poses_by_time := step.get_poses())
            _notify_observer(step.keyframes, poses_by_time.get(step.time, {}), network.card.keypoints)
            advance(skip * len(chunk_frames))
        start_state = start_state or tracker.start_recording(job.start)
        store_poses(tracker.finalize_candidate())
        times, tables = (
            [np.array(camera_recorder.times) for camera_recorder in recorders],
            [camera_recorder.build_table() for camera_recorder in recorders],
        )
    history = TrackHistory(
        np.array([*tracker.history]), np.array([*tracker.history.values()], np.float32), compute_half_period(videos)
    )
    end_state = tracker.export_state(job.end) if job.end < np.inf else TrackerState()
    damaged = [video.damaged for video in videos]
    return TrackedChunk(times, tables, damaged, tracker.scans, history, start_state, end_state)


def _notify_observer(keyframes: Mapping[int, Frame], poses: Mapping[int, Pose | None], names: Sequence[str]) -> None:
    """Pass the first camera's keyframe that has a pose to `POSE_OBSERVER`."""
    observer = POSE_OBSERVER.get()
    for camera, frame in sorted(keyframes.items()):
        if observer and (pose := poses.get(camera)):
            observer(frame, names, pose)
            return


def to_pose_row(pose: Pose | None, count: int) -> Floats:
    """A pose of `count` keypoints as rows of x, y and confidence."""
    if pose is None:
        return np.tile(np.array([np.nan, np.nan, 0], np.float32), (count, 1))
    return np.column_stack([pose.xy, pose.confidence]).astype(np.float32)


@dataclass(eq=False)
class _TimeStep:
    """The frames of one instant, by camera."""

    frames: dict[int, Frame]
    keyframes: dict[int, Frame]
    get_poses: Callable[[], Mapping[float, Mapping[int, Pose | None]]] = dict
    """Returns the poses that this time step finalizes, by time and camera."""

    @property
    def time(self) -> float:
        return min(frame.time for frame in self.frames.values())


def _iterate_tracked_steps(
    videos: Sequence[Video], job: TrackingJob, tracker: Tracker, card: Card
) -> Iterator[_TimeStep]:
    """Yield each time step shortly after the network has started on it.

    Where frames are skipped, every chunk keeps the frame grid of the first.
    """
    all_frames, video, skip = iterate_time_steps(videos), videos[0], job.skip
    if skip > 1:
        all_frames = dropwhile(lambda frames: round((frames[0].time - video.offset) * video.rate) % skip, all_frames)
    rate_hz = min(video.rate / skip, job.keyframe_rate_hz or np.inf)
    lookahead_count = int(np.clip(_LOOKAHEAD_S * rate_hz + 0.1, 1, _MAX_LOOKAHEAD_COUNT))
    if (
        card.framing.centre
    ):  # such a network pulls these keypoints towards the crop's centre, so a late crop biases them
        lookahead_count = 0
    end_on_rate_hz = card.end_on_keyframe_rate_hz if job.keyframe_rate_hz and not job.rig else None

    def get_min_step() -> int:
        """Return the fewest frames from one keyframe to the next, by the subject's latest pose."""
        return round(video.rate / end_on_rate_hz) if end_on_rate_hz and tracker.is_end_on else 1

    window: deque[_TimeStep] = deque()
    for step in _choose_keyframes(islice(all_frames, 0, None, skip), videos, job, get_min_step):
        window.append(step)
        if step.keyframes:
            tracker.submit_prefetch(step.time, step.keyframes)
            step.get_poses = partial(tracker.step, step.time, step.keyframes)
        max_count = min(lookahead_count, 1) if get_min_step() > 1 else lookahead_count
        while sum(bool(queued_step.keyframes) for queued_step in window) > max_count:
            yield window.popleft()
    yield from window


def _choose_keyframes(
    all_frames: Iterator[dict[int, Frame]], videos: Sequence[Video], job: TrackingJob, get_min_step: Callable[[], int]
) -> Iterator[_TimeStep]:
    """A keyframe is a camera's first frame after each tick of a clock that all share, or one at a chunk's ends."""
    rate_hz = max(job.keyframe_rate_hz or np.inf, max(video.rate for video in videos) / MAX_KEYFRAME_STEP)
    previous, step_counts = np.full(len(videos), -np.inf), np.full(len(videos), MAX_KEYFRAME_STEP)
    for frames, following in pairwise(chain(all_frames, [{}])):
        keyframes = {}
        for camera, frame in frames.items():
            before, previous[camera] = previous[camera], frame.time
            is_at_end = not following or before < job.start <= frame.time
            is_on_tick = videos[camera].rate < _RATE_TOLERANCE * rate_hz or np.diff(
                np.floor((np.array([before, frame.time]) + 0.25 / videos[camera].rate) * rate_hz)
            )
            step_counts[camera] += 1
            is_due = is_on_tick and step_counts[camera] >= get_min_step()
            if is_at_end or is_due or step_counts[camera] >= MAX_KEYFRAME_STEP:
                keyframes[camera], step_counts[camera] = frame, 0
        yield _TimeStep(frames, keyframes)


def _iterate_full_frame_steps(videos: Sequence[Video], network: Network) -> Iterator[_TimeStep]:
    """Predict each frame independently, in batches."""
    for camera, video in enumerate(videos):
        frames = (step[0] for step in iterate_time_steps([video]))
        while batch := list(islice(frames, _BATCH_SIZE)):
            for frame, pose in zip(batch, network.predict_full_frames(batch), strict=True):
                yield _TimeStep({camera: frame}, {camera: frame}, {frame.time: {camera: pose}}.copy)


CHUNK_DURATION_S = 30.0
"""A recording of at least twice this duration is split into equal chunks of at least this duration."""
_MAX_SIZE_COUNT = 100

ChunkRunner = Callable[[Sequence[TrackingJob]], Iterator[TrackedChunk]]
"""Tracks chunks, in any order or concurrently, and yields the results in order."""


def find_chunk_boundaries(videos: Sequence[Video]) -> list[float]:
    """Return the times between chunks; none if a video's timestamps do not allow seeking."""
    if all(0 < video.expected_frames < 2 * CHUNK_DURATION_S * video.rate for video in videos):
        return []
    lengths = [video.read_seekable_duration() for video in videos]
    count = int(max(lengths) / CHUNK_DURATION_S) if all(lengths) else 1
    start = min(video.offset for video in videos)
    end = max(video.offset + length for video, length in zip(videos, lengths, strict=True))
    return np.linspace(start, end, max(count, 1) + 1)[1:-1].tolist()


def track_all_chunks(full_job: TrackingJob, boundaries: Sequence[float], run_chunks: ChunkRunner) -> TrackedChunk:
    jobs = [_slice_job(full_job, *span) for span in pairwise([-np.inf, *boundaries, np.inf])]
    parts: list[TrackedChunk] = []
    state = None
    for job, part in zip(jobs, run_chunks(jobs), strict=True):
        if state is None or _is_continuation(part, state):
            parts.append(part)
            state = _merge_states(part.end_state, state or TrackerState())
        else:
            parts += run_chunks([replace(job, state=state)])
            state = _merge_states(parts[-1].end_state, TrackerState())
    return _concatenate_chunks(parts)


def _slice_job(full_job: TrackingJob, start: float, end: float) -> TrackingJob:
    first, last = (bisect(full_job.avoid, time, key=lambda scan: scan.time) for time in (start - WARMUP_S, end))
    taken = [history.select_time_range(start - WARMUP_S, end) for history in full_job.taken]
    return replace(full_job, start=start, end=end, avoid=full_job.avoid[max(first - 1, 0) : last + 1], taken=taken)


def _is_continuation(part: TrackedChunk, before: TrackerState) -> bool:
    """Whether a chunk tracked without prior state has the subject that it would have had with `before`."""
    subject, earlier = part.start_state.subject, before.subject
    if subject or earlier:
        return bool(subject and earlier and subject.compute_distance(earlier) <= MAX_DUPLICATE_DISTANCE)
    if not part.scans:
        return True
    detection = part.scans[0].subject
    return is_large_enough(detection, before.sizes) and not any(
        is_similar(detection, other) for other in before.bystanders
    )


def _merge_states(state: TrackerState, earlier: TrackerState) -> TrackerState:
    bystanders = merge_bystanders(state.bystanders, earlier.bystanders)
    return replace(state, bystanders=bystanders, sizes=[*earlier.sizes, *state.sizes][-_MAX_SIZE_COUNT:])


def _concatenate_chunks(parts: Sequence[TrackedChunk]) -> TrackedChunk:
    scans: list[SceneScan] = []
    for part in parts:
        current_segment = scans[-1].segment if scans else 0
        scans += [replace(scan, segment=current_segment + scan.segment) for scan in part.scans]
    histories = [part.history for part in parts if len(part.history.times)] or [parts[0].history]
    times, points = np.concatenate([t.times for t in histories]), np.concatenate([t.points for t in histories])
    order, cameras = np.argsort(times, kind="stable"), range(len(parts[0].times))
    return TrackedChunk(
        [np.concatenate([part.times[camera] for part in parts]) for camera in cameras],
        [np.concatenate([part.rows[camera] for part in parts]) for camera in cameras],
        [any(part.damaged[camera] for part in parts) for camera in cameras],
        scans,
        TrackHistory(times[order], points[order], histories[0].step_duration_s),
        parts[0].start_state,
        parts[-1].end_state,
    )


_MIN_SCAN_COUNT = 4  # at least, over a recording
_MAX_SCAN_INTERVAL_S = 2.0  # at most
_BYSTANDER_RATIO = 1.5
_MIN_INFERENCE_RATE_HZ = 12  # at which a single video is processed


def track_subject(
    videos: Sequence[Video],
    rig: Rig | None,
    network: Network,
    advance: ProgressCallback,
    max_inference_frames: int | None = None,
) -> Sequence[Keypoints]:
    """Return the keypoints of the most prominent individual in a single video, or in the videos of a rig.

    If the videos hold more than `max_inference_frames` frames, the cameras are interleaved, two or more at a time, and
    the skipped frames stay empty. A single video skips frames instead.
    """
    return next(
        track_all_subjects(
            videos,
            rig,
            network.card,
            lambda jobs: (track_chunk(job, network, advance) for job in jobs),
            max_inference_frames,
        )
    ).views


def track_all_subjects(
    videos: Sequence[Video],
    rig: Rig | None,
    card: Card,
    run_chunks: ChunkRunner,
    max_inference_frames: int | None = None,
) -> Iterator[MultiViewTrack]:
    """Yield the result of `track_subject`, and then each further subject, for which the videos are read again."""
    longest = max(videos, key=lambda video: video.expected_frames)
    keyframe_count = longest.expected_frames * min((card.keyframe_rate_hz or np.inf) / longest.rate, 1)
    keyframe_rate_hz = (
        card.keyframe_rate_hz
        if not max_inference_frames or keyframe_count * len(videos) <= max_inference_frames
        else None
    )
    max_inference_frames = None if keyframe_rate_hz else max_inference_frames
    cameras_per_step = (
        max(2, max_inference_frames // max(longest.expected_frames, 1)) if max_inference_frames else len(videos)
    )
    skip = (
        max(1, int(min(longest.expected_frames / max_inference_frames, longest.rate / _MIN_INFERENCE_RATE_HZ)))
        if max_inference_frames and not rig
        else 1
    )
    scan_interval_s = min(
        _MAX_SCAN_INTERVAL_S, longest.expected_frames / longest.rate / _MIN_SCAN_COUNT or _MAX_SCAN_INTERVAL_S
    )
    full_job, boundaries = (
        TrackingJob(videos, rig, cameras_per_step, skip, scan_interval_s, keyframe_rate_hz=keyframe_rate_hz),
        find_chunk_boundaries(videos),
    )
    taken: list[TrackHistory] = []

    def track_next_subject() -> MultiViewTrack:
        tracked = track_all_chunks(replace(full_job, taken=taken), boundaries, run_chunks)
        segments = [list(segment) for _, segment in groupby(tracked.scans, lambda scan: scan.segment)]
        if mistaken := [scan for segment in segments if _is_bystander_segment(segment) for scan in segment]:
            tracked = track_all_chunks(replace(full_job, avoid=mistaken, taken=taken), boundaries, run_chunks)
        taken.append(tracked.history)
        for video, damaged in zip(videos, tracked.damaged, strict=True):
            video.damaged |= damaged
        views = [_build_track(card, *camera) for camera in zip(tracked.times, tracked.rows, strict=True)]
        if not any(is_plausible_track(table[:, :, PEAKS], card) for table in tracked.rows):
            views = [replace(view, xy=view.xy * np.nan, confidence=view.confidence * 0) for view in views]
        return MultiViewTrack(views, _is_crowded(tracked.scans))

    yield (first := track_next_subject())
    if card.is_full_frame:
        return
    while len(taken) < MAX_SUBJECT_COUNT and is_subject((other := track_next_subject()).views, first.views):
        yield other


def detect_in_image(source: ImageSource, network: Network) -> Pose | None:
    """Return the most prominent pose in one image."""
    if network.card.is_full_frame:
        return network.predict_full_frames([source])[0]
    search = Detector(network, SingleCamera())
    detections = search.detect_large({0: source}) or search.detect_all({0: source})
    return detections[0].poses[0] if detections else None


def to_keypoints(names: tuple[str, ...], times: Sequence[float] | Floats, rows: Sequence[Floats] | Floats) -> Keypoints:
    table = np.array(rows, dtype=float).reshape(len(rows), len(names), 3)
    return Keypoints(names, np.arange(len(rows)), np.array(times), table[..., :2], table[..., 2])


def _build_track(card: Card, times: Floats, table: Floats) -> Keypoints:
    """Return the steadied keypoints with the network's own sides, which a later stage judges over the whole track."""
    keypoints = merge_flow(
        times, select_peaks(times, table[:, :, PEAKS], card), table[:, :, FLOW], card.has_alternating_mirror
    )
    flags = table[:, 0, EXCHANGED, 0]
    latest_keyframes = np.maximum.accumulate(np.where(np.isfinite(flags), np.arange(len(flags)), 0))
    is_exchanged = flags[latest_keyframes] == 1
    keypoints[is_exchanged] = keypoints[is_exchanged][:, get_mirror_indices(card.keypoints)]
    return to_keypoints(card.keypoints, times, keypoints)


def _is_bystander_segment(segment: Sequence[SceneScan]) -> bool:
    """Whether other individuals were more prominent than the subject during `segment`."""
    competitors = [(scan.competitor, scan.subject) for scan in segment if scan.competitor]
    competitor_score = sum(
        min(competitor.apparent_size, competitor.prominence / len(subject.poses)) ** 2
        for competitor, subject in competitors
    )
    return competitor_score > _BYSTANDER_RATIO * sum(scan.subject.apparent_size**2 for scan in segment)


def _is_crowded(scans: Sequence[SceneScan]) -> bool:
    pairs = [(scan.competitor, scan.subject) for scan in scans if scan.competitor]
    competitors = [
        is_competing_subject(len(a.poses) / len(b.poses), a.apparent_size / b.apparent_size) for a, b in pairs
    ]
    return sum(competitors) >= max(2, len(scans) / 5)
