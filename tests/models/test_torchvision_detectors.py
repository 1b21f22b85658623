import pytest
import timm
import torch

from pomona.errors import InputError
from pomona.models.backbones.timm_backbone import create_pretrained_classifier
from pomona.models.builder import ModelBuilder
from pomona.models.detector import select_detections
from pomona.models.torchvision_detectors import SSD, FasterRCNN
from tests.models.helpers import create_noise, create_targets

IMAGES, TARGETS = create_noise(2, 3, 32, 64), create_targets((1, 0, 4, 6, 30, 28))


@pytest.fixture(scope="module")
def rcnn():
    return FasterRCNN(ModelBuilder(), class_count=1, regions=8, nominal_batch=16)


@pytest.fixture
def classifiers(monkeypatch):
    """The models that timm has created, with random weights instead of downloaded ones."""
    created, create_model = [], timm.create_model

    def create_untrained_model(name, pretrained):
        options = {"mlp_ratio": 0.01} if name.startswith("vgg") else {}
        created.append(create_model(name, **options))
        return created[-1]

    monkeypatch.setattr(timm, "create_model", create_untrained_model)
    return created


def test_loss_is_normalized_by_the_nominal_batch(rcnn):
    loss = rcnn.train().compute_loss(IMAGES, TARGETS)
    torch.testing.assert_close(loss.total, sum(loss.terms.values()) * 2 / 16)


def test_loss_terms_are_weighted_by_the_local_fraction_of_the_global_batch(rcnn):
    torch.manual_seed(0)
    single_rank = rcnn.train().compute_loss(IMAGES, TARGETS)
    torch.manual_seed(0)
    shard = rcnn.compute_loss(IMAGES, TARGETS._replace(global_batch_size=5))
    torch.testing.assert_close(shard.total, single_rank.total)
    torch.testing.assert_close(shard.terms, {name: term * 2 / 5 for name, term in single_rank.terms.items()})


@torch.no_grad()
def test_validation_loss_preserves_eval_mode_and_norm_statistics(rcnn):
    norm = rcnn.eval().network.backbone.body.bn1
    running_mean = norm.running_mean.clone()
    assert rcnn.compute_loss(IMAGES, TARGETS).terms["box_reg"] > 0
    assert torch.equal(norm.running_mean, running_mean)
    assert not any(module.training for module in rcnn.modules())


@torch.no_grad()
def test_detect_under_autocast_keeps_the_image_size_and_float32_boxes(rcnn):
    observed = []
    hook = rcnn.network.rpn.anchor_generator.register_forward_hook(
        lambda _, inputs, anchors: observed.append((inputs[0].tensors.shape, anchors[0].dtype))
    )
    with torch.autocast("cpu", torch.bfloat16):
        (detections,) = rcnn.eval().detect(IMAGES[:1], max_detections=3)
    hook.remove()
    assert observed == [((1, 3, 32, 64), torch.float32)]
    assert detections.shape == (3, 6) and detections.dtype == torch.float32 and not detections[:, 5].any()


def test_faster_rcnn_loads_a_pretrained_classifier(classifiers):
    body = FasterRCNN(ModelBuilder(), 1, pretrained=True).network.backbone.body
    assert torch.equal(body.layer4[2].conv3.weight, classifiers[0].layer4[2].conv3.weight)
    assert body.layer2[0].conv1.weight.requires_grad and not body.layer1[0].conv1.weight.requires_grad


def test_ssd_loads_a_pretrained_classifier(classifiers):
    backbone = SSD(ModelBuilder(), 1, pretrained=True).network.backbone
    assert torch.equal(backbone.features[0].weight, classifiers[0].features[0].weight)
    assert torch.equal(backbone.extra[0][5].weight, classifiers[0].features[28].weight)
    assert backbone.features[5].weight.requires_grad and not backbone.features[2].weight.requires_grad


def test_classifier_of_another_architecture_is_rejected(classifiers):
    with pytest.raises(InputError, match="must name weights of resnet50"):
        create_pretrained_classifier(ModelBuilder(), "resnet10t", "resnet50.a1_in1k")


def test_pretrained_faster_rcnn_structure_is_independent_of_load_pretrained(classifiers):
    loaded, unloaded = (
        FasterRCNN(ModelBuilder(load_pretrained=flag), 1, pretrained=True) for flag in (True, False)
    )
    assert loaded.state_dict().keys() == unloaded.state_dict().keys()
    assert loaded.network.transform.image_mean == unloaded.network.transform.image_mean


@pytest.mark.slow
@pytest.mark.parametrize("detector_type", [FasterRCNN, SSD])
@torch.no_grad()
def test_candidates_reproduce_torchvision_detections(detector_type):
    torch.manual_seed(0)
    detector, image = detector_type(ModelBuilder(), class_count=2).eval(), create_noise(1, 3, 300, 300)
    if detector_type is FasterRCNN:  # so that untrained features stay small, and scores differ
        for module in detector.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.weight.fill_(0.5)
    (boxes,), (scores,) = detector.compute_candidates(image, 50)
    torch.testing.assert_close(
        select_detections(boxes[None], scores[None], detector.nms_iou, 50)[0],
        detector.detect(image, 50)[0],
        atol=1e-3,
        rtol=0,
    )
