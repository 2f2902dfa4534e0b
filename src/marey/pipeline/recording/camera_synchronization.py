"""Estimate, verify and report the time offsets of a recording's cameras."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from marey.calibration.synchronization.clock_drift import (
    Alignment,
    Drift,
    estimate_drifts,
    is_triggered_together,
    verify_alignment,
)
from marey.calibration.synchronization.offsets import TimeOffsets, estimate_time_offsets
from marey.core.keypoints import Keypoints
from marey.core.provenance import SynchronisationState
from marey.core.warning_codes import WarningCode
from marey.pipeline.options import Options, map_option_to_cameras
from marey.pipeline.recording.camera_inputs import CameraInput
from marey.pipeline.run_log import RunLog
from marey.pipeline.storage.cache import Cache, CacheEntry
from marey.vision.audio_sync import estimate_audio_offsets

if TYPE_CHECKING:
    from marey.vision.video_reader import Video


_MAX_SOUND_DELAY_S = 0.04  # sound may reach one camera this much later than another
_MAX_LATENCY_S = 0.25  # by which two cameras' frames may reach the computer that stamps them differently


class Synchronizer:
    """Estimate the cameras' time offsets, and record which of them the data do not determine."""

    def __init__(self, camera_inputs: Sequence[CameraInput], options: Options, journal: RunLog) -> None:
        names, self._journal = [camera_input.camera.name for camera_input in camera_inputs], journal
        offsets = options.offsets if isinstance(options.offsets, dict) else {}
        given_offsets = map_option_to_cameras(offsets, [*names, *journal.left_out], "offsets")
        self._given_offsets = dict.fromkeys(names, 0.0) if options.offsets == "none" else given_offsets
        videos = [camera_input.video for camera_input in camera_inputs if camera_input.video]
        should_use_audio = len(videos) == len(camera_inputs) and not self._given_offsets.keys() >= {*names[1:]}
        self._audio_offsets = (
            dict(zip(names, _estimate_audio_offsets(videos, journal.cache), strict=True)) if should_use_audio else {}
        )
        self._undetermined: set[str] = set()
        self._phase_aligned: set[str] = set()
        self._discontinuous: set[str] = set()

    def initialize_offsets(self, camera_inputs: Sequence[CameraInput]) -> list[CameraInput]:
        audio_offsets = {
            name: hint for name, hint in self._audio_offsets.items() if hint and abs(hint) > _MAX_SOUND_DELAY_S
        }
        return [
            replace(camera_input, offset=(audio_offsets | self._given_offsets).get(camera_input.camera.name, 0.0))
            for camera_input in camera_inputs
        ]

    def fit(
        self, camera_inputs: Sequence[CameraInput], keypoints: Sequence[Keypoints], calibrated: bool
    ) -> list[CameraInput]:
        """Estimate the offsets that were not given and, for a calibrated rig, the clock drift of those cameras."""
        if self._has_all_offsets_given(camera_inputs):
            return list(camera_inputs)
        with self._journal.record_stage("offsets", "Synchronising") as stage:
            rig = tuple(camera_input.camera for camera_input in camera_inputs)
            is_unshifted = all(
                (camera_input.offset, camera_input.time_scale) == (0, 1) for camera_input in camera_inputs
            )
            if calibrated and is_unshifted and is_triggered_together(keypoints, rig):
                self._undetermined, self._discontinuous, stage.detail = set(), set(), "triggered together"
                return list(camera_inputs)
            fitted = self._fit_offsets(camera_inputs, keypoints, calibrated)
            if calibrated and not _has_shared_clock(camera_inputs):
                # Drift can make a short overlap fit best, so it is then also estimated without the offsets.
                corrected = (
                    self._correct_drift(camera_inputs, keypoints) if _has_short_overlap(fitted, keypoints) else None
                )
                if corrected := corrected or self._correct_drift(fitted, keypoints):
                    fitted = self._fit_offsets(corrected, keypoints, calibrated)
            stage.detail = ", ".join(
                f"{camera_input.camera.name} {camera_input.offset - fitted[0].offset:+.3f} s" for camera_input in fitted
            )
        return fitted

    def finalize_offsets(
        self, camera_inputs: Sequence[CameraInput], keypoints: Sequence[Keypoints] = ()
    ) -> list[CameraInput]:
        """Express the offsets relative to the first camera, and log them with the synchronization state.

        `keypoints` are used to verify the cameras whose offsets are undetermined.
        """
        first = camera_inputs[0].camera.name
        camera_inputs = [
            replace(camera_input, offset=camera_input.offset - camera_inputs[0].offset)
            for camera_input in camera_inputs
        ]
        if shifts := ", ".join(
            f"{camera_input.camera.name} {camera_input.offset:+.3f} s"
            for camera_input in camera_inputs
            if camera_input.offset
        ):
            self._journal.warn(WarningCode.CAMERAS_SHIFTED, f"These cameras are put on the clock of {first}: {shifts}.")
        for camera_input in camera_inputs:
            if camera_input.time_scale != 1:
                message = (
                    f"The clock of {camera_input.camera.name} drifts by {1 - camera_input.time_scale:+.3%} "
                    f"against {first}'s."
                )
                self._journal.warn(
                    WarningCode.CLOCK_DRIFT, f"{message} Its times are corrected.", camera_input.camera.name
                )
        if aligned := [
            camera_input.camera.name
            for camera_input in camera_inputs
            if camera_input.camera.name in self._phase_aligned
        ]:
            self._journal.warn(
                WarningCode.STRIDES_ALIGNED,
                f"The strides are too alike to tell apart, so the offsets of {', '.join(aligned)} are known only up to "
                "whole strides. Means are not affected; a single stride may combine two.",
            )
        return self._verify_synchronization(camera_inputs, keypoints)

    def _has_all_offsets_given(self, camera_inputs: Sequence[CameraInput]) -> bool:
        return all(camera_input.camera.name in self._given_offsets for camera_input in camera_inputs[1:])

    def _fit_offsets(
        self, camera_inputs: Sequence[CameraInput], keypoints: Sequence[Keypoints], calibrated: bool
    ) -> list[CameraInput]:
        names = np.array([camera_input.camera.name for camera_input in camera_inputs])
        reference_offset = camera_inputs[0].offset  # not 0 once the first camera is left out
        hints = [
            camera_input.offset - reference_offset
            if camera_input.offset
            else self._audio_offsets.get(camera_input.camera.name)
            for camera_input in camera_inputs
        ]
        fixed = [
            self._given_offsets[name] - reference_offset if name in self._given_offsets else None for name in names
        ]
        scaled = [
            replace(camera_input, offset=0.0).to_common_clock(camera_keypoints)
            for camera_input, camera_keypoints in zip(camera_inputs, keypoints, strict=True)
        ]
        search_arguments = (
            scaled,
            tuple(camera_input.camera for camera_input in camera_inputs) if calibrated else None,
            hints,
            fixed,
        )

        def search_offsets(any_stride: bool) -> TimeOffsets:
            cache = self._journal.cache
            entry = (
                cache.get_entry("offsets", lambda: (*search_arguments, any_stride), [TimeOffsets])
                if camera_inputs[0].video
                else CacheEntry()
            )
            return entry.get(partial(estimate_time_offsets, *search_arguments, any_stride=any_stride))

        offsets = search_offsets(any_stride=False)
        seconds, determined = offsets.seconds, offsets.determined
        if _has_shared_clock(camera_inputs):
            is_latency = determined & determined[0] & (np.abs(seconds) < _MAX_LATENCY_S)
            seconds = np.where(is_latency | np.isin(names, list(self._given_offsets)), seconds, 0.0)
            determined = np.ones(len(camera_inputs), bool)
        elif (
            calibrated
            and not determined.all()
            and (phased := search_offsets(any_stride=True)).determined.sum() > determined.sum()
        ):
            self._phase_aligned |= set(names[phased.determined & ~determined].tolist())
            seconds, determined = phased.seconds, phased.determined
        self._undetermined = set(names[~determined].tolist())
        return [
            replace(camera_input, offset=float(reference_offset + offset_s))
            for camera_input, offset_s in zip(camera_inputs, seconds, strict=True)
        ]

    def _correct_drift(
        self, camera_inputs: Sequence[CameraInput], keypoints: Sequence[Keypoints]
    ) -> list[CameraInput] | None:
        """Return the feeds with corrected clocks, or None if no clock drifts."""
        aligned = [
            camera_input.to_common_clock(camera_keypoints)
            for camera_input, camera_keypoints in zip(camera_inputs, keypoints, strict=True)
        ]
        estimates = zip(
            camera_inputs,
            estimate_drifts(aligned, tuple(camera_input.camera for camera_input in camera_inputs)),
            strict=True,
        )
        drifts = {
            camera_input: Drift() if camera_input.camera.name in self._given_offsets else drift
            for camera_input, drift in estimates
        }
        self._discontinuous = {camera_input.camera.name for camera_input, drift in drifts.items() if drift.has_jumps}
        if all(drift.scale == 1 for drift in drifts.values()):
            return None
        return [
            replace(
                camera_input,
                time_scale=camera_input.time_scale * drift.scale,
                offset=camera_input.offset * drift.scale + drift.shift,
            )
            for camera_input, drift in drifts.items()
        ]

    def _verify_synchronization(
        self, camera_inputs: list[CameraInput], keypoints: Sequence[Keypoints]
    ) -> list[CameraInput]:
        """Record the synchronisation state. A camera that contradicts two or more synchronised ones is marked."""
        names = [camera_input.camera.name for camera_input in camera_inputs]
        discontinuous_names = {
            camera_input.camera.name for camera_input in camera_inputs if camera_input.valid_until_s == np.inf
        } & self._discontinuous
        references = [
            index for index, name in enumerate(names) if name not in self._undetermined | discontinuous_names
        ] or [0]
        if len(references) == len(camera_inputs):
            state = SynchronisationState.VERIFIED if self._phase_aligned else SynchronisationState.ESTIMATED
            is_given = self._has_all_offsets_given(camera_inputs) or _has_shared_clock(camera_inputs)
            self._journal.record_provenance(synchronisation=SynchronisationState.GIVEN if is_given else state)
            return camera_inputs
        verified = [
            Alignment.SYNCHRONIZED if index in references else Alignment.UNKNOWN for index in range(len(camera_inputs))
        ]
        if keypoints:
            aligned = [
                camera_input.to_common_clock(camera_keypoints)
                for camera_input, camera_keypoints in zip(camera_inputs, keypoints, strict=True)
            ]
            verified = verify_alignment(
                aligned, tuple(camera_input.camera for camera_input in camera_inputs), references
            )
        alignments = dict(zip(names, verified, strict=True)) | dict.fromkeys(
            discontinuous_names, Alignment.UNSYNCHRONIZED
        )
        unverified_names = [name for name in names if alignments[name] is not Alignment.SYNCHRONIZED]
        if len(camera_inputs) - len(unverified_names) >= 2:
            self._journal.record_provenance(synchronisation=SynchronisationState.VERIFIED)
            return [
                replace(f, is_out_of_step=alignments[f.camera.name] is Alignment.UNSYNCHRONIZED) for f in camera_inputs
            ]
        self._journal.record_provenance(synchronisation=SynchronisationState.UNVERIFIED)
        cause = (
            "Frames seem to be lost, since no single offset aligns"
            if discontinuous_names
            else "No offset is found that aligns"
        )
        self._journal.warn(
            WarningCode.OFFSET_UNDETERMINED,
            f"{cause} {', '.join(unverified_names)} with {names[references[0]]}. Clap where all cameras hear "
            f"it, or type the "
            "offsets with --offsets (`none` for cameras that were triggered together).",
        )
        return camera_inputs


def _has_short_overlap(camera_inputs: Sequence[CameraInput], keypoints: Sequence[Keypoints]) -> bool:
    """Whether the time that all cameras cover is less than half of the shortest recording."""
    spans = np.array(
        [
            camera_input.to_common_clock(camera_keypoints).times[[0, -1]]
            for camera_input, camera_keypoints in zip(camera_inputs, keypoints, strict=True)
        ]
    )
    return bool(spans[:, 1].min() - spans[:, 0].max() < np.ptp(spans, axis=1).min() / 2)


def _has_shared_clock(camera_inputs: Sequence[CameraInput]) -> bool:
    return all(camera_input.has_timestamp_table for camera_input in camera_inputs)


def _estimate_audio_offsets(videos: Sequence[Video], cache: Cache) -> list[float | None]:
    entry = cache.get_entry("sound", lambda: [(*map(cache.hash_file, video.paths), video.settings) for video in videos])
    return entry.get(partial(estimate_audio_offsets, videos))
