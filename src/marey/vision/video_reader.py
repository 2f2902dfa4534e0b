"""Read videos as streams of upright frames with their own timestamps, alone or merged in time order."""

import hashlib
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from copy import copy
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain, dropwhile
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np

from marey.core.arrays import Floats, Image
from marey.core.errors import InputError
from marey.core.resampling import TimeMap, estimate_sample_interval, find_high_speed_rate
from marey.vision.chapter_file import ChapterFile
from marey.vision.image_crop import Crop, build_affine, compute_downsampling_map, warp_plane

_FULL_RANGE = 2
_PREFETCH_FRAME_COUNT = 3  # with fewer, the network waits for the frames between two keyframes
# Red's and blue's luma coefficients, by ITU-T H.273 matrix number. Untagged video is BT.601, as in FFmpeg.
_LUMA_COEFFICIENTS = {1: (0.2126, 0.0722), 9: (0.2627, 0.0593)}
_BT601 = (0.299, 0.114)


@dataclass(frozen=True, eq=False)
class Frame:
    """A decoded frame. Only the part that is asked for is ever turned and converted to RGB."""

    number: int
    time: float
    """Seconds since the first frame, plus the video's offset."""
    stored: av.VideoFrame
    quarter_turns: int
    """Anticlockwise turns that make the stored pixels upright."""
    mirrored: bool = False
    """Whether they are then flipped left for right."""
    pixel_aspect: float = 1.0
    """The factor by which the stored width is stretched, before turning."""

    @property
    def size(self) -> tuple[int, int]:
        return _get_upright_size((self.stored.width, self.stored.height), self.quarter_turns, self.pixel_aspect)

    def sample_luma(self, image_from_input: Floats, size: tuple[int, int]) -> Image:
        """Like `sample`, but return only the stored luma plane's gray levels."""
        luma = _get_plane_pixels(self._planar_frame.planes[0])
        return warp_plane(luma, self._luma_from_image @ image_from_input, size, 0)

    def sample_yuv420(self, image_from_input: Floats, size: tuple[int, int]) -> av.VideoFrame:
        """Like `sample`, but return a frame for an encoder, without conversion to RGB. `size` must be even."""
        frame, half_from_full = self._planar_frame, compute_downsampling_map(2)
        chroma_from_half = half_from_full @ self._luma_from_image @ image_from_input @ np.linalg.inv(half_from_full)
        half_size = size[0] // 2, size[1] // 2
        chroma = [warp_plane(_get_plane_pixels(plane), chroma_from_half, half_size, 128) for plane in frame.planes[1:]]
        pixels = np.concatenate([self.sample_luma(image_from_input, size), *chroma], axis=None)
        sampled = av.VideoFrame.from_ndarray(pixels.reshape(-1, size[0]), format="yuv420p")
        sampled.colorspace, sampled.color_range = frame.colorspace, frame.color_range
        return sampled

    @cached_property
    def _planar_frame(self) -> av.VideoFrame:
        return self.stored if self.stored.format.name == "yuvj420p" else self.stored.reformat(format="yuv420p")

    @cached_property
    def _luma_from_image(self) -> Floats:
        width, height = self.size[0] * (-1 if self.mirrored else 1), self.size[1]
        display_width = self.size[self.quarter_turns % 2]
        center = (display_width - 1) / 2, (self.stored.height - 1) / 2
        upright = Crop(*center, width, height, self.quarter_turns * np.pi / 2)
        scale = self.stored.width / display_width
        luma_from_display = build_affine(np.diag([scale, 1]), np.array([(scale - 1) / 2, 0]))
        return luma_from_display @ upright.compute_image_from_input(self.size)

    def sample(self, image_from_input: Floats, size: tuple[int, int]) -> Image:
        frame, luma_from_input = self._planar_frame, self._luma_from_image @ image_from_input
        chroma_from_input = compute_downsampling_map(2) @ luma_from_input
        y, u, v = map(_get_plane_pixels, frame.planes)
        planes = [
            warp_plane(y, luma_from_input, size, 0),
            *(warp_plane(plane, chroma_from_input, size, 128) for plane in (u, v)),
        ]
        colours = _compute_rgb_from_yuv(frame.colorspace, frame.color_range == _FULL_RANGE)
        return np.asarray(cv2.transform(cv2.merge(planes), colours))


def _get_upright_size(stored_size: tuple[int, int], quarter_turns: int, pixel_aspect: float) -> tuple[int, int]:
    width, height = round(stored_size[0] * pixel_aspect), stored_size[1]
    return (height, width) if quarter_turns % 2 else (width, height)


def _get_plane_pixels(plane: Any) -> Image:
    return np.frombuffer(plane, np.uint8).reshape(-1, plane.line_size)[: plane.height, : plane.width]


