"""The training loops of the teacher and the student, and the student's model card."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from marey.formats.osim import read_osim
from marey.skeleton.kinematics import compute_default_body_poses, transform_markers
from marey.species import load_species
from marey.training.distillation.batches import DEVICE, PhotoSet, TrainingBatch, concatenate_batches
from marey.training.distillation.gpu_augmentation import augment_images, fill_padding
from marey.training.distillation.recipes import DistillationRecipe
from marey.training.distillation.render_buffer import WorkerRenderBuffer
from marey.training.distillation.teacher import Teacher, compute_logits, compute_validation_errors, update_pseudo_labels
from marey.training.optimizers import Muon, compute_distillation_loss, compute_label_loss, compute_part_loss
from marey.training.weight_transfer import GRAPH_FILE_NAME
from marey.vision.model_card import Card, CropSettings, Input, Weights
from marey.vision.pose_cnn import HEATMAP_STRIDE_PX, PoseCnn

_MIN_CONFIDENCE = 0.45


def build_card(recipe: DistillationRecipe) -> Card:
    return Card(
        name=f"Marey {recipe.name}",
        licence="Apache-2.0",
        source=f"timm's EfficientNet-B0, distilled from a fine-tuned DINOv2-base. Trained on {recipe.training_data}",
        keypoints=recipe.keypoints,
        decoding="distribution",
        architecture="pose_cnn",
        model=Weights(file=GRAPH_FILE_NAME),
        input=Input(width=recipe.input_size[0], height=recipe.input_size[1]),
        framing=CropSettings(margin=recipe.tracking_margin),
        bones=_measure_bones(recipe),
        least_confidence=_MIN_CONFIDENCE,
    )


def _measure_bones(recipe: DistillationRecipe) -> tuple[tuple[str, str, float], ...]:
    """Return the species' bones whose ends are fixed on the skeleton, with one parent for each keypoint."""
    species = load_species(recipe.name)
    skeleton = read_osim(species.model)
    positions = dict(
        zip(
            skeleton.marker_names,
            transform_markers(compute_default_body_poses(skeleton), skeleton.markers),
            strict=True,
        )
    )
    bones: dict[str, tuple[str, str, float]] = {}
    for parent, child in species.bones:
        if {parent, child} <= positions.keys() & set(recipe.keypoints) and not child.startswith("tail"):
            length_m = round(float(np.linalg.norm(positions[parent] - positions[child])), 3)
            bones.setdefault(child, (parent, child, length_m))
    return tuple(bones.values())


_DECAY_FRACTION = 0.7
_COMPILATION_STEPS = 3  # the clock starts after these
_SELF_TRAINING_START = 0.55  # the fraction of its schedule after which the teacher also learns its own pseudo-labels
_LABELED_FRACTION, _PSEUDO_LABELED_FRACTION = 0.06, 0.3  # of a batch with renders
_DISTILLATION_WEIGHT, _DISTILLED_LABEL_WEIGHT, _PART_WEIGHT = 0.8, 0.4, 1.5
_MAX_GRADIENT_NORM = 5.0
_IS_COMPILED = DEVICE.type == "cuda"


@dataclass(frozen=True)
class Schedule:
    seconds: float
    batch_size: int
    warm_up_steps: int = 150
    report_count: int = 6
    """The number of times that the network is validated and passed to the checkpoint function."""


