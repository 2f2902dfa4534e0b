"""Resolve the rig's time offsets, extrinsics and faults together with the subjects.

A first search uses the cameras as given. Cameras in which it fails track the subject independently, which reveals their
offsets and faults. The search is repeated only if that changes the rig.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from marey.calibration.diagnostics.consistency import Fault
from marey.calibration.diagnostics.diagnosis import diagnose_rig
from marey.core.errors import InputError
from marey.core.keypoints import Keypoints
from marey.core.provenance import ScaleSource
from marey.core.rig import Rig
from marey.core.warning_codes import WarningCode
from marey.formats.osim import read_osim
from marey.pipeline.options import Options
from marey.pipeline.recording.camera_inputs import CameraInput, CameraInputs, require_two_cameras
from marey.pipeline.recording.camera_source import correct_frame_timing
from marey.pipeline.recording.camera_synchronization import Synchronizer
from marey.pipeline.run_log import RunLog
from marey.plausibility.point_faults import discard_keypoint_placeholders
from marey.reconstruction.single_view.limb_swaps import repair_sides
from marey.reconstruction.subject_selection import MultiViewTrack, find_cameras_missing_subject, is_same_individual
from marey.reconstruction.triangulation import MIN_CONFIDENCE
from marey.species import Species


def repair_rig(
    camera_inputs: Sequence[CameraInput], keypoints: Sequence[Keypoints], unused_rig: Rig, journal: RunLog
) -> list[CameraInput]:
    """Diagnose each camera against the others, and repair or exclude the faulty ones."""
    with journal.record_stage("diagnosis", "Checking the cameras") as stage:
        diagnosis = diagnose_rig(
            tuple(camera_input.camera for camera_input in camera_inputs),
            _align_keypoint_times(camera_inputs, keypoints),
            unused_rig,
        )
        faults = {fault.camera: fault for fault in diagnosis.faults}
        stage.detail = f"{len(camera_inputs) - len(faults)} of {len(camera_inputs)} agree with their calibration"
    if diagnosis.unexplained:
        stage.detail = "they disagree"
        journal.record_provenance(scale_source=ScaleSource.IMPLAUSIBLE)
        message = (
            "The cameras disagree far more than their keypoints' noise explains, as after a bump or a zoom, and none "
            "can be blamed. Lengths, speeds and forces are left out."
        )
        journal.warn(
            WarningCode.RIG_FAULTY, f"{message} Check that the calibration is this recording's, or calibrate again."
        )
    repaired = [
        _apply_camera_repair(camera_input, faults[index], journal) if index in faults else camera_input
        for index, camera_input in enumerate(camera_inputs)
    ]
    require_two_cameras(len(kept := [camera_input for camera_input in repaired if camera_input]), journal)
    return kept


def _apply_camera_repair(camera_input: CameraInput, fault: Fault, journal: RunLog) -> CameraInput | None:
    name = camera_input.camera.name
    if fault.repaired is None:
        journal.exclude_camera(WarningCode.CAMERA_FAULTY, name, f"{fault.explanation}.")
        return None
    remedy = "It is repaired for this run" if fault.until is None else "Its later frames are left out"
    journal.warn(WarningCode.CAMERA_FAULTY, f"Camera {name} is at fault: {fault.explanation}. {remedy}.", name)
    valid_until_s = np.inf if fault.until is None else (fault.until - camera_input.offset) / camera_input.time_scale
    return replace(camera_input, camera=fault.repaired, mirrored=fault.mirrored, valid_until_s=valid_until_s)


def calibrate_rig_from_subject(
    camera_inputs: Sequence[CameraInput],
    keypoints: Sequence[Keypoints],
    species: Species | None,
    options: Options,
    journal: RunLog,
    final: bool = False,
) -> list[CameraInput]:
    """Estimate the extrinsics from the subject's keypoints and height."""
    from marey.calibration.self_calibration.subject_calibration import calibrate_from_subject

    assert species and options.height
    lenses, has_intrinsics = (
        tuple(camera_input.camera for camera_input in camera_inputs),
        options.intrinsics is not None,
    )
    with journal.record_stage("calibration", "Calibrating from the subject") as stage:
        views, has_image_sizes = (
            _align_keypoint_times(camera_inputs, keypoints),
            all(camera_input.video for camera_input in camera_inputs),
        )
        calibration = calibrate_from_subject(
            lenses,
            has_intrinsics,
            views,
            species=species,
            height=options.height,
            model=read_osim(species.model),
            sized=has_image_sizes,
        )
        stage.detail = f"the cameras' distances are uncertain by {calibration.uncertainty:.1%}"
    if final:
        journal.warn(
            WarningCode.CALIBRATED_FROM_SUBJECT,
            f"There is no calibration, so the cameras' places{'' if has_intrinsics else ' and lenses'} come "
            f"from the subject's "
            f"keypoints, and the scale from its height of {options.height:g} m. A board gives truer lengths.",
        )
    return [
        replace(camera_input, camera=camera)
        for camera_input, camera in zip(camera_inputs, calibration.rig, strict=True)
    ]


