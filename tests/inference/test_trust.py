import re
import shutil

import pytest

from pomona import load
from pomona.errors import InputError
from pomona.inference.torch_engine import load_trained_model
from pomona.inference.trust import TrustPolicy
from pomona.runs.run_directory import RunDirectory
from tests.inference.helpers import USER_CONFIG, run_cli, update_model_config
from tests.tiny import REPOSITORY_ROOT


@pytest.mark.parametrize(
    "node",
    [
        {"_target_": "os.getcwd"},
        {"_target_": "pomona.models.detector.torch.load"},
        {"_target_": "pomona.models.detector.copy"},
        {"_target_": "pomona.losses.box.torch"},  # migrated to a current module before the check
        {"_target_": "slim_modules.nn.Identity"},
        {"_target_": "${oc.env:HOME}"},
        {"_target_": "slim_modules.Neck", "more": [{"_target_": "builtins.print"}]},
        {"_target_": "slim_modules.Neck", "more": "${oc.create:{_target_:builtins.print}}"},
        {"_target_": "pomona.models.backbones.timm_backbone.TimmBackbone", "checkpoint_path": "x.pt"},
        {"_target_": "pomona.models.backbones.timm_features.TimmBackbone", "checkpoint_path": "x.pt"},
    ],
)
def test_untrusted_target_requires_trust_code(run_copy, node):
    update_model_config(run_copy, neck=node)
    with pytest.raises(InputError, match="--trust-code"):
        load_trained_model(run_copy, TrustPolicy([USER_CONFIG]))


def test_all_builtin_targets_are_trusted(tmp_path):
    paths = [
        path for group in ("model", "loss") for path in (REPOSITORY_ROOT / "conf" / group).rglob("*.yaml")
    ]
    targets = {target for path in paths for target in re.findall(r"_target_: ([\w.]+)", path.read_text())}
    assert len(targets) > 40
    TrustPolicy().validate_targets(tmp_path, [{"_target_": target} for target in targets])


def test_stored_code_is_imported_only_with_trust_code(run_copy, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)  # restores sys.path after the test
    (run_copy / "code").mkdir(exist_ok=True)
    shutil.copy(USER_CONFIG / "slim_modules.py", run_copy / "code/stored_modules.py")
    update_model_config(run_copy, neck={"_target_": "stored_modules.Neck"})
    with pytest.raises(InputError, match=r"stored_modules\.Neck"):
        load(run_copy, config_dirs=[USER_CONFIG])
    model = load_trained_model(run_copy, TrustPolicy([USER_CONFIG], trust_code=True))
    assert type(model.detector.neck).__module__ == "stored_modules"


def test_cached_conversion_does_not_bypass_trust(run_path, predictor):
    with pytest.raises(InputError, match="--config-dir"):
        load(run_path)


def test_stored_callbacks_logger_and_trainer_are_never_instantiated(run_copy, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    node = {"_target_": "os.mkdir", "path": str(marker := tmp_path / "instantiated")}
    config = (run := RunDirectory(run_copy)).read_config()
    run.write_config(config | {"callbacks": {"a": node}, "logger": node, "trainer": {"profiler": node}})
    assert run_cli("eval", run_copy) == run_cli("eval", run_copy, "--trust-code") == 0
    assert not marker.exists()