@cache
def _compute_rgb_from_yuv(matrix_number: int, full_range: bool) -> Floats:
    red, blue = _LUMA_COEFFICIENTS.get(matrix_number, _BT601)
    luma = np.array([red, 1 - red - blue, blue])
    yuv_from_rgb = np.array([luma, ([0, 0, 1] - luma) / (2 - 2 * blue), ([1, 0, 0] - luma) / (2 - 2 * red)])
    linear = np.linalg.inv(yuv_from_rgb) * (1 if full_range else 255 / np.array([219, 224, 224]))
    return np.column_stack([linear, -linear @ [0 if full_range else 16, 128, 128]])


class Video:
    """A camera's recording, on the clock at which it was captured."""

    def __init__(
        self, path: Path, rate: float | None = None, chapters: Sequence[Path] = (), frame_times: Floats | None = None
    ) -> None:
        """`rate` is the capture rate of a video that is stored at another speed, and overrules the file's tag.

        `chapters` are the files that continue `path`. `frame_times` are the capture times in seconds, one per frame,
        and overrule both the file's timestamps and `rate`.
        """
        self.path, self.paths = path, (path, *chapters)
        self._files = [ChapterFile(chapter_path) for chapter_path in self.paths]
        first = self._files[0]
        if any((file.stored_size, file.rate) != (first.stored_size, first.rate) for file in self._files):
            raise InputError(f"The chapters of {path} differ in frame size or rate. Give the files of one recording.")
        self._chapter_starts = np.cumsum([0, *(file.frame_count / file.average_rate for file in self._files)])[:-1]
        self.expected_frames = sum(file.frame_count for file in self._files)
        self.quarter_turns = first.quarter_turns
        self.has_frame_times = frame_times is not None
        self.capture_rate: float | None = None
        """The rate from the file's tag or stretched timestamps, if it is used instead of the playback rate."""
        self.rate, self._time_map = self._build_time_map(rate, frame_times)
        self.damaged = False
        """Whether a read met data that could not be decoded."""
        self.offset, self._mirrored, self._span, self._pixel_aspect = 0.0, False, (-np.inf, np.inf), 1.0

    def _build_time_map(self, rate: float | None, frame_times: Floats | None) -> tuple[float, TimeMap]:
        """Return the capture rate and the map from stored times."""
        first, stored_rate = self._files[0], self._files[0].rate
        if frame_times is not None:
            stamps = self._read_stored_times()
            stamps = stamps if len(stamps) else np.arange(self.expected_frames) / stored_rate
            count, rate = min(len(stamps), len(frame_times)), 1 / estimate_sample_interval(frame_times)
            return rate, TimeMap(stored_rate / rate, stamps[:count], frame_times[:count])
        if first.has_variable_rate:
            stamps = self._read_stored_times()
            if high_speed_rate := find_high_speed_rate(stamps):
                self.capture_rate, rate = None if rate else high_speed_rate, rate or high_speed_rate
                return rate, TimeMap(high_speed_rate / rate, stamps, np.arange(len(stamps)) / rate)
            if (rate or first.capture_rate) and len(stamps) > 1:
                stored_rate = 1 / estimate_sample_interval(stamps)
        self.capture_rate = None if rate else first.capture_rate
        rate = rate or first.capture_rate or stored_rate
        return rate, TimeMap(stored_rate / rate)

    @property
    def size(self) -> tuple[int, int]:
        """Width and height of the upright frames."""
        return _get_upright_size(self._files[0].stored_size, self.quarter_turns, self._pixel_aspect)

    def with_square_pixels(self) -> "Video":
        """The same video, stretched by its pixel aspect ratio. By default, frames have the stored pixels."""
        video = copy(self)
        video._pixel_aspect = self._files[0].pixel_aspect
        return video

    def with_decoder_options(self, options: dict[str, str]) -> "Video":
        """Return a copy that passes `options`, such as `skip_frame`, to FFmpeg's decoder."""
        video = copy(self)
        video._files = [copy(file) for file in self._files]
        for file in video._files:
            file.decoder_options = options
        return video

    def with_time_scale(self, factor: float) -> "Video":
        """The same video, with its own times multiplied by `factor`."""
        video = copy(self)
        video.rate, video._time_map = self.rate / factor, self._time_map.scale(factor)
        return video

    def with_alignment(self, offset: float, mirrored: bool) -> "Video":
        """The same file, whose frames come `offset` seconds later and, if asked, flipped left for right."""
        video = copy(self)
        video.offset, video._mirrored = offset, mirrored
        return video

    def with_time_range(self, start: float, end: float) -> "Video":
        """The same file, with only the frames from `start` up to `end`."""
        video = copy(self)
        video._span, video.damaged = (start, end), False
        return video

    @property
    def settings(self) -> tuple[float, float, bool, float, str]:
        """What decides the frames, besides the files' content."""
        knots_hash = hashlib.sha256(self._time_map.capture_knots.tobytes()).hexdigest()
        return float(self.rate), float(self.offset), bool(self._mirrored), self._pixel_aspect, knots_hash

    def read_seekable_duration(self) -> float:
        """In seconds; 0 unless every frame has a time that is the same wherever reading starts."""
        ends = [end for file in self._files if (end := file.read_last_seekable_time()) is not None]
        if len(ends) < len(self._files):
            return 0.0
        return self._time_map.to_capture_time(float(self._chapter_starts[-1] + ends[-1])) + 1 / self.rate

    def read_frames(self, near: float = -np.inf) -> Iterator[Frame]:
        """Frames in order, numbered from the last key frame before the time `near`."""
        start, end = self._span
        for frame in self._decode_frames(near) if start == -np.inf else self._read_from_key_frame(start):
            if frame.time >= end:
                return
            if frame.time >= start:
                yield frame

    def _read_from_key_frame(self, time: float) -> Iterator[Frame]:
        """Some containers seek past the time, or to a frame that cannot be decoded by itself."""
        back = 0.0
        while time - back > self.offset:
            with suppress(av.FFmpegError):
                frames = dropwhile(lambda frame: not frame.stored.key_frame, self._decode_frames(time - back))
                first, self.damaged = next(frames, None), False
                if first and first.time <= time:
                    return chain([first], frames)
            back = 4 * back + 1
        return self._decode_frames(-np.inf)

    def _decode_frames(self, near: float) -> Iterator[Frame]:
        seek_time = self._time_map.to_stored_time(near - self.offset)
        first_index = max(int(np.searchsorted(self._chapter_starts, seek_time, side="right")) - 1, 0)
        number, time = 0, -1 / self.rate
        for file, start in zip(self._files[first_index:], self._chapter_starts[first_index:].tolist(), strict=True):
            for decoded in file.decode_frames(seek_time - start):
                if decoded is None:
                    self.damaged = True
                    continue
                stored_time, stored = decoded
                stamp = time if stored_time is None else self._time_map.to_capture_time(start + stored_time)
                time = stamp if stamp > time else time + 1 / self.rate
                yield Frame(number, time + self.offset, stored, self.quarter_turns, self._mirrored, self._pixel_aspect)
                number += 1

    def read_timestamps(self) -> list[float]:
        """Every frame's own time, read without decoding; fewer if the file does not store them all."""
        return list(self._time_map.to_capture_time(self._read_stored_times()).tolist())

    def read_audio(self, rate: int) -> Iterator[tuple[Floats, Floats]]:
        """Pieces of mono sound at `rate` samples a stored second, with each sample's own time; none without sound."""
        for file, start in zip(self._files, self._chapter_starts, strict=True):
            for times, samples in file.decode_sound(rate):
                yield self._time_map.to_capture_time(start + times), samples

    def _read_stored_times(self) -> Floats:
        chapters = zip(self._files, self._chapter_starts, strict=True)
        return np.concatenate([start + file.read_timestamps() for file, start in chapters])


