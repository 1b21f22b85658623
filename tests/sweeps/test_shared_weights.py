import pytest

from pomona.config.compose import compose_config
from pomona.config.instantiate import build_detector, resolve_model_identity
from pomona.errors import InputError
from pomona.sweeps import shared_weights
from pomona.sweeps.sweeper import plan_sweep
from tests.models.yolov8_files import build_yolov8n, save_checkpoint


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return save_checkpoint(
        tmp_path_factory.mktemp("weights") / "yolov8n.pt", {"model": build_yolov8n().half()}
    )


@pytest.fixture
def in_process_comparison(monkeypatch):
    monkeypatch.setattr(shared_weights, "_compare_in_subprocess", shared_weights.compare_models)


def expand_sweep(*overrides):
    return plan_sweep(overrides).arms


def list_selected_modules(*overrides):
    return [arm.config.model.weights_parts for arm in expand_sweep(*overrides)]


def test_arms_load_the_same_modules_and_record_them_as_an_override(weights):
    arms = expand_sweep(f"model.weights={weights}", "model/neck=pan,repgfpn")
    first, second = (build_detector(arm.config, 1).pretrained_info for arm in arms)
    assert first["loaded"] == second["loaded"]
    assert "backbone" in first["loaded"]
    assert "neck" in first["not_loaded"]
    assert all(compose_config(list(map(str, arm.overrides))) == arm.config for arm in arms)
    assert resolve_model_identity(arms[0].config) != resolve_model_identity(
        compose_config([f"model.weights={weights}"])
    )


@pytest.mark.usefixtures("in_process_comparison")
class TestSelection:
    def test_baseline_skips_only_the_modules_that_an_arm_replaces(self, weights):
        baseline, _ = expand_sweep(f"model.weights={weights}", "model/conv=plain,odconv")
        skipped = build_detector(baseline.config, 80).pretrained_info["not_loaded"]
        assert skipped
        assert all(name.endswith("down") for name in skipped)

    @pytest.mark.parametrize("change", ["loss=ciou,siou", "model/attention=none,ema", "seed=0,1"])
    def test_no_selection_is_made_when_all_modules_are_shared(self, weights, change):
        assert not any(list_selected_modules(f"model.weights={weights}", change))

    def test_explicit_selection_is_kept(self, weights):
        overrides = f"model.weights={weights}", "model/neck=pan,repgfpn", "model.weights_parts=[all]"
        assert list_selected_modules(*overrides) == [["all"], ["all"]]

    def test_arm_without_weights_gets_no_selection(self, weights):
        weights_sweep = f"model.weights=null,{weights}"
        assert list_selected_modules(weights_sweep, "model.weights_parts=[neck]") == [None, ["neck"]]
        assert list(map(bool, list_selected_modules(weights_sweep, "model/neck=pan,repgfpn"))) == [
            False,
            False,
            True,
            True,
        ]

    def test_arms_without_shared_modules_are_rejected(self, weights):
        with pytest.raises(InputError, match="share no module"):
            expand_sweep(f"model.weights={weights}", "model=yolov8,yolov7_tiny")
