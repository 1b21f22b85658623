import numpy as np
import pytest

from pomona.errors import InputError
from pomona.evaluation.matching import build_match_table
from pomona.runs.run_directory import RunDirectory
from tests.evaluation.cases import make_crowded_split

FORMAT_1_MATCH_KEYS = (
    "images boxes scores labels taken hits false_alarms true_images true_boxes true_labels counted"
)


def test_match_file_has_format_1_keys(tmp_path):
    images, detections = make_crowded_split(1)
    run = RunDirectory(tmp_path)
    run.write_test_results(images, "ab", detections)
    expected = dict(zip(FORMAT_1_MATCH_KEYS.split(), build_match_table(detections, images), strict=True))
    with np.load(run.matches_file) as arrays:
        np.testing.assert_equal(dict(arrays), expected)


def test_missing_match_file_is_rebuilt_from_coco_files(tmp_path):
    images, detections = make_crowded_split(1)
    run = RunDirectory(tmp_path)
    assert run.read_match_table() is None
    run.write_test_results(images, "ab", detections)
    expected = run.read_match_table()
    run.matches_file.unlink()
    np.testing.assert_equal(run.read_match_table(), expected)
    assert run.matches_file.exists()


def test_metrics_round_trip_when_first_row_lacks_columns(tmp_path):
    run, rows = RunDirectory(tmp_path), [{"epoch": 1}, {"epoch": 2, "val_map50": 0.5}]
    run.write_metrics(rows)
    assert run.metrics_file.read_text() == "epoch,val_map50\n1,\n2,0.5\n"
    assert run.read_metrics() == rows


def test_write_result_keeps_previous_fields_except_error(tmp_path):
    run = RunDirectory(tmp_path)
    run.write_result("failed", seed=3, error="out of memory")
    assert not run.is_finished
    run.write_result("finished", epochs=2)
    assert run.read_result() == {"format": 1, "status": "finished", "seed": 3, "epochs": 2}


def test_corrupt_result_raises_input_error(tmp_path):
    (tmp_path / "result.json").write_text("{")
    with pytest.raises(InputError, match=r"result\.json is corrupt"):
        RunDirectory(tmp_path).read_result()


def test_lock_is_exclusive_and_removes_partial_files(tmp_path):
    partial_file = tmp_path / ".checkpoint.pt.0.partial"
    partial_file.touch()
    with RunDirectory(tmp_path).acquire_lock():
        assert not partial_file.exists()
        with pytest.raises(TimeoutError), RunDirectory(tmp_path).acquire_lock():
            pass
