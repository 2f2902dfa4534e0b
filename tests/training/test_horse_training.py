import shutil

import numpy as np
import pytest

pytest.importorskip("torch")

from safetensors.numpy import load_file

import marey.training.horse
from marey.formats.annotations.coco_yolo import read_pose_labels
from marey.formats.weights.network_store import (
    apply_weight_deltas,
    load_network,
    write_weight_deltas,
)
from marey.training.horse import train_teacher


def test_training_resumes_and_writes_a_network(data, tmp_path, monkeypatch):
    for name, value in (("_RENDERS_PER_BATCH", 2), ("_PHOTOS_PER_BATCH", 1), ("_SHUFFLE_BUFFER_SIZE", 2)):
        monkeypatch.setattr(marey.training.horse, name, value)
    source = data / "horse-photos" / "train"
    for kind in ("images", "labels"):
        (tmp_path / kind).mkdir()
    for image in sorted((source / "images").iterdir())[:8]:
        shutil.copy(image, tmp_path / "images")
        shutil.copy(source / "labels" / f"{image.stem}.txt", tmp_path / "labels")
    checkpoints = []
    for steps in (2, 3):
        train_teacher(tmp_path, tmp_path / "net", steps)
        checkpoints.append(load_file(tmp_path / "net" / "checkpoint.safetensors"))
    assert [int(checkpoint["step"]) for checkpoint in checkpoints] == [2, 3]
    assert 0 < np.abs(checkpoints[1]["head.maps.weight"] - checkpoints[0]["head.maps.weight"]).max() < 1e-3
    assert len(load_network(tmp_path / "net").card.keypoints) == 54
    assert (tmp_path / "net" / "tuning.npz").stat().st_size < 10e6


def test_a_tuning_holds_only_the_changes(tmp_path):
    rng = np.random.default_rng(0)
    backbone = {name: rng.normal(size=(50, 40)).astype(np.float32) for name in ("frozen", "tuned")}
    tuned = backbone | {"tuned": backbone["tuned"] + rng.normal(0, 0.01, (50, 40)), "head": rng.normal(size=7)}
    write_weight_deltas(tmp_path / "t.npz", tuned, backbone)
    assert not any(name.startswith("frozen") for name in np.load(tmp_path / "t.npz"))
    restored = apply_weight_deltas(tmp_path / "t.npz", backbone)
    assert restored["tuned"] == pytest.approx(tuned["tuned"], abs=7e-4)
    assert restored["head"] == pytest.approx(tuned["head"], abs=3e-3)


def test_yolo_labels_come_in_pixels(tmp_path):
    (tmp_path / "a.txt").write_text("\n0 0.5 0.5 0.5 1 0.25 0.5 2 0 0 0\r\n")
    boxes, points = read_pose_labels(tmp_path / "a.txt", 2, (200, 100))
    assert boxes.tolist() == [[[49.5, -0.5], [149.5, 99.5]]]
    assert points[0] == pytest.approx(np.array([[49.5, 49.5], [np.nan, np.nan]]), nan_ok=True)
    with pytest.raises(marey.InputError, match="3 times x, y, visibility"):
        read_pose_labels(tmp_path / "a.txt", 3, (200, 100))
