import shutil

import pytest

from pomona.data.provenance import write_source_record
from pomona.errors import InputError
from pomona.sweeps import shared_weights
from pomona.sweeps.sweeper import plan_sweep
from tests.data.builders import make_specs, write_yolo
from tests.sweeps.helpers import write_empty_test_results


@pytest.fixture
def plan_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(shared_weights, "_compare_in_subprocess", lambda configs: None)
    specs = make_specs(40)
    for index, spec in enumerate(specs):
        spec.boxes = [("apple", 1, 2, 10 + index / 2, 20)]
    write_yolo(tmp_path / "photos", specs, ["apple"])
    common = ["dataset=folder", f"dataset.root={tmp_path / 'photos'}", f"output={tmp_path / 'runs'}"]
    return lambda *overrides: plan_sweep([*common, *overrides]).runs


@pytest.fixture
def first_run(plan_runs):
    (run,) = plan_runs()
    write_empty_test_results(run)
    run.directory.weights_file.write_bytes(b"weights")
    write_source_record(run.directory.seen_images_file, run.dataset)
    return run


def list_test_images(run):
    return {image.name for image in run.dataset.get_split("test")}


def test_all_arms_lose_the_test_images_that_the_weights_have_seen(plan_runs, first_run):
    weights, split = f"model.weights=null,{first_run.directory.path}", "dataset.split=[0.4,0.1,0.5]"
    assert [list_test_images(run) for run in plan_runs(weights)] == [list_test_images(first_run)] * 2
    all_images = list_test_images(plan_runs(split)[0])
    expected = all_images & list_test_images(first_run)
    assert set() < expected < all_images
    for run in plan_runs(weights, split):
        assert list_test_images(run) == expected
        assert run.dataset.caveats[-1].startswith(f"{len(all_images - expected)} of {len(all_images)} test")
    kept = plan_runs(weights, split, "dataset.keep_leaks=true")[1]
    assert list_test_images(kept) == all_images
    assert "inflates" in kept.dataset.caveats[-1]


def test_weights_copied_out_of_their_run_are_recognized(plan_runs, first_run, tmp_path):
    file = shutil.copy(first_run.directory.weights_file, tmp_path / "season1.safetensors")
    overrides = f"model.weights={file}", "dataset.split=[0.4,0.1,0.5]"
    assert list_test_images(plan_runs(*overrides)[0]) <= list_test_images(first_run)
    file.write_bytes(b"other weights")
    assert list_test_images(plan_runs(*overrides)[0]) > list_test_images(first_run)


def test_run_without_a_record_is_accepted_only_with_the_stored_test_split(plan_runs, first_run):
    first_run.directory.seen_images_file.unlink()
    weights = f"model.weights={first_run.directory.weights_file}"
    assert list_test_images(plan_runs(weights)[0]) == list_test_images(first_run)
    with pytest.raises(InputError, match="may have been trained on"):
        plan_runs(weights, "dataset.split_seed=1")