class DistillationTrainer:
    """Trains on photos and, where the recipe has them, on renders."""

    def __init__(
        self,
        photos: PhotoSet,
        renders: WorkerRenderBuffer | None,
        log: Callable[[str], None],
        save_checkpoint: Callable[[nn.Module], None] = lambda network: None,
    ) -> None:
        self._save_checkpoint = save_checkpoint
        self._photos, self._renders, self._log = photos, renders, log
        self._compute_label_loss, self._compute_distillation_loss = (
            torch.compile(function, dynamic=False, disable=not _IS_COMPILED)
            for function in (compute_label_loss, compute_distillation_loss)
        )

    def train_teacher(self, pretrained: Mapping[str, Tensor], schedule: Schedule) -> Teacher:
        """Fine-tune the DINOv2 whose weights are `pretrained`, and leave its pseudo-labels in the photo set."""
        teacher = Teacher(len(self._photos.recipe.keypoints), self._photos.recipe.input_size, pretrained)
        teacher.to(DEVICE, memory_format=torch.channels_last)  # type: ignore[call-overload]
        for block in teacher.blocks if _IS_COMPILED else ():
            block.compile(dynamic=False)

        def get_rate(name: str) -> float:
            is_backbone = name.startswith("blocks")
            return 2.5e-4 * 0.82 ** (len(teacher.blocks) - 1 - int(name.split(".")[1])) if is_backbone else 1.5e-3

        self._train(teacher, _build_optimisers(teacher, get_rate, 0.0), schedule, None)
        if self._renders:
            self._label_photos(teacher)
        return teacher.eval().requires_grad_(False)

    def train_student(self, encoder: Mapping[str, Tensor], teacher: Teacher, schedule: Schedule) -> PoseCnn:
        """Distil `teacher` into a network that starts from the EfficientNet-B0 weights `encoder`."""
        student = PoseCnn(len(self._photos.recipe.keypoints), self._photos.recipe.input_size)
        student.encoder.load_state_dict({name: encoder[name] for name in student.encoder.state_dict()})
        student.to(DEVICE, memory_format=torch.channels_last)  # type: ignore[call-overload]
        student.compute_logits = torch.compile(student.compute_logits, dynamic=False, disable=not _IS_COMPILED)  # type: ignore[method-assign]
        optimisers = _build_optimisers(student, lambda name: 1e-3 if name.startswith("encoder") else 2.5e-3, 0.05)
        self._train(student, optimisers, schedule, teacher)
        del student.compute_logits
        return student.eval()

    def _train(self, network: nn.Module, optimisers: list, schedule: Schedule, teacher: Teacher | None) -> None:
        step, progress, report_count, start = 0, 0.0, 0, time.monotonic()
        while progress < 1:
            if self._renders and progress > _SELF_TRAINING_START and not teacher and not self._is_self_training:
                self._label_photos(network)
            loss = self._compute_loss(network, schedule.batch_size, teacher)
            loss.backward()
            nn.utils.clip_grad_norm_(network.parameters(), _MAX_GRADIENT_NORM)
            for optimiser in optimisers:
                for group in optimiser.param_groups:
                    group["lr"] = group["peak"] * min(
                        (step + 1) / schedule.warm_up_steps, (1 - progress) / _DECAY_FRACTION, 1
                    )
                optimiser.step()
                optimiser.zero_grad()
            step += 1
            if step == _COMPILATION_STEPS:
                self._log(f"The first {step} steps took {time.monotonic() - start:.0f} s.")
                start = time.monotonic()
            progress = (time.monotonic() - start) / schedule.seconds if step >= _COMPILATION_STEPS else 0
            if progress * schedule.report_count >= report_count + 1:
                report_count += 1
                self._save_checkpoint(network)
                errors = compute_validation_errors(network, self._photos)
                self._log(
                    f"{type(network).__name__} at {min(progress, 1):.0%}: step {step}, loss {loss.item():.3f}, "
                    f"{self._renders.total_count if self._renders else 0} renders; validation: median "
                    f"{errors.median():.2f} px, {(errors < 12).float().mean():.1%} within 12 px"
                )

    @property
    def _is_self_training(self) -> bool:
        return len(self._photos.pseudo_rows) > 0

    def _label_photos(self, network: nn.Module) -> None:
        update_pseudo_labels(network, self._photos)
        self._log(f"{len(self._photos.pseudo_rows)} photos have pseudo-labels.")

    def _draw_batch(self, size: int) -> tuple[TrainingBatch, Tensor | None, slice]:
        """Return renders, then photos of subjects, then negatives; the renders' parts; and the rows of those photos."""
        photos = self._photos
        negatives = photos.draw_negatives(max(1, round(photos.recipe.negative_fraction * size)))
        subject_count = size - len(negatives.images)
        if not self._renders:
            batches = [photos.draw_labelled(subject_count)]
        elif self._is_self_training:
            labelled_count, pseudo_count = (
                max(1, round(s * size)) for s in (_LABELED_FRACTION, _PSEUDO_LABELED_FRACTION)
            )
            batches = [photos.draw_labelled(labelled_count), photos.draw_pseudo_labelled(pseudo_count)]
        else:
            batches = [photos.draw_labelled(max(1, round(2 * _LABELED_FRACTION * size)))]
        for batch in batches:
            batch.images = fill_padding(batch.images, negatives.images)
        render_count, parts = subject_count - sum(len(batch.images) for batch in batches), None
        if self._renders:
            self._renders.refresh()
            rendered, parts = self._renders.draw(render_count)
            batches.insert(0, rendered)
        return concatenate_batches([*batches, negatives]), parts, slice(render_count, subject_count)

    def _compute_loss(self, network: nn.Module, size: int, teacher: Teacher | None) -> Tensor:
        """The teacher sees each photo clean, and the student sees it degraded."""
        batch, parts, real = self._draw_batch(size)
        if teacher:
            with torch.no_grad():
                teacher_maps, teacher_absent, _ = compute_logits(teacher, batch.images[real])
        maps, absent, part_logits = compute_logits(network, augment_images(batch, self._photos, real.start))
        cells = (batch.xy + 0.5) / HEATMAP_STRIDE_PX - 0.5
        losses = self._compute_label_loss(maps, absent, cells, batch.label_sd_cells, batch.is_approximate)
        losses = (losses * batch.weight).sum(dim=1) / batch.weight.sum(dim=1).clamp(min=batch.weight.shape[1] / 2)
        total = losses.sum()
        if teacher:
            divergence = self._compute_distillation_loss(maps[real], absent[real], teacher_maps, teacher_absent)
            total = total + _DISTILLATION_WEIGHT * divergence.mean(dim=1).sum()
            total = total - (1 - _DISTILLED_LABEL_WEIGHT) * losses[real].sum()
        if parts is None:
            return (total + 0 * part_logits.sum()) / size  # the optimisers need a gradient for every weight
        return (total + _PART_WEIGHT * compute_part_loss(part_logits[: real.start], parts).sum()) / size


def _build_optimisers(network: nn.Module, get_rate: Callable[[str], float], weight_decay: float) -> list:
    """Return Muon for the large matrices and AdamW for the other weights."""
    matrices: dict[float, list[Tensor]] = defaultdict(list)
    others: dict[float, list[Tensor]] = defaultdict(list)
    for name, weight in network.named_parameters():
        if weight.requires_grad:
            is_matrix = weight.ndim in (2, 4) and min(weight.shape[:2]) >= 40 and ".se." not in name
            (matrices if is_matrix else others)[get_rate(name)].append(weight)
    muon_groups, adam_groups = (
        [{"params": weights, "peak": rate} for rate, weights in by_rate.items()] for by_rate in (matrices, others)
    )
    return [
        Muon(muon_groups, 0.0, weight_decay),
        torch.optim.AdamW(adam_groups, betas=(0.9, 0.98), weight_decay=0, fused=True),
    ]