def _align_keypoint_times(camera_inputs: Sequence[CameraInput], keypoints: Sequence[Keypoints]) -> list[Keypoints]:
    return [
        camera_input.to_common_clock(camera_keypoints)
        for camera_keypoints, camera_input in zip(keypoints, camera_inputs, strict=True)
    ]


_MAX_TOLERATED_OFFSET_S = 0.04  # cross-view association tolerates this offset


class SubjectSource(Protocol):
    """A source of subjects' keypoints, on each camera's clock and with the same names for all cameras."""

    def track_per_camera(self, camera_inputs: Sequence[CameraInput]) -> list[Keypoints]:
        """Track the most prominent instance in each camera independently."""

    def track_across_cameras(self, camera_inputs: Sequence[CameraInput]) -> Iterator[MultiViewTrack]:
        """Yield the subjects on which the cameras agree, the most prominent first. That one may be empty."""


def resolve_rig_and_subjects(
    opened: CameraInputs, subject_source: SubjectSource, species: Species | None, options: Options, journal: RunLog
) -> tuple[list[CameraInput], MultiViewTrack, Iterator[MultiViewTrack]]:
    """Return the usable cameras, synchronized and repaired; the first subject; and an iterator of the other
    subjects.
    """
    synchronizer = Synchronizer(opened.cameras, options, journal)
    initial_inputs = synchronizer.initialize_offsets(opened.cameras)
    if opened.calibrated:
        tracks = subject_source.track_across_cameras(initial_inputs)
        first = next(tracks)
        camera_inputs, uncorrected = _select_cameras_with_subject(
            initial_inputs, _collect_camera_tracks(initial_inputs, first.views, subject_source), journal
        )
        camera_tracks = correct_views(camera_inputs, uncorrected, species, correction_log := RunLog())
        camera_inputs = repair_rig(
            synchronizer.fit(camera_inputs, camera_tracks, True), camera_tracks, opened.unused_rig, journal
        )
        if (kept := _find_unchanged_indices(initial_inputs, camera_inputs)) is not None:
            views = _select_track_cameras(first, kept).views
            is_reusable = not correction_log.notices and [*map(id, views)] == [*map(id, uncorrected)]
            first = replace(
                first, views=camera_tracks if is_reusable else correct_views(camera_inputs, views, species, journal)
            )
            return (
                synchronizer.finalize_offsets(camera_inputs, first.views),
                first,
                (_select_track_cameras(other, kept) for other in tracks),
            )
    else:
        camera_inputs, camera_tracks = _select_cameras_with_subject(
            initial_inputs, subject_source.track_per_camera(initial_inputs), journal
        )
        camera_tracks = correct_views(camera_inputs, camera_tracks, species, RunLog())
        camera_inputs = calibrate_rig_from_subject(
            synchronizer.fit(camera_inputs, camera_tracks, False), camera_tracks, species, options, journal
        )
    tracks = subject_source.track_across_cameras(camera_inputs)
    first = next(tracks)
    first = replace(first, views=correct_views(camera_inputs, first.views, species, journal))
    continuous_views = [repair_sides(view, species)[0] for view in first.views] if species else first.views
    camera_inputs = synchronizer.fit(camera_inputs, continuous_views, True)
    if not opened.calibrated:
        camera_inputs = calibrate_rig_from_subject(camera_inputs, first.views, species, options, journal, final=True)
    return synchronizer.finalize_offsets(camera_inputs, first.views), first, tracks


