"""Read the public training sets, and store them as downscaled images with labels in one ZIP archive."""

import json
import zipfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal

import cv2
import numpy as np

from marey.core.arrays import Floats, Image
from marey.formats.common.atomic_write import write_atomically
from marey.formats.common.file_access import MAX_DOCUMENT_BYTES, compute_sha256, read_text
from marey.formats.common.media_files import PHOTO_SUFFIXES, read_photo
from marey.training.horse_dataset import PHOTO_POINTS, crop_margins, read_photos

RecordKind = Literal["labelled", "unlabelled", "validation", "negative", "background", "occluder"]
"""A negative has no subject, a background goes behind renders, and an occluder is a person to paste into images."""

ARCHIVE_NAME, _INDEX_NAME = "images.zip", "index.json"
_WEBP_QUALITY = 68


@dataclass(frozen=True, eq=False)
class ImageRecord:
    """The labels of one image, in its pixels."""

    kind: RecordKind
    box: list[list[float]] | None = None
    """The subject's top left and bottom right corner."""
    points: dict[str, list[float]] = field(default_factory=dict)
    outline: list[list[float]] | None = None
    """A polygon round the subject."""
    aspect_scale: float = 1.0
    """The horizontal scale that restores the image's true aspect ratio."""
    encoded: bytes = b""

    def decode_image(self) -> Image:
        return np.asarray(cv2.imdecode(np.frombuffer(self.encoded, np.uint8), cv2.IMREAD_COLOR_RGB))


def encode_record(image: Image, record: ImageRecord, scale: float) -> ImageRecord:
    """Return `record` with `image` embedded, both resized by `scale`."""
    size = np.maximum(8, np.round(np.array(image.shape[1::-1]) * scale)).astype(int)
    resized = cv2.resize(image, size.tolist(), interpolation=cv2.INTER_AREA)

    def rescale(xy: list) -> list:
        return ((np.array(xy) + 0.5) * size / image.shape[1::-1] - 0.5).round(1).tolist()

    return replace(
        record,
        box=record.box and rescale(record.box),
        points={name: rescale(xy) for name, xy in record.points.items()},
        outline=record.outline and rescale(record.outline),
        encoded=cv2.imencode(".webp", resized[..., ::-1], [cv2.IMWRITE_WEBP_QUALITY, _WEBP_QUALITY])[1].tobytes(),
    )


def write_archive(path: Path, records: Iterable[ImageRecord]) -> None:
    with write_atomically(path) as partial_path, zipfile.ZipFile(partial_path, "w") as archive:
        index: list[dict] = []
        for record in records:
            fields = asdict(record)
            archive.writestr(f"{len(index)}.webp", fields.pop("encoded"))
            index.append(fields)
        archive.writestr(_INDEX_NAME, json.dumps(index), zipfile.ZIP_DEFLATED)


def read_archive(path: Path) -> list[ImageRecord]:
    with zipfile.ZipFile(path) as archive:
        index = json.loads(archive.read(_INDEX_NAME))
        return [ImageRecord(**fields, encoded=archive.read(f"{row}.webp")) for row, fields in enumerate(index)]


COCO_ANNOTATIONS = "person_keypoints_train2017_foot_v1.json"
COCO_KEYPOINTS = (
    "nose",
    *(
        f"{side}_{joint}"
        for joint in ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
        for side in ("left", "right")
    ),
    *(f"{side}_{point}" for side in ("left", "right") for point in ("foot_index", "small_toe", "heel")),
)

_MIN_PERSON_BOX_PX, _PERSON_HEIGHT_PX, _MAX_PERSON_SIDE_PX = 90, 232, 318
_VALIDATION_PERCENT = 2
_MAX_SIDE_PX = {
    "labelled": 512,
    "validation": 512,
    "unlabelled": 448,
    "background": 400,
    "negative": 318,
}
_MIN_SIDE_PX = 100
_OCCLUDER_COUNT, _MAX_NEGATIVE_COUNT = 1500, 400  # the latter for each directory
_HORSE_PHOTO_ASPECT_SCALE = 1.17  # the labelled photos were resized to squares, most from a landscape format


def read_people(directory: Path) -> Iterator[ImageRecord]:
    """Yield each person of COCO's foot keypoint set. Images are split into training and validation by their id."""
    for annotation in _read_annotations(directory):
        is_validation = annotation["image_id"] % 100 < _VALIDATION_PERCENT
        yield _crop_person(directory, annotation, "validation" if is_validation else "labelled")


def read_occluders(directory: Path, count: int) -> Iterator[ImageRecord]:
    """Yield up to `count` people of the same set who stand upright and are fully visible."""
    annotations = [annotation for annotation in _read_annotations(directory) if _is_standing(annotation)]
    for annotation in annotations[:count]:
        yield replace(_crop_person(directory, annotation, "occluder"), points={})


