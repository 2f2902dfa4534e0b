"""The real recordings of horses and people that need no network, each with its true options."""

import csv
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

HORSE_HEIGHT_M = 1.6
"""The 2D horse sets state no height."""


@dataclass(frozen=True)
class Recording:
    """The arguments of one `marey.run`."""

    group: str
    path: Path
    species: str
    options: dict = field(default_factory=dict)


def list_recordings(data_directory: Path) -> list[Recording]:
    return [*_list_horses(data_directory), *_list_people(data_directory)]


def _list_horses(data: Path) -> Iterator[Recording]:
    for path in sorted(data.glob("horse-markers/raw/*.csv")):
        yield Recording("horse markers", path, "horse", {"mass": 500})
    for path in sorted(data.glob("horse-markers/nine-horses/*.txt")):
        yield Recording("horse markers", path, "horse", {"rate": 60 if "_M1_" in path.name else 120})
    patterns = {"horse-gaits-2d/*.json": 30, "horse-video/*.h5": 15, "horse10/*.csv": 50}
    for pattern, rate in patterns.items():
        for path in sorted(data.glob(pattern)):
            yield Recording("horse keypoints", path, "horse", {"rate": rate, "height": HORSE_HEIGHT_M})


def _list_people(data: Path) -> Iterator[Recording]:
    walkers = _read_rows(data / "human-walking/anthropometrics.csv", "subjectID")
    for path in sorted(data.glob("human-walking/*/dynamic/*.c3d")):
        row, [static] = walkers[path.parts[-3]], path.parents[1].glob("static/*.c3d")
        options = {"mass": float(row["mass"]), "height": float(row["height"]), "static": static}
        yield Recording("human markers", path, "human", options)
    runners = _read_rows(data / "human-running/participantInfo.csv", "Subject")
    for path in sorted(data.glob("human-running/*/*run*.c3d")):
        row, [static] = runners[str(int(path.parent.name[4:]))], path.parent.glob("*static.c3d")
        options = {"mass": float(row["Mass"]), "height": float(row["Height"]) / 100, "static": static}
        yield Recording("human markers", path, "human", options)
    masses = _read_rows(data / "human-running-full-body/DERIVED_mass_from_scaled_osim.csv", "subject")
    for path in sorted(data.glob("human-running-full-body/*/expData/*.trc")):
        options = {
            "mass": float(masses[path.parts[-3]]["mass_kg"]),
            "static": path.parents[1] / "model/static.trc",
            "forces": path.with_name(f"{path.stem}_grf.mot"),
        }
        yield Recording("human markers", path, "human", options)
    for name in ("DJ1", "DJ2", "squats1", "walking1"):
        directory = data / "human-squats-jumps"
        options = {"mass": 62.6, "static": directory / "MarkerData/static1.trc"}
        options["forces"] = directory / f"ID/{name}_grf.mot"
        yield Recording("human markers", directory / f"MarkerData/{name}.trc", "human", options)
    for trial, static in (
        ("opensim/gait2354/subject01_walk1.trc", "opensim/gait2354/subject01_static.trc"),
        ("opensim/hamner/subject02_running.trc", "opensim/hamner/subject02_static.trc"),
        ("opensim/rajagopal/ExpData/motion_capture_walk.trc", "opensim/rajagopal/ExpData/static_walk_1.trc"),
    ):
        yield Recording("human markers", data / trial, "human", {"static": data / static})
    for pattern in (
        "formats/c3d-trc-btk/**/*Gait.*",
        "formats/**/PiG_*.c3d",
        "formats/**/T.trc",
        "formats/**/Qualisys.c3d",
    ):
        yield from (Recording("human markers", path, "human") for path in sorted(data.glob(pattern)))
    for pattern in ("human-paired/*.trc", "human-phones/**/*.trc", "rig-human/pose2sim-results/*.trc"):
        yield from (Recording("human keypoints", path, "human") for path in sorted(data.glob(pattern)))
    yield Recording("rigs", data / "rig-human/balance-openpose", "human", {"rate": 60})
    calibration = data / "human-phones/drop-jump/recording"
    options = {"rate": 60, "calibration": calibration, "height": 1.96, "mass": 78.2}
    yield Recording("rigs", data / "human-phones/drop-jump/hrnet-keypoints", "human", options)


def _read_rows(path: Path, key: str) -> dict[str, dict[str, str]]:
    with path.open(encoding="utf-8", errors="replace") as file:
        return {row[key]: row for row in csv.DictReader(file)}
