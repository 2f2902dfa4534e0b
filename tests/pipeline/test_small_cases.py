"""Reported faults in `load`, `triangulate`, `validate` and `injury predict`."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import marey
from marey.core.errors import InputError
from marey.core.motion import Motion
from marey.formats.mot import write_mot


@pytest.fixture
def cases(data):
    return data.parent / "cases"


def test_negative_effects_are_written_as_numbers(cases, tmp_path):
    directory = cases / "negative-effects-as-text"
    marey.train_injury(directory / "cohort.csv", label="injured", subject="runner", out=tmp_path / "model")
    marey.predict_injury(tmp_path / "model", directory / "new.csv", tmp_path / "predictions.csv")
    effects = pd.read_csv(tmp_path / "predictions.csv")[["effect_1", "effect_2"]]
    assert (effects.dtypes == np.float64).all() and (effects < 0).any(axis=None)


def test_angles_that_are_constant_in_both_inputs_are_not_counted(tmp_path):
    times = np.arange(100) / 50
    values = np.column_stack([np.sin(3 * times), 0 * times, 0.2 * np.cos(times)])
    reference = Motion(("knee_angle_r", "elbow_flex_r", "ankle_angle_r"), times, values, np.ones(3, bool))
    write_mot(tmp_path / "reference.mot", reference)
    write_mot(tmp_path / "measured.mot", replace(reference, values=values * [1.1, 1, 0]))
    result = marey.validate(tmp_path / "measured.mot", tmp_path / "reference.mot", align="none")
    assert result.series[0].names == ("knee_angle_r", "ankle_angle_r")
    assert "constant_angles_left_out" in {notice.code for notice in result.notices}


def test_a_loaded_result_keeps_its_directory_and_its_run(cases, tmp_path, monkeypatch):
    sources = {name: cases / "load-follows-working-folder" / f"{name}.trc" for name in ("anna", "bella")}
    expected = marey.run(sources["anna"], "horse", tmp_path / "anna/results").strides["pelvis_min_diff_mm"]
    monkeypatch.chdir(tmp_path / "anna")
    loaded, stale = marey.load("results"), marey.load("results")
    monkeypatch.chdir(tmp_path)
    np.testing.assert_allclose(loaded.strides["pelvis_min_diff_mm"], expected, atol=0.01)
    marey.run(sources["bella"], "horse", tmp_path / "anna/results")
    with pytest.raises(InputError, match="replaced"):
        _ = stale.strides


def test_ghost_figures_are_counted(cases, tmp_path):
    marey.run(cases / "ghost-figures-not-counted/rec", "none", tmp_path, units="m", rate=30)
    assert [camera["ignored_figures"] for camera in marey.load(tmp_path).summary["cameras"].values()] == [15] * 3


def test_triangulate_advises_only_what_exists(cases):
    result = marey.triangulate(cases / "triangulate-advises-option-of-run/rec", units="m", rate=30)
    [message] = [notice.message for notice in result.notices if notice.code == "several_subjects"]
    assert "marey run" in message and "report" not in message
