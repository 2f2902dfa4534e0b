"""Losses and optimizers of the pose networks: Muon (Jordan et al. 2024) for matrices and AdamW for other weights.

Muon is implemented here because PyTorch's requires bfloat16, which many CPUs only emulate.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from marey.training.augmentation import TrainingSample
from marey.training.trainer import OptimizationConfig, enable_mixed_precision, select_device, select_fastest_dtype
from marey.vision.pose_cnn import PoseCnn
from marey.vision.pose_transformer import PATCH, PoseTransformer, join_logits, normalize_images

_LABEL_NOISE_CELLS = 1.5
_PART_WEIGHT = 2.0
_PATCH_SD = 0.8  # in patches


def compute_batch_loss(network: nn.Module, samples: Sequence[TrainingSample]) -> Tensor:
    """Return each sample's weighted mean of `compute_label_loss`, plus the loss of its body parts if it has any."""
    device = next(network.parameters()).device
    images, xy, weights, spread = as_tensors(samples, device)
    with enable_mixed_precision(device):
        inputs, patch_logits = normalize_images(images), list[Tensor]()
        if isinstance(network, PoseTransformer):
            early, late, patch_logits = network.encode_images(inputs)
            maps, absent, part_logits = network.head(inputs, early, late)
        else:
            maps, absent, part_logits = network.compute_logits(inputs)  # type: ignore[operator]
    cells = (xy + 0.5) * maps.shape[2] / images.shape[1] - 0.5
    losses = (compute_label_loss(maps, absent, cells, spread[:, None]) * weights).sum(dim=1) / weights.sum(dim=1)
    for logits in patch_logits:
        losses = losses + _compute_patch_loss(logits, xy, weights, images.shape[1:3])
    parts, stride = np.full((len(samples), *part_logits.shape[2:]), -1), images.shape[1] // part_logits.shape[2]
    for row, sample in zip(parts, samples, strict=True):
        if sample.parts is not None:
            row[:] = sample.parts[stride // 2 :: stride, stride // 2 :: stride]
    return losses + _PART_WEIGHT * compute_part_loss(part_logits, torch.from_numpy(parts).to(device))


def _compute_patch_loss(logits: Tensor, xy: Tensor, weights: Tensor, image_shape: Sequence[int]) -> Tensor:
    """Return each sample's KL divergence from a distribution over the patches in and near which its keypoints lie.

    The target takes the maximum over the keypoints, so that a crowded head does not outweigh a lone hoof. It squares
    their `weights`, since the position of a limb is less certain than that of the trunk, and needs more patches.
    """
    down, across = (
        (torch.arange(side // PATCH, device=xy.device) + 0.5 - (xy[..., axis, None] + 0.5) / PATCH).square()
        for axis, side in zip((1, 0), image_shape, strict=True)
    )
    nearness = (-0.5 * (down[..., None] + across[:, :, None]) / _PATCH_SD**2).exp() * weights[..., None, None] ** 2
    target = nearness.amax(dim=1).flatten(1)
    target = target / target.sum(dim=1, keepdim=True).clamp(min=1)
    return F.kl_div(logits.float().log_softmax(dim=1), target, reduction="none").sum(dim=1)


def as_tensors(samples: Sequence[TrainingSample], device: torch.device) -> list[Tensor]:
    """Return the images, points, weights and label standard deviations of `samples` on `device`."""
    return [
        torch.from_numpy(np.array([getattr(sample, name) for sample in samples], dtype)).to(device)
        for name, dtype in (("image", np.uint8), ("xy", np.float32), ("weights", np.float32), ("spread", np.float32))
    ]


def compute_label_loss(
    maps: Tensor, absent: Tensor, cells: Tensor, sd_cells: Tensor, is_approximate: Tensor | None = None
) -> Tensor:
    """Return, for each sample and keypoint, the KL divergence from a Gaussian at its label, or from "absent".

    A sample that `is_approximate` gets its labels' negative log-likelihood under Gaussian noise instead. That corrects
    a wrong side or limb without moving the keypoint to the labeller's definition of it.
    """
    maps, absent = maps.float().contiguous(), absent.float()
    (row_count, column_count), (x, y) = maps.shape[2:], cells.unbind(2)
    is_inside = (x > -0.5) & (y > -0.5) & (x < column_count - 0.5) & (y < row_count - 0.5)
    dx2 = (torch.arange(column_count, device=maps.device) - x[..., None]).square()
    dy2 = (torch.arange(row_count, device=maps.device) - y[..., None]).square()
    across, down = (
        (-0.5 * squared_distance / sd_cells[..., None] ** 2).clamp(min=-30).softmax(dim=2)
        for squared_distance in (dx2, dy2)
    )
    entropy = torch.special.entr(across).sum(dim=2) + torch.special.entr(down).sum(dim=2)
    target = ((maps * across[:, :, None]).sum(dim=3) * down).sum(dim=2) + entropy
    if is_approximate is not None:
        log_kernel = (-0.5 * (dx2[:, :, None] + dy2[..., None]) / _LABEL_NOISE_CELLS**2).clamp(min=-12)
        target = torch.where(is_approximate[:, None], (maps + log_kernel).flatten(2).logsumexp(dim=2), target)
    return torch.logaddexp(maps.flatten(2).logsumexp(dim=2), absent) - torch.where(is_inside, target, absent)


def compute_distillation_loss(maps: Tensor, absent: Tensor, teacher_maps: Tensor, teacher_absent: Tensor) -> Tensor:
    """Return, for each sample and keypoint, the KL divergence from the teacher's distribution."""
    student, teacher = (
        join_logits(*logits).log_softmax(dim=2) for logits in ((maps, absent), (teacher_maps, teacher_absent))
    )
    return (teacher.exp() * (teacher - student)).sum(dim=2)


def compute_part_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return each sample's cross-entropy of body parts. It teaches left from right faster than keypoints alone."""
    is_limb = labels > 2
    return (F.cross_entropy(logits.float(), labels, ignore_index=-1, reduction="none") * (1 + 2 * is_limb)).mean(
        dim=(1, 2)
    )


_MOMENTUM, _ITERATION_COUNT = 0.9, 4
_ADAM_STEP_RMS = 0.2  # the root mean square of AdamW's steps, so that one learning rate serves both


class Muon(torch.optim.Optimizer):
    """Steps each matrix along its momentum, with all singular values brought near 1.

    A convolution's kernel counts as a matrix with one row for each output channel. Matrices of one shape share one
    batched iteration.
    """

    def __init__(self, parameters: Iterable, rate: float, weight_decay: float = 0.0) -> None:
        super().__init__(parameters, {"lr": rate, "weight_decay": weight_decay})
        self._members: dict[torch.Size, list[tuple[Tensor, dict]]] = defaultdict(list)
        for group in self.param_groups:
            for weight in group["params"]:
                self._members[weight.flatten(1).shape].append((weight, group))
        self._momentum = {
            shape: members[0][0].new_zeros(len(members), *shape) for shape, members in self._members.items()
        }

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for shape, members in self._members.items():
            gradients = torch.stack([weight.grad.flatten(1) for weight, _ in members])  # type: ignore[union-attr]
            momentum = self._momentum[shape].lerp_(gradients, 1 - _MOMENTUM)
            directions = orthogonalize(gradients.lerp(momentum, _MOMENTUM))
            for (weight, group), direction in zip(members, directions, strict=True):
                if group["weight_decay"]:
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(direction.reshape(weight.shape), alpha=group["lr"] * _ADAM_STEP_RMS * max(shape) ** 0.5)


def orthogonalize(matrices: Tensor) -> Tensor:
    """Apply the Newton-Schulz iteration to a stack of matrices."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    wide = (matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)).to(
        select_fastest_dtype(matrices.device)
    )
    for _ in range(_ITERATION_COUNT):
        gram = wide @ wide.mT
        wide = torch.baddbmm(wide, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), wide, beta=3.4445)
    return wide


_HEAD_LEARNING_RATE, _BACKBONE_LEARNING_RATE, _LAYER_RATE_DECAY = 2e-3, 5e-4, 0.8
_CNN_LEARNING_RATE, _PRUNING_LEARNING_RATE = 3e-4, 1e-2


def build_fine_tuning_config(
    network: PoseTransformer | PoseCnn, rate_scale: float = 1.0, warm_up_steps: int = 15
) -> OptimizationConfig:
    def create_optimizer(name: str, weight: Tensor) -> torch.optim.Optimizer:
        rate = rate_scale * _get_learning_rate(network, name)
        if weight.ndim == 2 and name != "placeholders":
            return Muon([weight], rate)
        return torch.optim.AdamW([weight], rate, betas=(0.9, 0.98), weight_decay=0, fused=True)

    return OptimizationConfig(
        network.to(select_device()), partial(compute_batch_loss, network), create_optimizer, warm_up_steps, False
    )


def _get_learning_rate(network: PoseTransformer | PoseCnn, name: str) -> float:
    if name.startswith("head"):
        return _HEAD_LEARNING_RATE
    if name.startswith(("scorers", "placeholders")):
        return _PRUNING_LEARNING_RATE
    if isinstance(network, PoseCnn):
        return _CNN_LEARNING_RATE
    return _BACKBONE_LEARNING_RATE * _LAYER_RATE_DECAY ** (network.blocks - 1 - int(name.split(".")[2]))