def compute_half_period(videos: Sequence[Video]) -> float:
    """Frames that are closer in time than this belong to one moment."""
    return 0.5 / max(video.rate for video in videos)


def iterate_time_steps(videos: Sequence[Video]) -> Iterator[dict[int, Frame]]:
    """For each moment, the frames taken then, by camera. The next ones are decoded while the caller works."""
    tolerance_s = compute_half_period(videos)
    with ExitStack() as stack:
        streams = [stack.enter_context(closing(_prefetch_frames(video))) for video in videos]
        frames = [next(stream, None) for stream in streams]
        while waiting := {camera: frame for camera, frame in enumerate(frames) if frame is not None}:
            now = min(frame.time for frame in waiting.values())
            due = {camera: frame for camera, frame in waiting.items() if frame.time < now + tolerance_s}
            yield due
            for camera in due:
                frames[camera] = next(streams[camera], None)


def _prefetch_frames(video: Video) -> Generator[Frame, None, None]:
    """Yield the frames of `video`, while a thread decodes the next `_PREFETCH_FRAME_COUNT`."""
    stream = video.read_frames()
    with ThreadPoolExecutor(1) as decoder:
        futures = deque(decoder.submit(next, stream, None) for _ in range(_PREFETCH_FRAME_COUNT))
        while (frame := futures.popleft().result()) is not None:
            futures.append(decoder.submit(next, stream, None))
            yield frame
