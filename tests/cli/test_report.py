import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from pomona.cli.main import main
from pomona.data.index import encode_coco
from pomona.report.renderers import render_markdown
from pomona.report.writer import write_data_snapshot
from pomona.runs.run_directory import RunDirectory
from pomona.runs.sweep_directory import SweepDirectory
from tests.oracle import compute_coco_ap
from tests.report.support import read_report_json
from tests.simulated import create_dataset, simulate_detections, write_score_sweep, write_simulated_sweep
from tests.stored_runs import skip_paper_files

DATASET = create_dataset(12)


def simulate_results(seed, split="test"):
    detections = simulate_detections(DATASET.get_split(split), 2, 0.9, np.random.default_rng(seed))
    return [row for image_id, image in enumerate(detections, 1) for row in image.to_coco(image_id)]


def write_results(directory, seed, split="test"):
    path = directory / f"{split}{seed}.json"
    path.write_text(json.dumps(simulate_results(seed, split)))
    return str(path)


@pytest.fixture(autouse=True)
def tables_only(monkeypatch):
    """Drawing takes seconds, and has its own tests."""
    skip_paper_files(monkeypatch)
    monkeypatch.setattr("pomona.report.writer.select_examples", lambda images: [])  # DATASET has no files
    monkeypatch.setattr("pomona.report.figures.render_figures", lambda *_: [])
    monkeypatch.setattr("pomona.report.renderers.render_html", lambda report, _: render_markdown(report))


@pytest.fixture
def sweep(tmp_path):
    sweep = write_simulated_sweep(tmp_path / "runs", DATASET, {"base": 0.4})
    write_data_snapshot(sweep, [DATASET])
    return sweep


def test_report_applies_metric_to_every_sweep_including_unfinished(tmp_path, capsys):
    finished = write_score_sweep(tmp_path / "a", {"base": [0.4, 0.5], "new": [0.41, 0.52]})
    failed = write_score_sweep(tmp_path / "b", {"base": [None], "new": [None]})
    assert main(["report", str(tmp_path), "--metric", "map50"]) == 0
    assert "+1.50 points of test mAP50 (" in read_report_json(finished)["answer"]
    assert "Δ mAP50 " in capsys.readouterr().out
    assert read_report_json(failed)["answer"].startswith("No run has finished yet.")


def test_report_rebuilds_only_what_changed(tmp_path, capsys):
    sweeps = [write_score_sweep(tmp_path / name, {"base": [0.4, 0.5]}) for name in "ab"]

    def list_rebuilt(*flags):
        for sweep in sweeps:
            sweep.html_file.write_text("old")
        assert main(["report", str(tmp_path), *flags]) == 0
        return [sweep.html_file.read_text("utf-8") != "old" for sweep in sweeps]

    assert (list_rebuilt(), list_rebuilt()) == ([True, True], [False, False])
    sweeps[1].read_record().arms[0].runs[0].write_result("failed", error="Out of memory.")
    assert list_rebuilt() == [False, True]
    assert list_rebuilt("--force") == list_rebuilt("--margin", "2") == [True, True]
    assert (list_rebuilt("--margin", "2"), sweeps[0].read_record().margin) == ([False, False], 0.02)
    capsys.readouterr()
    assert main(["report", str(sweeps[0].path)]) == 0
    assert "45.0" in capsys.readouterr().out


def test_compare_gives_the_scores_that_one_sweep_would(tmp_path):
    together = write_simulated_sweep(tmp_path, DATASET, {"base": 0.3, "new": 0.9})
    write_data_snapshot(together, [DATASET])
    base, new = (arm.runs[0].path.parent for arm in together.read_record().arms)
    for file in tmp_path.glob("arms/*/*/result.json"):
        RunDirectory(file.parent).write_result("finished", overrides=[])
    assert main(["compare", str(base), f"loss=new={new}", "--name", "final"]) == 0
    assert main(["report", str(together.path)]) == 0
    compared, expected = map(read_report_json, (SweepDirectory(*tmp_path.glob("sweeps/final-*")), together))
    assert [arm["name"] for arm in compared["arms"]] == ["baseline", "loss=new"]
    assert [arm["test"] for arm in compared["arms"]] == [arm["test"] for arm in expected["arms"]]
    assert "chosen from stored runs" in compared["notes"][0]


