"""Lightning's callbacks, loggers and Trainer arguments, as users set them."""

import csv
import signal

import pytest
import torch
from lightning import Callback
from torch import nn

from pomona.errors import InputError
from pomona.ops import dispatch
from pomona.training.task import validate_trainer_config
from tests.tiny import compose_tiny_config, read_metrics, train_tiny_run
from tests.training.helpers import (
    SGD_OVERRIDES,
    assert_runs_identical,
    format_callback_override,
    train_until_epoch,
)

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

STOCK = "lightning.pytorch.callbacks"


class StateProbe(Callback):
    """Interrupts the first batch with the process-wide state."""

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        flags = [torch.are_deterministic_algorithms_enabled(), torch.is_anomaly_enabled()]
        raise InterruptedError([*flags, signal.getsignal(signal.SIGTERM)])


class LossProbe(Callback):
    """Interrupts the first epoch's end with the box loss that callbacks see."""

    def on_train_epoch_end(self, trainer, pl_module):
        raise InterruptedError(
            trainer.callback_metrics["box_loss"].item(), pl_module.loss_meter.means["box_loss"]
        )


class StopAtFirstBatch(Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = True


class NanGradientAttention(nn.Module):
    def __init__(self, channels):
        super().__init__()

    def forward(self, x):
        return x + (x * 0).sqrt()


def read_column(rows, name):
    return [float(row[name]) for row in rows if row[name]]


def test_csv_logger_and_stock_callbacks_write_into_the_run_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = train_tiny_run(
        tmp_path / "run",
        *SGD_OVERRIDES,
        "logger=csv",
        "trainer.log_every_n_steps=3",
        format_callback_override("lr", f"{STOCK}.LearningRateMonitor", logging_interval="epoch"),
        format_callback_override("best", f"{STOCK}.ModelCheckpoint", monitor="class_loss", save_last=True),
    )
    log_directory, metrics = run.path / "csv/version_0", run.read_metrics()
    rows = list(csv.DictReader((log_directory / "metrics.csv").read_text().splitlines()))
    for name in ("box_loss", "val_threshold"):
        assert read_column(rows, name) == pytest.approx([row[name] for row in metrics])
    assert read_column(rows, "lr-SGD/weight") == pytest.approx([row["lr"] for row in metrics])
    assert [row["step"] for row in rows if row["box_loss_step"]] == ["2", "5", "8"]
    assert read_column(rows, "test_threshold") == pytest.approx([run.read_result()["test"]["threshold"]])
    assert "nominal_batch: 8" in (log_directory / "hparams.yaml").read_text()
    assert len(list(run.path.glob("checkpoints/*.ckpt"))) == 2
    assert list(tmp_path.iterdir()) == [run.path]


def test_callback_metrics_hold_the_losses_of_the_epoch_that_ends(tmp_path):
    with pytest.raises(InterruptedError) as error:
        train_tiny_run(tmp_path, format_callback_override("probe", f"{__name__}.LossProbe"))
    assert error.value.args[0] == pytest.approx(error.value.args[1])


def test_tensorboard_logger_and_profiler_write_into_the_run_directory(tmp_path):
    pytest.importorskip("tensorboard")
    train_tiny_run(tmp_path, "recipe.epochs=1", "logger=tensorboard", "trainer.profiler=simple")
    assert any(b"val_map50_95" in path.read_bytes() for path in tmp_path.glob("tensorboard/events.*"))
    assert "training_step" in (tmp_path / "fit-profile-rank0.txt").read_text()


def test_early_stopping_callback_stops_a_run_and_its_resume(tmp_path):
    callback = format_callback_override(
        "stop", f"{STOCK}.EarlyStopping", monitor="val_f1", patience=1, min_delta=1
    )
    train_until_epoch(tmp_path, 2, "recipe.epochs=5", callback)
    result = train_tiny_run(tmp_path, "recipe.epochs=5", callback).read_result()
    assert (result["status"], result["epochs"]) == ("finished", 2)


def test_callback_that_stops_before_the_first_validation_still_gets_a_result(tmp_path):
    callback = format_callback_override("stop", f"{__name__}.StopAtFirstBatch")
    result = train_tiny_run(tmp_path, callback, "trainer.check_val_every_n_epoch=2").read_result()
    assert (result["status"], result["epochs"], result["best_epoch"]) == ("finished", 1, 1)


def test_fast_dev_run_stores_no_result_or_checkpoint(tmp_path):
    fractions = []
    run = train_tiny_run(
        tmp_path,
        "trainer.fast_dev_run=2",
        "dataset.test_images=12",
        report_progress=lambda x, _: fractions.append(x),
    )
    assert fractions == [0.25, 0.5, 0.5]  # two batches, and the end of the first of two epochs
    assert run.read_result()["status"] == "interrupted"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.yaml", "result.json"]


def test_limit_train_batches_and_check_val_every_n_epoch_resume_exactly(tmp_path):
    overrides = [
        *SGD_OVERRIDES,
        "recipe.warmup_epochs=2",
        "recipe.warmup_min_batches=0",
        "trainer.limit_train_batches=2",
        "trainer.check_val_every_n_epoch=2",
    ]
    train_tiny_run(tmp_path / "uninterrupted", *overrides)
    train_until_epoch(tmp_path / "resumed", 1, *overrides)
    checkpoint = torch.load(tmp_path / "resumed/checkpoint.pt", weights_only=True)
    next_lr = checkpoint["optimizer_states"][0]["param_groups"][2]["lr"]
    assert next_lr == pytest.approx(0.0007 / 2)  # the second epoch's rate, after 2 of 4 warm-up batches
    assert len(read_metrics(tmp_path / "resumed")) == 1
    run = train_tiny_run(tmp_path / "resumed", *overrides)
    assert ["val_map50" in row for row in run.read_metrics()] == [False, True, True]
    assert_runs_identical(run.path, tmp_path / "uninterrupted")


def test_process_state_follows_the_config_of_each_run(tmp_path):
    probe = format_callback_override("probe", f"{__name__}.StateProbe")
    for flag in (True, False):
        overrides = ["trainer.deterministic=true", "trainer.detect_anomaly=true"] if flag else []
        with pytest.raises(InterruptedError) as interruption:
            train_tiny_run(tmp_path, probe, "trainer.strategy=ddp", *overrides)
        assert interruption.value.args[0] == [flag, flag, signal.SIG_DFL]


def test_detect_anomaly_names_the_operation_with_a_nan_gradient(tmp_path):
    overrides = [f"++model.attention._target_={__name__}.NanGradientAttention", "+model.attention.at=end"]
    with (
        pytest.raises(RuntimeError, match="returned nan values"),
        pytest.warns(UserWarning, match="Backward"),
    ):
        train_tiny_run(tmp_path, *overrides, "trainer.detect_anomaly=true")


@pytest.mark.parametrize("is_enabled", [True, False])
def test_cpu_kernels_setting_controls_dispatch(tmp_path, monkeypatch, is_enabled):
    calls = []
    monkeypatch.setattr(dispatch, "supports_batch_norm_act", lambda *arguments: calls.append(arguments))
    train_tiny_run(tmp_path, "trainer.fast_dev_run=true", f"trainer.cpu_kernels={is_enabled}")
    assert bool(calls) == is_enabled


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["trainer.strategy=fsdp"], "trainer.strategy=fsdp is not supported"),
        (["trainer.strategy=ddp_spawn", "trainer.devices=2"], "trainer.strategy=ddp_spawn is not supported"),
        (["++trainer.strategy={_target_:lightning.pytorch.strategies.DDPStrategy}"], "trainer.devices > 1"),
        (["trainer.sync_batchnorm=true", "trainer.devices=2"], "needs several CUDA GPUs"),
        (["trainer.profiler=simpel"], "profiler"),
        (["+logger._target_=pathlib.Path"], "not a Lightning Logger"),
        ([format_callback_override("a", "pathlib.Path")], "not a Lightning Callback"),
        ([format_callback_override("a", f"{STOCK}.EarlyStopping")], "callbacks.a cannot be built"),
        ([format_callback_override("a", f"{STOCK}.LearningRateMonitor")], "needs a Lightning logger"),
    ],
)
def test_validation_rejects_unusable_trainer_settings(overrides, message):
    with pytest.raises(InputError, match=message):
        validate_trainer_config(compose_tiny_config(*overrides), "cpu")


def test_validation_needs_no_device_and_has_no_side_effects(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    overrides = ["trainer=ddp", "trainer.sync_batchnorm=true", "trainer.deterministic=true", "logger=csv"]
    validate_trainer_config(compose_tiny_config(*overrides), "cuda")
    assert not list(tmp_path.iterdir()) and not torch.are_deterministic_algorithms_enabled()
