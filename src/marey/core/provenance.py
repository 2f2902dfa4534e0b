"""Where a result's points, clock, scale and sides come from. Later stages decide on these values, not on warnings."""

from dataclasses import dataclass
from enum import StrEnum


class KeypointSource(StrEnum):
    """The origin of the measured points."""

    MARKERS = "markers"
    KEYPOINT_FILES = "keypoint_files"
    NETWORK = "network"
    """A pose network that Marey ran on video."""


class RateSource(StrEnum):
    """The origin of the sample times."""

    FILE = "file"
    """The rate or the timestamps that the input states."""
    CAPTURE_TAG = "capture_tag"
    """The capture rate in the metadata of a slow-motion video."""
    OPTION = "option"
    ASSUMED = "assumed"
    """A default, since neither the input nor `--rate` states one."""
    IMPLAUSIBLE = "implausible"
    """The stated rate, which the subject's motion contradicts."""


class ScaleSource(StrEnum):
    """The origin of the unit of length."""

    FILE = "file"
    """The unit that the marker file or `--units` states."""
    CALIBRATION = "calibration"
    BODY_SIZE = "body_size"
    """Metres, centimetres or millimetres, whichever gives the subject a plausible size."""
    HEIGHT = "height"
    NONE = "none"
    """Lengths are not to scale."""
    IMPLAUSIBLE = "implausible"
    """A calibration whose scale `--height` contradicts, or whose cameras disagree. Lengths are withheld."""


class SideCertainty(StrEnum):
    """Whether a left or right label may be reported."""

    KNOWN = "known"
    IN_DOUBT = "in_doubt"


class SynchronisationState(StrEnum):
    """The evidence that the cameras share one clock."""

    SINGLE_CLOCK = "single_clock"
    """A marker file or one camera."""
    GIVEN = "given"
    """Offsets from `--offsets` or from timestamp files."""
    ESTIMATED = "estimated"
    """Offsets that sound or the subject's motion determine."""
    VERIFIED = "verified"
    """Undetermined offsets, with a reprojection error that shows the cameras to be in step."""
    UNVERIFIED = "unverified"
    """Undetermined offsets. Events and asymmetry are not valid."""


class Assumption(StrEnum):
    """A condition that the results depend on, and that the input cannot confirm."""

    NOT_MIRRORED = "not_mirrored"
    SQUARE_STRAIGHT_VIEW = "square_straight_view"
    CALIBRATION_SCALE = "calibration_scale"
    HEIGHT_SCALE = "height_scale"
    VERTICAL_FROM_SUBJECT = "vertical_from_subject"
    LEVEL_AND_UNSUPPORTED = "level_and_unsupported"


@dataclass(frozen=True)
class Provenance:
    """The origin of a result's data; listed under `provenance` in `summary.json`. The defaults fit a marker file."""

    keypoint_source: KeypointSource = KeypointSource.MARKERS
    rate_source: RateSource = RateSource.FILE
    scale_source: ScaleSource = ScaleSource.FILE
    side_certainty: SideCertainty = SideCertainty.KNOWN
    synchronisation: SynchronisationState = SynchronisationState.SINGLE_CLOCK
    landmarks_estimated: bool = False
    """Whether a model added anatomical landmarks to the keypoints."""
    assumptions: tuple[Assumption, ...] = ()

    @property
    def rate_known(self) -> bool:
        """Whether durations, speeds and forces are in true seconds."""
        return self.rate_source not in (RateSource.ASSUMED, RateSource.IMPLAUSIBLE)

    @property
    def scale_known(self) -> bool:
        """Whether lengths are in true metres."""
        return self.scale_source not in (ScaleSource.NONE, ScaleSource.IMPLAUSIBLE)

    @property
    def sides_known(self) -> bool:
        return self.side_certainty is SideCertainty.KNOWN

    @property
    def is_synchronised(self) -> bool:
        return self.synchronisation is not SynchronisationState.UNVERIFIED
