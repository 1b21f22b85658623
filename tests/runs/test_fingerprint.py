import ast
import hashlib
import importlib
import sys

import pytest

from pomona.errors import InputError
from pomona.runs.fingerprint import collect_identity, compute_fingerprint, find_sources, normalize_ast


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    """A function that writes a file to a directory on `sys.path`."""
    monkeypatch.syspath_prepend(tmp_path)

    def write_file(name, code):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(code)
        importlib.invalidate_caches()

    return write_file


def fingerprint_settings(settings, data_digest="0"):
    return compute_fingerprint(collect_identity(settings, data_digest, find_sources(settings)))


def test_fingerprint_depends_on_settings_and_data():
    expected = fingerprint_settings({"lr": 1, "epochs": 2})
    assert fingerprint_settings({"epochs": 2, "lr": 1.0}) == expected
    assert fingerprint_settings({"lr": 1.5, "epochs": 2}) != expected
    assert fingerprint_settings({"lr": 1, "epochs": 2}, data_digest="1") != expected


def test_default_insertion_points_equal_explicit_ones():
    unset, explicit, different = (
        fingerprint_settings({"block": {"default_at": ["stage4", "stage3"], "at": at}})
        for at in (None, ["stage3", "stage4"], ["stage3"])
    )
    assert unset == explicit != different


def test_imported_user_code_counts_without_comments_and_formatting(write_module):
    write_module("user_loss.py", "from user_helper import loss")

    def fingerprint_helper(code):
        write_module("user_helper.py", code)
        return fingerprint_settings({"loss": {"_target_": "user_loss.loss"}})

    expected = fingerprint_helper("def loss(): return 1")
    assert fingerprint_helper('# comment\ndef loss():\n    """Docstring."""\n    return (1)\n') == expected
    assert fingerprint_helper("def loss(): return 2") != expected
    with pytest.raises(InputError, match=r"user_helper\.py, line 1"):
        fingerprint_helper("def loss(")


def test_relative_imports_are_followed_without_importing(write_module):
    write_module("user_package/__init__.py", "")
    write_module("user_package/block.py", "import numpy\nfrom .layers import Conv")
    write_module("user_package/layers.py", "import json")
    write_module("user_package/unused.py", "")
    sources = find_sources({"_target_": "user_package.block.Block"})
    assert sources.keys() == {"user_package", "user_package.block", "user_package.layers"}
    assert "user_package" not in sys.modules


def test_only_models_losses_and_ops_of_pomona_are_followed(write_module):
    imports = "pomona.models.layers.conv, pomona.losses.base, pomona.ops.dispatch, pomona.training.callbacks"
    write_module("user_block.py", f"import {imports}")
    modules = find_sources({"_target_": "user_block.Block"}).keys() - {"user_block"}
    assert {module.split(".")[1] for module in modules} == {"models", "losses", "ops"}


def test_libraries_are_not_followed_from_callbacks(write_module):
    write_module("user_callback.py", "import lightning.pytorch, torchmetrics, scipy")
    targets = ["lightning.pytorch.callbacks.Timer", "torch.nn.SiLU", "user_callback.Callback"]
    settings = {"callbacks": {target: {"_target_": target} for target in targets}}
    assert find_sources(settings).keys() == {"user_callback"}


def test_normalized_ast_matches_recorded_digest():
    """The digest is equal under Python 3.12 to 3.15, whose `ast.dump` outputs differ."""
    code = b"import a\ndef f(x, *, y=None):\n    return f'{x[\"a\"]:>{y}} {y!r}', [], 0, ''\nclass A: pass\n"
    normalized = normalize_ast(ast.parse(code))
    assert hashlib.sha256(normalized.encode()).hexdigest()[:12] == "02476fcf79db"


USED_CODE = """
from torch import nn
def scale(x): return 2 * x
class Gate(nn.Module):
    def forward(self, x): return scale(x)
"""


def fingerprint_gate(write_module, code):
    write_module("user_gate.py", code)
    return fingerprint_settings({"attention": {"_target_": "user_gate.Gate", "kind": "Named"}})


@pytest.mark.parametrize(
    "addition",
    [
        "class Other(nn.Module):\n    size = 3\n    def forward(self): return helper(1)\ndef helper(x): ...",
        "import math, timm\nclass Other(Gate):\n    @staticmethod\n    def get(): return vars(math), timm",
        "if __name__ == '__main__':\n    print(Gate())",
    ],
)
def test_unused_definitions_do_not_count(write_module, addition):
    assert fingerprint_gate(write_module, USED_CODE + addition) == fingerprint_gate(write_module, USED_CODE)


@pytest.mark.parametrize(
    "template",
    [
        "def scale(x): return VALUE * x",
        "class Named: size = VALUE",
        "def other(): return VALUE\nGate.factor = other()",
        "def other(): return VALUE\nGate.factor = globals()['oth' + 'er']()",
        "import user_gate\ndef other(): return VALUE\nGate.factor = getattr(user_gate, 'oth' + 'er')()",
        "@Gate.register\nclass Other: size = VALUE",
        "class Other:\n    Gate.factor = VALUE",
        "def other(x=setattr(Gate, 'factor', VALUE)): ...",
        "class Other(Gate): size = VALUE\nGate.kinds = Gate.__subclasses__()",
        "def __getattr__(name): return VALUE",
    ],
)
def test_definitions_that_can_affect_the_run_count(write_module, template):
    first, second = (fingerprint_gate(write_module, USED_CODE + template.replace("VALUE", v)) for v in "34")
    assert first != second


def test_versions_count_for_the_libraries_in_use(write_module):
    def list_libraries(settings):
        identity = collect_identity(settings, "0", find_sources(settings))
        return {key.removesuffix(" version") for key in identity if key.endswith(" version")}

    write_module("user_filter.py", "import scipy.ndimage\nblur = scipy.ndimage.gaussian_filter")
    base = list_libraries({})
    assert {"torch", "numpy", "opencv-python-headless"} < base
    assert list_libraries({"extra_order": ["Blur"]}) - base == {"albumentations", "albucore"}
    assert list_libraries({"_target_": "user_filter.blur"}) - base == {"scipy"}
    assert "timm" in list_libraries({"_target_": "pomona.models.backbones.timm_backbone.TimmBackbone"})
    assert "timm" not in list_libraries({"_target_": "pomona.models.detector.ComposedDetector"})
