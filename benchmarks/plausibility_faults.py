"""Realistic faults, put into the points or the options of a real recording."""

from dataclasses import dataclass, field, replace

import numpy as np

from marey.core.points import Points


@dataclass(frozen=True)
class Trial:
    """A recording in memory. `points` are metres, or pixels with two axes; `used` indexes its landmarks."""

    species: str
    points: Points
    used: list[int]
    options: dict
    height_units: float
    """The subject's height in the unit of `points`."""
    foreign_statics: list = field(default_factory=list)
    plate_file: object = None

    @property
    def rate(self):
        return 1 / np.median(np.diff(self.points.times))


@dataclass(frozen=True)
class FaultyTrial:
    """`reference_xyz` lacks the corrupted samples, where a perfect detector could do no better than to discard them."""

    description: str
    xyz: np.ndarray
    options: dict = field(default_factory=dict)
    reference_xyz: np.ndarray | None = None


def insert_zeros(trial, rng):
    rows, columns = _choose_rows(trial, rng), _choose_columns(trial, rng, rng.integers(1, 3))
    return _overwrite(trial, rows, columns, 0.0)


def hold_positions(trial, rng):
    rows, columns = _choose_rows(trial, rng), _choose_columns(trial, rng, rng.integers(1, 3))
    return _overwrite(trial, rows, columns, trial.points.xyz[rows.start - 1, columns])


def displace_marker(trial, rng):
    """The label follows a reflection or another marker, 5 to 25% of the subject's height away."""
    rows, columns = _choose_rows(trial, rng), _choose_columns(trial, rng, 1)
    direction = rng.normal(size=trial.points.xyz.shape[2])
    offset = direction / np.linalg.norm(direction) * rng.uniform(0.05, 0.25) * trial.height_units
    return _overwrite(trial, rows, columns, trial.points.xyz[rows, columns] + offset)


def exchange_throughout(trial, rng):
    return _exchange(trial, slice(0, len(trial.points.times)), rng)


def exchange_in_part(trial, rng):
    return _exchange(trial, _choose_rows(trial, rng), rng)


def scale_unit(trial, rng):
    factor = rng.choice([1000, 100, 10, 0.1, 0.001])
    return FaultyTrial(f"times {factor:g}", trial.points.xyz * factor)


def misstate_rate(trial, rng):
    """Slow motion by 2, 4 or 8, or a rate that is typed twice too high."""
    factor = rng.choice([0.5, 0.25, 0.125, 2])
    return FaultyTrial(f"times {factor:g}", trial.points.xyz, {"rate": trial.rate * factor})


def misstate_height(trial, rng):
    """Feet, inches, hands, centimetres or a slipped decimal point, without the unit."""
    height = trial.options.get("height", 1.6) / rng.choice([0.3048, 0.0254, 0.1016, 0.01, 10])
    return FaultyTrial(f"{height:.2f}", trial.points.xyz, {"height": round(height, 2)})


def misstate_mass(trial, rng):
    """Pounds, stones or a slipped decimal point, with the plates if the recording has any."""
    mass = trial.options["mass"] / rng.choice([0.4536, 0.4536, 6.35, 10, 0.1])
    plates = {"forces": trial.plate_file, "use_forces": "estimated"} if trial.plate_file else {}
    return FaultyTrial(f"{mass:.0f}", trial.points.xyz, {"mass": round(mass, 1), **plates})


def use_foreign_static(trial, rng):
    static = trial.foreign_statics[rng.integers(len(trial.foreign_statics))]
    return FaultyTrial(static.name, trial.points.xyz, {"static": static})


def insert_stop(trial, rng):
    """The subject stays in one pose for 0.5 to 3 s, with measurement noise."""
    xyz, frame = trial.points.xyz, _choose_rows(trial, rng).start
    frame_count = round(rng.uniform(0.5, 3) * trial.rate)
    still = xyz[frame] + rng.normal(0, 3e-4 * trial.height_units, (frame_count, *xyz.shape[1:]))
    stopped = np.concatenate([xyz[:frame], still, xyz[frame:]])
    reference = np.concatenate([xyz[:frame], still * np.nan, xyz[frame:]])
    return FaultyTrial(f"{frame_count} frames at {frame}", stopped, reference_xyz=reference)


def reverse_travel(trial, rng):
    """The subject goes back over the last 30 to 100% of its way."""
    xyz = trial.points.xyz
    backward = xyz[-2::-1][: round(rng.uniform(0.3, 1) * len(xyz))]
    return FaultyTrial(f"{len(backward)} frames", np.concatenate([xyz, backward]))


def list_applicable_faults(trial):
    faults = [insert_zeros, hold_positions, displace_marker, exchange_throughout, exchange_in_part] * 2
    faults += [misstate_rate, misstate_height, insert_stop, reverse_travel]
    faults += [scale_unit] * (trial.points.xyz.shape[2] == 3) + [misstate_mass] * ("mass" in trial.options)
    return faults + [use_foreign_static] * bool(trial.foreign_statics)


def _choose_rows(trial, rng):
    """0.2 to 2 s, or a third of the time all the rest of the recording."""
    frame_count = len(trial.points.times)
    start = rng.integers(frame_count // 10, frame_count * 8 // 10)
    stop = frame_count if rng.random() < 1 / 3 else start + round(rng.uniform(0.2, 2) * trial.rate)
    return slice(start, min(stop, frame_count))


def _choose_columns(trial, rng, count):
    return rng.choice(trial.used, count, replace=False).tolist()


def _describe(trial, rows, columns):
    return f"{', '.join(trial.points.names[column] for column in columns)} in {rows.start}:{rows.stop}"


def _overwrite(trial, rows, columns, values):
    xyz, reference = trial.points.xyz.copy(), trial.points.xyz.copy()
    xyz[rows, columns], reference[rows, columns] = values, np.nan
    return FaultyTrial(_describe(trial, rows, columns), xyz, reference_xyz=reference)


def _exchange(trial, rows, rng):
    """A landmark and one of the six nearest to it, as labellers confuse them."""
    [first], xyz = _choose_columns(trial, rng, 1), trial.points.xyz
    distances = np.nanmedian(np.linalg.norm(xyz[:, trial.used] - xyz[:, [first]], axis=2), axis=0)
    columns = [first, trial.used[rng.choice(np.argsort(distances)[1:7])]]
    faulty = _overwrite(trial, rows, columns, xyz[rows, columns[::-1]])
    return replace(faulty, description=faulty.description.replace(", ", " and "))