def test_report_rejects_invalid_input(sweep, tmp_path, capsys):
    for name in ("empty", "corrupt"):
        (tmp_path / name).mkdir()
    (tmp_path / "corrupt/sweep.json").write_text('{"name": ')
    for arguments, message in (
        ([tmp_path / "empty"], "There is no sweep in"),
        ([tmp_path / "missing"], "There is no directory"),
        ([tmp_path / "corrupt"], "sweep.json is corrupt"),
        ([sweep.path, "--pair", "count,matureity"], "Did you mean maturity?"),
        ([sweep.path, "--margin", "0"], "--margin must be"),
    ):
        assert main(["report", *map(str, arguments)]) == 2
        assert message in capsys.readouterr().err


def test_import_adds_external_arm_with_verdict(sweep, tmp_path):
    test_files, val_files = (
        [write_results(tmp_path, seed, split) for seed in range(3)] for split in ("test", "val")
    )
    options = ["--name", "../DETR", "--val", *val_files, "--gflops", "86"]
    assert main(["import", str(tmp_path), *test_files, *options]) == 0
    record = sweep.read_record()
    sweep.write_record(record.name, "", record.primary_split, record.arms[:1])  # as a repeated sweep does
    assert [arm.name for arm in sweep.read_record().arms] == ["base", "../DETR"]
    arm = read_report_json(sweep)["arms"][1]
    assert (arm["external"], arm["verdict"], arm["seeds"], arm["gflops"]) == (True, "better", [0, 1, 2], 86)
    truth = encode_coco(DATASET.get_split("test"), DATASET.classes)
    expected = [compute_coco_ap(truth, simulate_results(seed))["map50_95"] for seed in range(3)]
    assert arm["test"]["map50_95"]["values"] == pytest.approx(expected)
    result = sweep.read_record().arms[1].runs[0].read_result()
    assert result["test"]["threshold"] == result["val"]["threshold"]
    assert "../DETR (external)" in sweep.html_file.read_text(encoding="utf-8")


def test_superset_sweep_inherits_imported_arm(sweep, tmp_path):
    files = [write_results(tmp_path, seed) for seed in range(3)]
    assert main(["import", str(sweep.path), *files, "--name", "DETR"]) == 0
    baseline, imported = sweep.read_record().arms

    def list_inherited_arms(name, runs):
        new_sweep = SweepDirectory(sweep.path.with_name(name))
        new_sweep.write_record(
            name, "", "test", [replace(baseline, name="renamed", baseline="renamed", runs=runs)]
        )
        return [(arm.name, arm.baseline) for arm in new_sweep.read_record().arms[1:]]

    extended_runs = [*baseline.runs, RunDirectory(baseline.runs[0].path.with_name("seed3"))]
    assert list_inherited_arms("subset", baseline.runs[1:]) == []
    assert list_inherited_arms("superset", extended_runs) == [("DETR", "renamed")]
    results = [run.read_result() for run in imported.runs]
    superset = SweepDirectory(sweep.path.with_name("superset"))
    sweep.path.rename(tmp_path / "moved")
    assert [run.read_result() for run in superset.read_record().arms[1].runs] == results
    (tmp_path / "moved").rename(sweep.path)
    shutil.rmtree(superset.get_external_directory("DETR"))
    assert list_inherited_arms("superset", extended_runs) == []


def test_import_without_recorded_digests_accepts_only_test_results(sweep, tmp_path):
    for run in sweep.read_record().arms[0].runs:
        run.write_result("finished", data={"counts": {}})
    argv = ["import", str(sweep.path), write_results(tmp_path, 0), "--name", "new"]
    assert main([*argv, "--val", write_results(tmp_path, 0, "val")]) == 2
    assert main(argv) == 0
    record = read_report_json(sweep)
    assert record["arms"][1]["difference"] > 0
    assert record["best"] is None  # only one arm has a val score


def test_import_selects_no_threshold_on_test_and_overwrites_only_with_replace(sweep, tmp_path, capsys):
    argv = ["import", str(sweep.path), write_results(tmp_path, 0)]
    assert main([*argv, "--name", "new"]) == 0
    assert read_report_json(sweep)["arms"][1]["test"]["f1"]["mean"] is None
    for arguments, message in (
        (["--name", "new"], "Add --replace"),
        (["--name", "base", "--replace"], "Choose another name"),
        ([argv[-1], "--name", "new", "--replace"], "the same predictions"),
        (["--name", "other", "--gflops", "0"], "--gflops must be positive and finite, not 0.0"),
        (["--name", "other", "--onnx", argv[-1]], "cannot be run"),
    ):
        assert main([*argv, *arguments]) == 2
        assert message in capsys.readouterr().err
    assert [run.is_finished for run in sweep.read_record().arms[1].runs] == [True]
    assert main([*argv, "--name", "new", "--replace", "--threshold", "0.25"]) == 0
    assert "at a fixed threshold of 0.25" in read_report_json(sweep)["methods"]
