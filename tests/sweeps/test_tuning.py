"""hydra/sweeper=optuna. The launcher of the quick tests writes scores from a formula instead of training."""

import math
import shlex
import sys

import pytest
from hydra.core.config_store import ConfigStore

import pomona
from pomona.cli.main import main
from pomona.config.compose import ConfigComposer
from pomona.config.overrides import Override
from pomona.errors import InputError
from pomona.launchers import local, process
from pomona.runs.cleanup import plan_cleanup
from pomona.runs.tuning_directory import find_tunings
from pomona.sweeps.search_space import SearchSpace
from pomona.sweeps.sweeper import plan_sweep
from tests.tiny import TINY_OVERRIDES, run_train_command

LEARNING_RATE = "recipe.lr=tag(log,interval(0.0001,0.1))"
TUNING = ["hydra/sweeper=optuna", *TINY_OVERRIDES]
TPE = {"_target_": "optuna.samplers.TPESampler", "n_startup_trials": 8}
STOCK_CONFIG = """# @package _global_
defaults:
  - override /hydra/sweeper: optuna
  - override /hydra/sweeper/sampler: tpe
hydra:
  sweeper:
    _target_: hydra_plugins.hydra_optuna_sweeper.optuna_sweeper.OptunaSweeper
    storage: null
    study_name: search
    direction: maximize
    n_trials: 3
    sampler: {seed: 123}
    params:
      recipe.lr: interval(0.001, 0.002)
"""


def compute_score(learning_rate):
    """The maximum is at 0.003."""
    return 0.8 - 0.1 * abs(math.log10(learning_rate / 0.003))


def create_space(*overrides):
    return SearchSpace(ConfigComposer(), list(map(Override.parse, overrides)))


@pytest.fixture
def trained_runs(monkeypatch):
    """The runs that were launched. Test ranks them in reverse; GIoU diverges, and DIoU crashes."""
    runs = []

    def train_batch(plan, batch, *_):
        plan.write_sweep_directory()
        for run in batch:
            runs.append(run)
            score = compute_score(run.config.recipe.lr)
            if {"loss=giou", "loss=diou"} & {*run.overrides}:
                run.write_status("failed", error="Stopped.", diverged="loss=giou" in run.overrides)
            else:
                run.write_status("finished", val={"map50_95": score}, test={"map50_95": 0.999 - score / 1e4})

    monkeypatch.setattr(local, "_train_look", train_batch)
    monkeypatch.setattr(process, "start_fork_server", lambda *_: None)
    monkeypatch.setattr("pomona.runs.run_directory.RunDirectory.find_incomplete_file", lambda _: None)
    return runs


def run_tuning(output_directory, trial_count, *overrides):
    settings = [f"n_trials={trial_count}", "n_jobs=2", "sampler.n_startup_trials=2"]
    settings = [f"hydra.sweeper.{setting}" for setting in settings]
    return main(["train", *TUNING, *settings, *overrides, f"output={output_directory}"])


def read_points(output_directory):
    [tuning] = find_tunings(output_directory)
    return [trial.record.differences for trial in tuning.read_trials()]


def test_tuning_extends_repeatably_and_shows_only_val(trained_runs, tmp_path, capsys):
    assert run_tuning(tmp_path / "whole", 4, LEARNING_RATE) == 0
    for trial_count in (3, 4, 1):
        assert run_tuning(tmp_path / "parts", trial_count, LEARNING_RATE) == 0
    assert read_points(tmp_path / "parts") == read_points(tmp_path / "whole")
    assert len(trained_runs) == 4 + 4

    best = max(trained_runs, key=lambda run: compute_score(run.config.recipe.lr))
    output = capsys.readouterr().out
    overrides = shlex.split(output.splitlines()[-1])
    assert overrides == [f"recipe.lr={best.config.recipe.lr}"]
    assert plan_sweep([*TINY_OVERRIDES, *overrides, f"output={tmp_path}"]).runs[0].key == best.key

    assert main(["list", str(tmp_path / "parts")]) == 0
    listing = capsys.readouterr().out
    assert "trial 3 (recipe.lr=" in listing and "99.9" not in output + listing
    assert plan_cleanup(tmp_path / "parts").removable == []
    assert not list(tmp_path.rglob("report.*"))
    assert pomona.read_sweep(find_tunings(tmp_path / "parts")[0].path).best_overrides == overrides


