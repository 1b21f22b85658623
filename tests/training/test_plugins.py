import pickle
from types import SimpleNamespace

import pytest
import torch
from timm.layers import BatchNormAct2d
from torch import nn

from pomona.training.plugins import AtomicCheckpointIO, DetectorSyncBatchNorm


class ShiftedNorm(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x) + 1


def test_sync_batchnorm_conversion_preserves_outputs_and_state_dict_keys():
    detector = nn.Sequential(nn.BatchNorm2d(3), ShiftedNorm(3), BatchNormAct2d(3, act_layer=nn.SiLU))
    images = torch.randn(2, 3, 4, 4)
    expected, keys = detector(images), list(detector.state_dict())
    DetectorSyncBatchNorm().apply(SimpleNamespace(detector=detector))
    assert [isinstance(layer, nn.SyncBatchNorm) for layer in detector] == [True, False, True]
    assert list(detector.state_dict()) == keys
    torch.testing.assert_close(detector(images), expected)


def test_background_write_is_a_snapshot_and_precedes_on_saved(tmp_path):
    checkpoint_io, path, weight, loaded = AtomicCheckpointIO(), tmp_path / "a.pt", torch.zeros(2), []
    options = {"on_saved": lambda: loaded.append(checkpoint_io.load_checkpoint(path))}
    checkpoint_io.save_checkpoint({"weight": weight}, path, options)
    weight += 1
    checkpoint_io.teardown()
    assert loaded[0]["weight"].tolist() == [0, 0]


def test_teardown_raises_the_error_of_a_background_write(tmp_path):
    (tmp_path / "file").touch()
    checkpoint_io = AtomicCheckpointIO()
    checkpoint_io.save_checkpoint({}, tmp_path / "file/a.pt", {"on_saved": pytest.fail})
    with pytest.raises(OSError, match="file"):
        checkpoint_io.teardown()


def test_checkpoint_with_arbitrary_objects_is_not_loaded(tmp_path):
    torch.save({"object": SimpleNamespace()}, tmp_path / "a.pt")
    with pytest.raises(pickle.UnpicklingError):
        AtomicCheckpointIO().load_checkpoint(tmp_path / "a.pt")
