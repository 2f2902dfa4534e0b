"""Marey's own pose network in PyTorch: a shortened DINOv2 with a heatmap head. Training and CUDA run it from here.

The backbone's parameters have the names that they have in its publisher's file.
"""

from collections.abc import Mapping, Sequence
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from marey.core.arrays import Floats
from marey.vision.model_card import Backbone, Input

PATCH = 14
CELLS_PER_PATCH = 4
WIDTH, HEADS = 384, 6
_MAX_FROZEN_BLOCKS = 4
_PRETRAINED_GRID = 37
_COARSE, _FINE = 96, 56
_SCORER_WIDTH = 32


def _group_modules(**modules: nn.Module) -> nn.ModuleDict:
    return nn.ModuleDict(modules)


class _Scale(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lambda1 = nn.Parameter(torch.ones(WIDTH))

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens * self.lambda1.to(tokens.dtype)


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH, 1e-6), nn.LayerNorm(WIDTH, 1e-6)
        self.layer_scale1, self.layer_scale2 = _Scale(), _Scale()
        projections = _group_modules(**{name: nn.Linear(WIDTH, WIDTH) for name in ("query", "key", "value")})
        self.attention = _group_modules(attention=projections, output=_group_modules(dense=nn.Linear(WIDTH, WIDTH)))
        self.mlp = _group_modules(fc1=nn.Linear(WIDTH, 4 * WIDTH), fc2=nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, tokens: Tensor) -> Tensor:
        normal = self.norm1(tokens)
        query, key, value = (
            project(normal).unflatten(2, (HEADS, -1)).transpose(1, 2)
            for project in self.attention["attention"].children()
        )
        # Written out, because PyTorch's fused attention is three times slower on a CPU at this size.
        attended = ((query * (WIDTH // HEADS) ** -0.5) @ key.transpose(2, 3)).softmax(dim=3) @ value
        tokens = tokens + self.layer_scale1(
            self.attention["output"].get_submodule("dense")(attended.transpose(1, 2).flatten(2))
        )
        return tokens + self.layer_scale2(self.mlp["fc2"](F.gelu(self.mlp["fc1"](self.norm2(tokens)))))


class _Embeddings(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cls_token = nn.Parameter(torch.zeros(1, 1, WIDTH))
        self.position_embeddings = nn.Parameter(torch.zeros(1, 1 + _PRETRAINED_GRID**2, WIDTH))
        self.patch_embeddings = _group_modules(projection=nn.Conv2d(3, WIDTH, PATCH, PATCH))

    def forward(self, images: Tensor) -> Tensor:
        patches = self.patch_embeddings["projection"](images)
        grid = self.position_embeddings[:, 1:].unflatten(1, (_PRETRAINED_GRID, -1)).permute(0, 3, 1, 2)
        positions = F.interpolate(grid, [int(side) for side in patches.shape[2:]], mode="bicubic")
        first = (self.cls_token + self.position_embeddings[:, :1]).expand(len(images), -1, -1)
        return torch.cat([first, (patches + positions).flatten(2).transpose(1, 2)], dim=1)


class _Convolution(nn.Linear):
    """A convolution whose weights are a matrix, which the optimiser needs."""

    def __init__(self, inputs: int, outputs: int, size: int = 1, stride: int = 1) -> None:
        super().__init__(inputs * size * size, outputs)
        self._shape, self._stride = (outputs, size, size, inputs), stride

    def forward(self, input: Tensor) -> Tensor:
        kernel = self.weight.view(self._shape).permute(0, 3, 1, 2)
        return F.conv2d(input, kernel, self.bias, self._stride, (self._shape[1] - self._stride + 1) // 2)


class _PatchScorer(nn.Module):
    """Predicts, from the tokens so far, a logit for each patch that a keypoint lies in or near it."""

    def __init__(self) -> None:
        super().__init__()
        self.from_tokens, self.logits = _Convolution(WIDTH + 2, _SCORER_WIDTH), _Convolution(_SCORER_WIDTH, 1, 3)
        self.context = nn.ModuleList(_Convolution(_SCORER_WIDTH, _SCORER_WIDTH, size) for size in (5, 3))

    def forward(self, tokens: Tensor, rows: int, columns: int) -> Tensor:
        grid = F.layer_norm(tokens.detach(), [WIDTH])[:, 1:].unflatten(1, (rows, columns))
        axes = [torch.linspace(-4, 4, count, device=tokens.device) for count in (rows, columns)]
        positions = torch.stack(torch.meshgrid(axes, indexing="ij"), dim=2).expand(len(grid), -1, -1, -1)
        features = self.from_tokens(torch.cat([grid, positions], dim=3).permute(0, 3, 1, 2))
        for convolution in self.context:
            features = features + convolution(F.gelu(features))
        return self.logits(F.gelu(features)).flatten(1)


class _Head(nn.Module):
    """Doubles the tokens' resolution twice, then sharpens it with the image's own edges."""

    def __init__(self, points: int, parts: int) -> None:
        super().__init__()
        self.from_tokens, self.coarse = _Convolution(2 * WIDTH, 4 * _COARSE), _Convolution(_COARSE, _COARSE, 3)
        self.from_coarse, self.fine = _Convolution(_COARSE, 4 * _FINE), _Convolution(_FINE, _FINE, 3)
        self.edges, self.from_edges = _Convolution(3, 24, 4, 2), _Convolution(24, _FINE, 3)
        self.shortcut, self.maps = _Convolution(_COARSE, points), _Convolution(_FINE, points)
        self.parts, self.absent = _Convolution(_COARSE, parts), nn.Linear(2 * WIDTH, points)

    def forward(self, images: Tensor, early: Tensor, late: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rows, columns = (int(side) // PATCH for side in images.shape[2:])
        early, late = F.layer_norm(early, [WIDTH]), F.layer_norm(late, [WIDTH])
        grid = torch.cat([early, late], dim=2)[:, 1:].unflatten(1, (rows, columns)).permute(0, 3, 1, 2)
        coarse = F.pixel_shuffle(self.from_tokens(grid), 2)
        coarse = coarse + self.coarse(F.gelu(coarse))
        small = F.interpolate(images, (rows * 2 * CELLS_PER_PATCH, columns * 2 * CELLS_PER_PATCH), mode="bilinear")
        fine = F.pixel_shuffle(self.from_coarse(F.gelu(coarse)), 2) + self.from_edges(F.gelu(self.edges(small)))
        fine = fine + self.fine(F.gelu(fine))
        maps = self.maps(F.gelu(fine)) + F.interpolate(self.shortcut(coarse), scale_factor=2, mode="bilinear")
        return maps, self.absent(torch.cat([late[:, 0], late[:, 1:].mean(dim=1)], dim=1)), self.parts(coarse)


class PoseTransformer(nn.Module):
    """For each point, one distribution over the image's cells and the case that it is not in the image.

    Each entry of `pruning` is a block's index and the fraction of the patches that are computed from there on.
    """

    def __init__(self, points: int, parts: int, blocks: int, pruning: Sequence[tuple[int, float]] = ()) -> None:
        super().__init__()
        self.blocks, self._frozen = blocks, min(_MAX_FROZEN_BLOCKS, blocks // 2)
        self.kept_fractions = dict(pruning)
        self.embeddings = _Embeddings().requires_grad_(False)
        self.encoder = _group_modules(
            layer=nn.ModuleList(_Block().requires_grad_(index >= self._frozen) for index in range(blocks))
        )
        self.head = _Head(points, parts)
        self.scorers = nn.ModuleDict({str(index): _PatchScorer() for index in self.kept_fractions})
        self.placeholders = nn.Parameter(0.5 * torch.randn(2, WIDTH)) if pruning else None
        """What the head receives for a pruned patch, in place of its early and its late token."""

    @classmethod
    def from_weights(cls, weights: Mapping[str, Floats], backbone: Backbone) -> "PoseTransformer":
        point_count, part_count = len(weights["head.maps.bias"]), len(weights["head.parts.bias"])
        network = cls(point_count, part_count, backbone.blocks, backbone.pruning)
        network.load_state_dict({name: torch.tensor(weights[name]) for name in network.state_dict()})
        return network

    def compute_logits(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Of the cells (points × rows × columns), of absence (points) and of body parts, for normalised images."""
        return self.head(images, *self.encode_images(images)[:2])

    def encode_images(self, images: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Return the tokens after the frozen blocks, those after all blocks, and each scorer's logits."""
        rows, columns = (int(side) // PATCH for side in images.shape[2:])
        tokens = active = self.embeddings(images)
        indices, patch_logits = None, []

        def scatter_active(others: Tensor) -> Tensor:
            return active if indices is None else others.to(active.dtype).expand_as(tokens).scatter(1, indices, active)

        def fill_pruned(row: int) -> Tensor:
            return active if self.placeholders is None else scatter_active(self.placeholders[row])

        for index, block in enumerate(self.encoder["layer"].children()):
            if index == self._frozen:
                early = fill_pruned(0)
            if index in self.kept_fractions:
                tokens = scatter_active(tokens)
                patch_logits.append(self.scorers[str(index)](tokens, rows, columns))
                kept = patch_logits[-1].topk(round(self.kept_fractions[index] * rows * columns), dim=1).indices
                indices = F.pad(kept + 1, (1, 0))[..., None].expand(-1, -1, WIDTH)  # the class token always stays
                active = tokens.gather(1, indices)
            active = block(active)
        return early, fill_pruned(1), patch_logits

    def forward(self, images: Tensor) -> Tensor:
        return compute_cell_probabilities(*self.compute_logits(images)[:2])


def join_logits(maps: Tensor, absent: Tensor) -> Tensor:
    """Return images × keypoints × outcomes: the logit of each heatmap cell, then that of absence."""
    return torch.cat([maps.flatten(2), absent[..., None]], dim=2).float()


def compute_cell_probabilities(maps: Tensor, absent: Tensor) -> Tensor:
    return join_logits(maps, absent).softmax(dim=2)[..., :-1].reshape(maps.shape)


def normalize_images(images: Tensor) -> Tensor:
    """A network's input from bytes in images × rows × columns × RGB."""
    mean, std = _get_normalisation(images.device)
    return ((images - mean) / std).permute(0, 3, 1, 2)


@cache
def _get_normalisation(device: torch.device) -> list[Tensor]:
    with torch.inference_mode(False):
        return [torch.tensor(Input.model_fields[name].default, device=device) for name in ("mean", "std")]
