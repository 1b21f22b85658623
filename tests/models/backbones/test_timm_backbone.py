import pytest
import timm
import torch

from pomona.errors import InputError
from pomona.models.backbones.timm_backbone import TimmBackbone
from pomona.models.builder import ModelBuilder
from tests.models.helpers import create_detector, create_noise


@pytest.mark.parametrize("levels", [(3, 4, 5), (2, 3, 4)])
@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "mobilenetv4_conv_small.e2400_r224_in1k"])
def test_outputs_match_the_declared_levels_and_every_parameter_has_a_gradient(name, levels):
    backbone = TimmBackbone(ModelBuilder(levels=levels), name)
    features = backbone(create_noise(2, 3, 32, 64))
    assert [spec.stride for spec in backbone.outputs] == [2**level for level in levels]
    assert [x.shape[1:] for x in features] == [
        (channels, 32 // stride, 64 // stride) for channels, stride in backbone.outputs
    ]
    sum(x.sum() for x in features).backward()
    assert all(parameter.grad is not None for parameter in backbone.parameters())


def test_nhwc_outputs_are_permuted_to_nchw():
    backbone = TimmBackbone(
        ModelBuilder(levels=(2, 3, 4)), "swin_tiny_patch4_window7_224", img_size=64, embed_dim=12
    )
    features = backbone(create_noise(1, 3, 64, 64))
    assert [x.shape[1:] for x in features] == [(12, 16, 16), (24, 8, 8), (48, 4, 4)]


def test_model_with_a_5d_weight_converts_to_channels_last():
    detector = create_detector("model/backbone=timm model.backbone.name=lambda_resnet26t")
    assert {4, 5} <= {parameter.ndim for parameter in detector.parameters()}
    kernel = detector.neck.fine_down.conv.weight
    assert kernel.is_contiguous(memory_format=torch.channels_last) and not kernel.is_contiguous()


def test_pretrained_backbone_applies_its_input_normalization(tmp_path):
    classifier, images = timm.create_model("resnet10t").eval(), create_noise(1, 3, 32, 32)
    torch.save(classifier.state_dict(), tmp_path / "weights.pt")
    overlay = {"file": str(tmp_path / "weights.pt"), "mean": (0.5, 0.4, 0.3), "std": (0.1, 0.2, 0.4)}
    backbone = TimmBackbone(
        ModelBuilder(), "resnet10t", pretrained=True, pretrained_cfg_overlay=overlay
    ).eval()
    mean, std = (torch.tensor(overlay[key]).view(3, 1, 1) for key in ("mean", "std"))
    torch.testing.assert_close(backbone(images)[-1], classifier.forward_features((images - mean) / std))


@pytest.mark.parametrize(
    ("name", "message"),
    [("resnet18x", "Did you mean resnet18"), ("resnet18.nope", "nope"), ("test_vit", "has no level 3")],
)
def test_invalid_model_name_raises_input_error(name, message):
    with pytest.raises(InputError, match=message):
        TimmBackbone(ModelBuilder(), name)


def test_unsupported_option_raises_input_error_unless_null():
    with pytest.raises(InputError, match=r"Set model\.backbone\.drop_path_rate=null"):
        TimmBackbone(ModelBuilder(), "ghostnet_050", drop_path_rate=0.25)
    assert len(TimmBackbone(ModelBuilder(), "ghostnet_050", drop_path_rate=None).outputs) == 3
