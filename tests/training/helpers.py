"""Interrupts and compares tiny runs, and adds callbacks to them."""

import pytest

from tests.tiny import read_metrics, train_tiny_run

# Three epochs of three batches, two batches a step: gradients are pending at the end of the first epoch.
SGD_OVERRIDES = [
    "recipe.optimizer=sgd",
    "recipe.nominal_batch=8",
    "recipe.warmup_epochs=0",
    "recipe.epochs=3",
    "recipe.lr=0.001",
]


def format_callback_override(name, target, **arguments):
    entries = ",".join(f"{key}:{value}" for key, value in {"_target_": target, **arguments}.items())
    return f"+callbacks.{name}={{{entries}}}"


def interrupt_after(epoch):
    """Return a `report_progress` that raises InterruptedError when `epoch` (from 1) has been saved."""

    def report_progress(fraction, line):
        if line and line.startswith(f"epoch {epoch}/"):
            raise InterruptedError

    return report_progress


def train_until_epoch(path, epoch, *overrides, **options):
    with pytest.raises(InterruptedError):
        train_tiny_run(path, *overrides, report_progress=interrupt_after(epoch), **options)


def assert_runs_identical(path, expected_path):
    rows, expected_rows = ([row | {"time": 0} for row in read_metrics(run)] for run in (path, expected_path))
    assert rows == expected_rows
    for name in ("weights.safetensors", "predictions.json"):
        assert (path / name).read_bytes() == (expected_path / name).read_bytes()
