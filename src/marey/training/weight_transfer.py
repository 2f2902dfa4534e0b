"""Initialize a network from pretrained weights, and export a trained network as a directory for `--network`."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import tomli_w
import torch
from safetensors.numpy import load_file
from torch import nn
from torch.nn import functional as F

from marey.core.arrays import Floats
from marey.core.errors import InputError
from marey.core.name_matching import normalize_name
from marey.formats.common.atomic_write import write_atomically, write_text
from marey.formats.common.file_access import compute_sha256
from marey.formats.weights.network_store import (
    DINOV2_SMALL,
    fetch_backbone,
    fetch_pretrained,
    load_tuned_weights,
    locate_network,
    read_built_in_cards,
    write_weight_deltas,
)
from marey.formats.weights.onnx_weights import read_graph_weights, store_as_float16
from marey.training.keypoint_dataset import TrainingExample
from marey.vision.image_crop import RgbImage
from marey.vision.model_card import Backbone, Card, Input, Weights
from marey.vision.pose_cnn import INPUT_MULTIPLE_PX, PoseCnn
from marey.vision.pose_network import Network
from marey.vision.pose_transformer import PATCH, PoseTransformer
from marey.vision.tracking.chunked_tracking import detect_in_image

GRAPH_FILE_NAME, TUNING_FILE_NAME, CARD_FILE_NAME = "network.onnx", "tuning.npz", "card.toml"
PER_KEYPOINT_PREFIXES = ("head.maps", "head.shortcut", "head.absent")


def export_network(network: nn.Module, card: Card, directory: Path) -> None:
    """Write `network` and `card` to `directory`. A transformer's outputs after the card's keypoints are dropped."""
    files = {"model": GRAPH_FILE_NAME}
    if card.backbone:
        weights = _slice_keypoint_weights(network.state_dict(), len(card.keypoints))
        write_weight_deltas(directory / TUNING_FILE_NAME, weights, load_file(fetch_backbone(card)), card.exact)
        network, files["tuning"] = PoseTransformer.from_weights(weights, card.backbone), TUNING_FILE_NAME
    else:
        (directory / TUNING_FILE_NAME).unlink(missing_ok=True)
    write_graph(network, card.input, directory / GRAPH_FILE_NAME, include_weights="tuning" not in files)
    if card.architecture and not card.exact:
        store_as_float16(directory / GRAPH_FILE_NAME)
    hashed = {role: Weights(file=name, sha256=compute_sha256(directory / name)) for role, name in files.items()}
    write_text(
        directory / CARD_FILE_NAME, tomli_w.dumps(card.model_copy(update=hashed).model_dump(exclude_defaults=True))
    )


def write_graph(network: nn.Module, input_spec: Input, path: Path, include_weights: bool = True) -> None:
    """Export `network` as ONNX. Without `include_weights`, weights become named inputs, which needs the tracing
    exporter.
    """
    example = torch.zeros(1, 3, input_spec.height, input_spec.width)
    is_folded = include_weights and not isinstance(network, PoseCnn)  # folding merges weights and drops their names
    with write_atomically(path) as temporary_path, warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network.cpu().eval(),
            (example,),
            temporary_path,
            export_params=include_weights,
            do_constant_folding=is_folded,
            dynamo=False,
        )


def _slice_keypoint_weights(weights: Mapping[str, torch.Tensor], count: int) -> dict[str, Floats]:
    return {
        name: (w[:count] if name.startswith(PER_KEYPOINT_PREFIXES) else w).cpu().numpy() for name, w in weights.items()
    }


_BACKBONE_BLOCK_COUNT = 6  # in minutes on a CPU, more steps of fewer layers do better
_MIN_PSEUDO_LABEL_CONFIDENCE, _MAX_PSEUDO_LABELED_IMAGES = 0.5, 400


@dataclass(frozen=True, eq=False)
class PretrainedWeights:
    backbone: Backbone | None
    """A transformer's. Without one, the weights are those of a `PoseCnn`."""
    weights: dict[str, Floats]
    card: Card | None = None
    directory: Path | None = None

    def has_most_keypoints(self, names: Sequence[str]) -> bool:
        """Return whether the pretrained network has most of `names`, in which case all of its keypoints are kept."""
        return sum(row is not None for row in self._find_pretrained_rows(names)) > len(names) / 2

    def merge_keypoint_names(self, names: Sequence[str]) -> tuple[str, ...]:
        """Return the pretrained keypoints, followed by the new ones in `names`."""
        new = [name for name, row in zip(names, self._find_pretrained_rows(names), strict=True) if row is None]
        return (*self._keypoint_names, *new)

    def add_pseudo_labels(self, examples: Sequence[TrainingExample], names: Sequence[str]) -> list[TrainingExample]:
        """Extend `examples` to the merged keypoints, with predictions for those that no set labels."""
        keys = [normalize_name(name) for name in self.merge_keypoint_names(names)]
        point_indices, completed = [keys.index(normalize_name(name)) for name in names], []
        teacher = Network(self.card, self.directory, self.weights) if self.card and self.directory else None
        for index, example in enumerate(examples):
            xy, is_annotatable = np.full((len(keys), 2), np.nan), np.zeros(len(keys), bool)
            needs_pseudo_labels = (
                len(point_indices) < len(keys) and index % (len(examples) // _MAX_PSEUDO_LABELED_IMAGES + 1) == 0
            )
            if teacher and needs_pseudo_labels and (pose := detect_in_image(RgbImage(example.read()), teacher)):
                xy[: len(pose.xy)] = np.where(pose.confidence[:, None] >= _MIN_PSEUDO_LABEL_CONFIDENCE, pose.xy, np.nan)
                if not _is_same_instance(xy[point_indices], example):
                    xy[:] = np.nan
            xy[point_indices], is_annotatable[point_indices] = example.xy, example.is_annotatable
            completed.append(replace(example, xy=xy, is_annotatable=is_annotatable))
        return completed

    def disable_pruning(self) -> "PretrainedWeights":
        """Return these weights for a network that computes every patch, since the scorers know only one species."""
        return replace(self, backbone=self.backbone and self.backbone.model_copy(update={"pruning": ()}))

    @property
    def input_multiple_px(self) -> int:
        return PATCH if self.backbone else INPUT_MULTIPLE_PX

    def build_network(self, names: Sequence[str], input_size: tuple[int, int]) -> PoseTransformer | PoseCnn:
        """Build a network for `names`. Keypoints that the pretrained network has keep their weights."""
        network = (
            PoseTransformer(len(names), 1, self.backbone.blocks, self.backbone.pruning)
            if self.backbone
            else PoseCnn(len(names), input_size)
        )
        rows = self._find_pretrained_rows(names)
        for name, weight in network.state_dict().items():
            if name.startswith(PER_KEYPOINT_PREFIXES):
                for point_index, row in enumerate(rows):
                    if row is not None:
                        weight[point_index] = torch.tensor(self.weights[name][row])
            elif name == "position":
                grid = torch.tensor(self.weights[name]).permute(2, 0, 1)[None]
                weight.copy_(F.interpolate(grid, weight.shape[:2], mode="bilinear")[0].permute(1, 2, 0))
            elif name in self.weights and not name.startswith("head.parts"):
                weight.copy_(torch.tensor(self.weights[name]))
        return network

    @property
    def _keypoint_names(self) -> tuple[str, ...]:
        return self.card.keypoints if self.card else ()

    def _find_pretrained_rows(self, names: Sequence[str]) -> list[int | None]:
        row_by_key = {normalize_name(name): row for row, name in enumerate(self._keypoint_names)}
        return [row_by_key.get(normalize_name(name)) for name in names]


def load_pretrained_weights(network: str | Path | None) -> PretrainedWeights:
    if network is None:
        return PretrainedWeights(
            DINOV2_SMALL.model_copy(update={"blocks": _BACKBONE_BLOCK_COUNT}), load_file(fetch_pretrained(DINOV2_SMALL))
        )
    card, directory = locate_network(network)
    if card.architecture:
        return PretrainedWeights(None, read_graph_weights(directory / card.model.file), card, directory)
    if weights := load_tuned_weights(card, directory):
        return PretrainedWeights(card.backbone, weights, card, directory)
    names = ", ".join(
        name
        for name, built_in_card in read_built_in_cards().items()
        if built_in_card.architecture or built_in_card.tuning
    )
    raise InputError(f"--start must be {names}, or a network from the `fast` preset of `marey train`, not {network}.")


def _is_same_instance(predicted: Floats, example: TrainingExample) -> bool:
    distances = np.linalg.norm(predicted - example.xy, axis=1)
    distances = distances[np.isfinite(distances)]
    return bool(len(distances) and np.median(distances) < 0.15 * np.linalg.norm(np.ptp(example.corners, axis=0)))
