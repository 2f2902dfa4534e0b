"""Both distillation recipes on a CPU, for a few steps: this checks everything but the device."""

import json
import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest

pytest.importorskip("torch")

import timm
import torch
from safetensors.torch import save_file

from marey.formats.weights.network_store import load_network, locate_network
from marey.training import horse
from marey.training.distillation import __main__ as command
from marey.training.distillation import self_distillation
from marey.training.distillation.archives import COCO_ANNOTATIONS, ImageRecord, encode_record
from marey.training.distillation.batches import AffineCrops, PhotoSet
from marey.training.distillation.gpu_augmentation import simulate_compression
from marey.training.distillation.recipes import RECIPES
from marey.training.weight_transfer import load_pretrained_weights
from marey.vision.pose_network import create_decoder
from marey.vision.pose_transformer import PoseTransformer, normalize_images


@pytest.fixture(autouse=True)
def use_one_thread():
    """PyTorch's threads spin while they wait for each other, which is slow beside other processes."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


def test_random_crops_keep_each_label_on_its_pixel_and_exchange_mirrored_sides():
    image = np.zeros((300, 240, 3), np.uint8)
    points = {"left_hip": [150, 140], "right_hip": [90, 140], "nose": [120, 60]}
    for channel, xy in enumerate(points.values()):
        cv2.circle(image, xy, 12, (255 * np.eye(3)[channel]).tolist(), -1)
    record = encode_record(image, ImageRecord("labelled", [[60, 30], [180, 270]], points), 1)
    torch.manual_seed(0)
    batch = PhotoSet([record], RECIPES["human"]).draw_labelled(40)
    xy = batch.xy[:, [RECIPES["human"].keypoints.index(name) for name in points]].round().long()
    rows = ((xy >= 0) & (xy < torch.tensor([192, 256]))).all(dim=(1, 2)).nonzero()
    colours = batch.images[rows, :, xy[rows[:, 0], :, 1], xy[rows[:, 0], :, 0]]
    assert colours.amax(dim=2).min() > 200
    assert {tuple(row) for row in colours.argmax(dim=2).tolist()} == {(0, 1, 2), (1, 0, 2)}
    assert (xy[rows, 0, 0] > xy[rows, 1, 0]).all()


def test_a_mask_of_a_crop_is_stored_where_the_crop_was_cut():
    photos = PhotoSet([encode_record(np.zeros((300, 300, 3), np.uint8), ImageRecord("labelled"), 1)], RECIPES["human"])
    centre, extent = torch.tensor([[100.0, 200]]), torch.tensor([[80.0, 40]])
    crops = AffineCrops.from_extent(centre, extent, torch.zeros(1), torch.tensor([True]), torch.ones(1))
    left_half = (torch.arange(40) < 20).float().expand(1, 1, 20, 40)
    photos.store_masks(torch.tensor([0]), crops, left_half)
    pixels = (photos.canvases[0, 3] > 127).nonzero()
    assert [pixels.amin(dim=0).tolist(), pixels.amax(dim=0).tolist()] == [[180, 100], [219, 139]]


def test_pruning_that_keeps_every_patch_changes_nothing():
    torch.manual_seed(0)
    dense, pruned = PoseTransformer(3, 1, 4), PoseTransformer(3, 1, 4, [(1, 1.0), (3, 1.0)])
    pruned.load_state_dict(dense.state_dict(), strict=False)
    images = torch.randn(2, 3, 56, 70)
    assert torch.allclose(pruned(images), dense(images), atol=1e-6)


def test_compression_does_not_shift_the_image():
    ramp = (torch.arange(64.0) * 3).expand(20, 3, 64, 64)
    torch.manual_seed(0)
    assert (simulate_compression(ramp, 0.5) - ramp).mean().abs() < 0.5


def write_tiny_sets(directory, rng):
    annotations = []
    for name in ("images", "negatives", "train/images", "train/labels", "valid/images", "valid/labels"):
        (directory / name).mkdir(parents=True)
    for image_id in (1, 50):
        image = rng.integers(0, 255, (300, 300, 3), np.uint8)
        for name in ("images", "negatives", "train/images", "valid/images"):
            cv2.imwrite(str(directory / name / f"{image_id:012d}.jpg"), image)
        for split in ("train", "valid"):
            (directory / split / "labels" / f"{image_id:012d}.txt").write_text("0 .5 .5 .8 .8" + " .5 .5 2" * 16)
        keypoints = np.column_stack([rng.uniform(100, 200, (23, 2)), np.full(23, 2)]).ravel().tolist()
        person = {"bbox": [100, 40, 100, 220], "area": 22000, "segmentation": [100, 40, 200, 40, 200, 260, 100, 260]}
        annotations.append(person | {"image_id": image_id, "keypoints": keypoints})
    (directory / COCO_ANNOTATIONS).write_text(json.dumps({"annotations": annotations}))


@pytest.mark.parametrize("species", RECIPES)
def test_the_command_writes_a_network_that_runs_and_can_be_fine_tuned(tmp_path, monkeypatch, species):
    torch.manual_seed(0)
    write_tiny_sets(tmp_path, np.random.default_rng(0))
    save_file(PoseTransformer(1, 1, 3).state_dict(), tmp_path / "facebook")
    save_file(timm.create_model("efficientnet_b0").state_dict(), tmp_path / "timm")
    monkeypatch.setattr(command, "fetch_pretrained", lambda backbone: tmp_path / backbone.repository.split("/")[0])
    monkeypatch.setitem(RECIPES, species, recipe := replace(RECIPES[species], input_size=(64, 64)))
    output_directory = tmp_path / "network"
    command.train_network(
        species, tmp_path, [tmp_path / "negatives"], output_directory, tmp_path, None, None, 1e-9, 8, 100
    )
    assert (output_directory / "network.onnx").stat().st_size < 15e6
    network, start = load_network(output_directory), load_pretrained_weights(output_directory)
    assert network.card.keypoints == recipe.keypoints
    image = cv2.resize(cv2.imread(str(tmp_path / "images" / f"{1:012d}.jpg")), (64, 64))
    with torch.inference_mode():
        maps = start.build_network(recipe.keypoints, (64, 64)).eval()(normalize_images(torch.from_numpy(image[None])))
    assert np.median(np.abs(network.predict_keypoints(image)[1] - create_decoder(network.card)(maps.numpy())[1])) < 0.01


def test_the_horse_recipe_writes_a_pruned_network_that_equals_its_pytorch_module(tmp_path, monkeypatch, data):
    """The shipped weights stand in for the teacher's training, which has a test of its own."""
    write_tiny_sets(tmp_path, np.random.default_rng(0))
    (tmp_path / "horses").mkdir()
    for path in sorted((data / "horse-photos/train/images").iterdir())[:3]:
        shutil.copy(path, tmp_path / "horses")
    shipped_directory = locate_network("horse")[1]
    monkeypatch.setattr(
        horse, "train_teacher", lambda _, directory, *rest: shutil.copytree(shipped_directory, directory)
    )
    for name in ("_RENDERS_PER_BATCH", "_PHOTOS_PER_BATCH", "_NEGATIVES_PER_BATCH", "_INITIAL_CHUNK_COUNT"):
        monkeypatch.setattr(self_distillation, name, 1)
    output_directory = tmp_path / "network"
    horse.train_horse(
        tmp_path, tmp_path, [tmp_path / "horses"], [tmp_path / "negatives"], output_directory, student_steps=2
    )
    network, start = load_network(output_directory), load_pretrained_weights(output_directory)
    assert network.card.backbone.pruning
    assert not np.array_equal(start.weights["placeholders"], load_pretrained_weights("horse").weights["placeholders"])
    image = cv2.resize(cv2.imread(str(path))[..., ::-1], network.card.input.size)
    with torch.inference_mode():
        module = start.build_network(network.card.keypoints, network.card.input.size)
        expected_xy = create_decoder(network.card)(module(normalize_images(torch.from_numpy(image[None]))).numpy())[0]
    assert np.median(np.abs(network.predict_keypoints(image)[0] - expected_xy)) < 0.5