def test_diverged_trial_is_a_result(trained_runs, tmp_path):
    assert run_tuning(tmp_path / "diverged", 9, "loss=ciou,giou", "seed=0,1") == 0
    [tuning] = find_tunings(tmp_path / "diverged")
    assert [trial.status for trial in tuning.rank_trials()] == ["finished", "diverged"]
    assert len(trained_runs) == 2 * 2


@pytest.mark.slow
def test_crash_stops_the_tuning_unless_the_failure_rate_allows_it(trained_runs, tmp_path):
    space = "loss=choice(ciou,diou)", "recipe.lr=choice(0.001,0.002)"
    assert run_tuning(tmp_path / "crashed", 4, *space) == 1
    assert run_tuning(tmp_path / "crashed", 4, *space, "hydra.sweeper.max_failure_rate=1") == 0
    [tuning] = find_tunings(tmp_path / "crashed")
    assert [trial.status for trial in tuning.rank_trials()] == ["finished"] * 2 + ["failed"] * 2


def test_sampler_converges_to_the_maximum():
    space, ended = create_space(LEARNING_RATE), []
    for _ in range(30):
        point = space.sample_point(TPE, ended, [])
        ended.append((point, compute_score(float(point["recipe.lr"]))))
    scores = [score for _, score in ended]
    assert sum(scores[-8:]) > sum(scores[:8]) and max(scores) > 0.79
    assert space.sample_point(TPE | {"seed": 1}, [], []) != ended[0][0]


def test_discrete_space_follows_hydra_and_repeats_no_point():
    space, points = create_space("recipe.batch_size=range(4,16,4)", "recipe.epochs=int(interval(1,2))"), []
    for _ in range(space.point_count):
        points.append(space.sample_point(TPE, [], points))
    pairs = sorted(tuple(map(int, point.values())) for point in points)
    assert pairs == [(size, epochs) for size in (4, 8, 12) for epochs in (1, 2)]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("", "nothing to tune"),
        ("recipe.lr=interval(2,1)", "the lower one first"),
        ("recipe.lr=tag(log,interval(0,1))", "above 0"),
        ("recipe.momentum=interval(0.5,1)", "recipe.momentum=1.0 is invalid"),
        ("dataset.seed=0,1", "same val images"),
        (f"{LEARNING_RATE} dataset.folds=3", "test images of the other folds"),
        (f"{LEARNING_RATE} hydra.sweeper.direction=minimize", "must be maximize"),
        (f"{LEARNING_RATE} sweep=apple_ablation", "tunes one configuration"),
    ],
)
def test_invalid_tuning_is_rejected_before_training(overrides, message):
    with pytest.raises(InputError, match=message):
        plan_sweep([*TUNING, *overrides.split()])


def test_missing_optuna_gives_an_install_hint(monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(InputError, match="pip install optuna"):
        plan_sweep([*TUNING, LEARNING_RATE])


def test_config_for_the_stock_plugin_is_accepted(tmp_path):
    ConfigStore.instance().store("optuna", {"defaults": [{"sampler": "tpe"}]}, "hydra/sweeper")
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "search.yaml").write_text(STOCK_CONFIG)
    plan = plan_sweep(["experiment=search"], [tmp_path])
    assert (plan.definition.name, plan.config.n_trials, plan.config.sampler["seed"]) == ("search", 3, 123)
    assert 0.001 <= plan.arms[0].config.recipe.lr <= 0.002


@pytest.mark.slow
def test_best_trial_is_reused_by_a_sweep_whose_report_names_the_tuning(tmp_path):
    common = [*TINY_OVERRIDES, "trainer.precision=32", f"output={tmp_path}"]
    space = ["hydra/sweeper=optuna", LEARNING_RATE, "hydra.sweeper.n_trials=2", "hydra.sweeper.n_jobs=1"]
    tuning = pomona.train([*common, *space])
    assert list(tuning.to_dataframe().status) == ["finished"] * 2
    process = run_train_command("-m", *common, f"{tuning.best_overrides[0]},0.003")
    assert process.returncode == 0 and "skipped: 1 of 2 runs" in process.stderr, process.stderr
    report = pomona.read_sweep(next(tmp_path.glob("sweeps/*"))).report
    assert any("tuned in 2 trials, and the baseline was not" in note for note in report["notes"])
    assert "Optuna (Akiba et al., 2019)" in report["methods"]