def correct_views(
    camera_inputs: Sequence[CameraInput], views: Sequence[Keypoints], species: Species | None, journal: RunLog
) -> list[Keypoints]:
    """Remove from each camera's keypoints the frames with faulty timing, and the placeholders for lost points."""
    has_gait = bool(species and species.legs)
    timed = (
        correct_frame_timing(v, camera_input.camera.name, journal, has_gait)
        for camera_input, v in zip(camera_inputs, views, strict=True)
    )
    return list(map(discard_keypoint_placeholders, timed))


def _collect_camera_tracks(
    camera_inputs: Sequence[CameraInput], multi_view_tracks: Sequence[Keypoints], subject_source: SubjectSource
) -> list[Keypoints]:
    """Return each camera's track of the subject: the multi-view track, or an independent one where the cameras
    disagree.
    """
    camera_tracks = list(multi_view_tracks)
    shifted = [
        camera_input.to_common_clock(camera_keypoints)
        for camera_keypoints, camera_input in zip(multi_view_tracks, camera_inputs, strict=True)
    ]
    if failing := find_cameras_missing_subject(tuple(camera_input.camera for camera_input in camera_inputs), shifted):
        for camera, independent_track in zip(
            failing, subject_source.track_per_camera([camera_inputs[camera] for camera in failing]), strict=True
        ):
            if is_same_individual(independent_track, multi_view_tracks[camera]):
                camera_tracks[camera] = independent_track
    return camera_tracks


def _select_cameras_with_subject(
    camera_inputs: Sequence[CameraInput], camera_tracks: Sequence[Keypoints], journal: RunLog
) -> tuple[list[CameraInput], list[Keypoints]]:
    """Select the cameras with a confident keypoint. At least two are required."""
    keypoints_by_input = {
        camera_input: camera_keypoints
        for camera_input, camera_keypoints in zip(camera_inputs, camera_tracks, strict=True)
        if (camera_keypoints.confidence >= MIN_CONFIDENCE).any()
    }
    if not keypoints_by_input:
        raise InputError("No subject was found in any camera. Check --species and --network, and that it is in view.")
    for camera_input in camera_inputs:
        if camera_input not in keypoints_by_input:
            journal.exclude_camera(
                WarningCode.SUBJECT_NOT_SEEN, camera_input.camera.name, "it never shows the subject."
            )
    require_two_cameras(len(keypoints_by_input), journal)
    return list(keypoints_by_input), list(keypoints_by_input.values())


def _find_unchanged_indices(
    initial_inputs: Sequence[CameraInput], resolved_inputs: Sequence[CameraInput]
) -> list[int] | None:
    """Return the indices in `initial_inputs` of the remaining cameras, or None if the rig changed enough to repeat the
    search.
    """
    indices = {camera_input.camera: index for index, camera_input in enumerate(initial_inputs)}
    if any(
        camera_input.camera not in indices or camera_input.mirrored or camera_input.time_scale != 1
        for camera_input in resolved_inputs
    ):
        return None
    kept = [indices[camera_input.camera] for camera_input in resolved_inputs]
    shifts = [
        camera_input.offset - initial_inputs[index].offset
        for camera_input, index in zip(resolved_inputs, kept, strict=True)
    ]
    return kept if max(shifts) - min(shifts) <= _MAX_TOLERATED_OFFSET_S else None


def _select_track_cameras(track: MultiViewTrack, cameras: Sequence[int]) -> MultiViewTrack:
    return replace(track, views=[track.views[camera] for camera in cameras])
