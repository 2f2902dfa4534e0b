"""Train a small network on a GPU: `python -m marey.training.distillation horse|human --out DIR`, with its data sets."""

from contextlib import nullcontext
from itertools import chain
from pathlib import Path
from typing import Annotated

import torch
import typer
from safetensors.torch import load_file, save_file

from marey.core.errors import InputError
from marey.core.parallel import get_cpu_count
from marey.formats.common.atomic_write import write_atomically
from marey.formats.weights.network_store import DINOV2_BASE, EFFICIENTNET_B0, fetch_pretrained
from marey.training.distillation import archives
from marey.training.distillation.archives import read_archive, write_archive
from marey.training.distillation.batches import PhotoSet
from marey.training.distillation.distillation_trainer import DistillationTrainer, Schedule, build_card
from marey.training.distillation.recipes import RECIPES
from marey.training.distillation.render_buffer import start_rendering
from marey.training.script_utils import run_script
from marey.training.weight_transfer import export_network

_MAX_UNLABELLED_COUNT = 5000  # for each directory


def train_network(
    species: Annotated[str, typer.Argument(help="horse or human")],
    coco: Annotated[Path, typer.Option(help=f"The directory with images/ and {archives.COCO_ANNOTATIONS}.")],
    negative: Annotated[list[Path], typer.Option(help="A directory of photos without the species. Repeatable.")],
    out: Annotated[Path, typer.Option(help="For the network, and for an archive of the images that a rerun reuses.")],
    labelled: Annotated[Path | None, typer.Option(help="Horses: the YOLO set, with train/ and valid/.")] = None,
    unlabelled: Annotated[list[Path] | None, typer.Option(help="Horses: a directory of photos. Repeatable.")] = None,
    exclude: Annotated[Path | None, typer.Option(help="A list of the SHA-256 hashes of photos to leave out.")] = None,
    time_scale: Annotated[float, typer.Option(min=1e-9, help="Multiplies the recipe's training times.")] = 1.0,
    batch_size: Annotated[int, typer.Option(min=8, help="The student's; the teacher's is half of it.")] = 256,
    render_count: Annotated[int, typer.Option(min=100, help="Renders kept on the GPU, 0.27 MB each.")] = 100_000,
) -> None:
    """Fine-tune the teacher, distil the student, and write it as a directory that `--network` takes."""
    if species not in RECIPES:
        raise InputError(f"The species is '{species}', but there are recipes only for {' and '.join(RECIPES)}.")
    recipe, archive_path = RECIPES[species], out / archives.ARCHIVE_NAME
    if recipe.has_renders and labelled is None:
        raise InputError(f"The {species} recipe needs --labelled, the directory of the labelled photos.")
    if not archive_path.exists():
        excluded = archives.read_excluded_hashes(exclude)
        subjects = (
            archives.read_horse_records(labelled, unlabelled or [], coco, excluded, _MAX_UNLABELLED_COUNT)
            if recipe.has_renders and labelled
            else archives.read_people(coco)
        )
        write_archive(archive_path, chain(subjects, archives.read_negatives(negative, excluded)))
    teacher_weights, encoder_weights = (
        load_file(fetch_pretrained(backbone)) for backbone in (DINOV2_BASE, EFFICIENTNET_B0)
    )

    def save_checkpoint(network: torch.nn.Module) -> None:
        with write_atomically(out / f"{type(network).__name__.lower()}.safetensors") as partial_path:
            save_file({name: weight.contiguous() for name, weight in network.state_dict().items()}, partial_path)

    torch.backends.cudnn.benchmark = True
    rendering = start_rendering(recipe, archive_path, render_count, max(get_cpu_count() - 2, 1))
    with rendering if recipe.has_renders else nullcontext() as renders:
        photos = PhotoSet([record for record in read_archive(archive_path) if record.kind != "background"], recipe)
        if renders:
            renders.wait_for(2 * batch_size)
        trainer = DistillationTrainer(photos, renders, typer.echo, save_checkpoint)
        teacher = trainer.train_teacher(teacher_weights, Schedule(time_scale * recipe.teacher_seconds, batch_size // 2))
        student = trainer.train_student(
            encoder_weights, teacher, Schedule(time_scale * recipe.student_seconds, batch_size)
        )
    export_network(student, build_card(recipe), out)


if __name__ == "__main__":
    run_script(train_network)