def read_horse_records(
    labelled: Path, unlabelled: Sequence[Path], coco: Path, excluded: Collection[str], limit: int
) -> Iterator[ImageRecord]:
    """Yield the labelled horses, at most `limit` photos from each `unlabelled` directory, and people as occluders."""
    yield from read_labelled_horses(labelled)
    yield from read_unlabelled(unlabelled, "unlabelled", excluded, limit)
    yield from read_occluders(coco, _OCCLUDER_COUNT)


def read_negatives(directories: Sequence[Path], excluded: Collection[str]) -> Iterator[ImageRecord]:
    return read_unlabelled(directories, "negative", excluded, _MAX_NEGATIVE_COUNT)


def read_excluded_hashes(path: Path | None) -> list[str]:
    return read_text(path, MAX_DOCUMENT_BYTES).split() if path else []


def read_labelled_horses(directory: Path) -> Iterator[ImageRecord]:
    """Yield the photos in `directory`/train and /valid, and the training photos' margins as backgrounds."""
    splits: dict[str, RecordKind] = {"train": "labelled", "valid": "validation"}
    for split, kind in splits.items():
        for labelled in read_photos(directory / split, PHOTO_POINTS, PHOTO_POINTS):
            image, box, xy = labelled.photo.rgb, labelled.box, labelled.xy
            points = {n: p.tolist() for n, p in zip(PHOTO_POINTS, xy, strict=True) if np.isfinite(p).all()}
            yield from _encode_photo(
                image, ImageRecord(kind, box.tolist(), points, aspect_scale=_HORSE_PHOTO_ASPECT_SCALE)
            )
            for margin in crop_margins(labelled) if split == "train" else ():
                yield from _encode_photo(margin, ImageRecord("background"))


def read_unlabelled(
    directories: Sequence[Path], kind: RecordKind, excluded: Collection[str], limit: int
) -> Iterator[ImageRecord]:
    """Yield at most `limit` distinct photos from each directory tree, except those whose SHA-256 is in `excluded`."""
    seen = set(excluded)
    for directory in directories:
        paths = sorted(path for path in directory.rglob("*") if path.suffix.lower() in PHOTO_SUFFIXES)
        for path in paths[:: len(paths) // (limit + 1) + 1]:
            if (digest := compute_sha256(path)) not in seen:
                seen.add(digest)
                yield from _encode_photo(read_photo(path), ImageRecord(kind))


def _encode_photo(image: Image, record: ImageRecord) -> Iterator[ImageRecord]:
    if min(image.shape[:2]) >= _MIN_SIDE_PX:
        yield encode_record(image, record, min(1, _MAX_SIDE_PX[record.kind] / max(image.shape[:2])))


def _read_annotations(directory: Path) -> list[dict]:
    annotations = json.loads((directory / COCO_ANNOTATIONS).read_bytes())["annotations"]
    return [annotation for annotation in annotations if max(annotation["bbox"][2:]) >= _MIN_PERSON_BOX_PX]


def _get_outline(annotation: dict) -> Floats:
    """Return the polygon with the most vertices. The file stores a single polygon without an enclosing list."""
    polygons = annotation["segmentation"]
    return np.array(max(polygons, key=len) if isinstance(polygons[0], list) else polygons, np.float32).reshape(-1, 2)


def _is_standing(annotation: dict) -> bool:
    _, _, width, height = annotation["bbox"]
    visibility = np.reshape(annotation["keypoints"], (-1, 3))[COCO_KEYPOINTS.index("left_hip") :, 2]
    is_unbroken = cv2.contourArea(_get_outline(annotation)) > 0.97 * annotation["area"]
    return height > max(1.9 * width, 170) and (visibility[:6] == 2).all() and is_unbroken


def _crop_person(directory: Path, annotation: dict, kind: RecordKind) -> ImageRecord:
    image = read_photo(directory / "images" / f"{annotation['image_id']:012d}.jpg")
    x, y, width, height = annotation["bbox"]
    extent, centre = max(height, width * 4 / 3), np.array([x + width / 2, y + height / 2])
    half_size = np.array([max(0.5 * extent, 0.68 * width), 0.68 * extent])
    start = np.maximum(centre - half_size, 0).astype(int)
    stop = np.minimum(centre + half_size, image.shape[1::-1]).astype(int)
    labels = np.reshape(annotation["keypoints"], (-1, 3))
    record = ImageRecord(
        kind,
        (np.array([[x, y], [x + width, y + height]]) - 0.5 - start).tolist(),
        {name: (row[:2] - start).tolist() for name, row in zip(COCO_KEYPOINTS, labels, strict=True) if row[2]},
        (_get_outline(annotation) - 0.5 - start).tolist(),
    )
    scale = min(1, _PERSON_HEIGHT_PX / extent, _MAX_PERSON_SIDE_PX / (stop - start).max())
    return encode_record(image[start[1] : stop[1], start[0] : stop[0]], record, scale)
