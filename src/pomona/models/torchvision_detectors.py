"""torchvision's Faster R-CNN and SSD behind the `Detector` interface."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models import detection
from torchvision.models.detection._utils import SSDMatcher
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import FrozenBatchNorm2d, clip_boxes_to_image, nms, poolers, roi_align

from pomona.boxes import NMS_MIN_SCORE, compute_box_sizes
from pomona.data.batching import Targets
from pomona.losses.base import LossOutput
from pomona.losses.sharing import all_reduce_count, get_global_batch_size
from pomona.models.adapter import (
    force_float32_outputs,
    reject_unused_arguments,
    split_targets,
    sum_mean_terms,
)
from pomona.models.backbones.timm_backbone import create_pretrained_classifier, get_weights_source
from pomona.models.builder import ModelBuilder
from pomona.models.detector import Detector

ROI_LEVELS = range(2, 6)  # the pyramid levels from which Faster R-CNN pools regions
# torchvision's SSD default leaves pixels between -128 and 128, which suits only weights converted from Caffe.
IMAGENET_NORMALIZATION = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
SSD_CANDIDATES_PER_DETECTION = 4  # per class, before NMS


class TorchvisionDetector(Detector):
    """Adapts torchvision's conventions: class 0 is the background, and losses are means over the batch.

    Args:
        nominal_batch: The images per optimizer step, or None for one step per batch.
        components: Configured components, which are rejected because they would have no effect.
    """

    stride = 1  # torchvision pads or resizes the input
    supports_dynamic_batch = False
    network: Any

    def __init__(self, builder: ModelBuilder, nominal_batch: int | None, components: dict[str, Any]) -> None:
        super().__init__()
        levels = ["levels"] if tuple(builder.levels) != tuple(ModelBuilder.levels) else []
        reason = f"{type(self).__name__} has a fixed backbone, levels, head and loss"
        reject_unused_arguments([*components, *levels], reason)
        self.nominal_batch = nominal_batch

    @abstractmethod
    def set_max_detections(self, max_detections: int) -> None:
        """Limit the network's output to `max_detections` per image."""

    def forward(self, images: Tensor, targets: list[dict[str, Tensor]] | None = None) -> Any:
        return self.network(list(images), targets)

    def compute_loss(self, images: Tensor, targets: Targets) -> LossOutput:
        by_image = split_targets(targets, len(images))
        # torchvision returns losses only in training mode, but validation must not update BatchNorm.
        for module in self.network.modules():
            module.training = self.training or not isinstance(module, nn.BatchNorm2d)
        try:
            losses = self(images, [{"boxes": boxes, "labels": labels + 1} for boxes, labels in by_image])
        finally:
            self.network.train(self.training)
        rank_weight = self.compute_rank_weight(len(images), targets)
        terms = {name.removeprefix("loss_"): value * rank_weight for name, value in losses.items()}
        return sum_mean_terms(terms, len(images), targets, self.nominal_batch)

    def compute_rank_weight(self, image_count: int, targets: Targets) -> float | Tensor:
        """Return this rank's share of the count by which the last loss was divided: here, of the images."""
        return image_count / get_global_batch_size(image_count, targets)

    def detect(self, images: Tensor, max_detections: int) -> list[Tensor]:
        self.set_max_detections(max_detections)
        results = self(images)
        return [torch.column_stack([item["boxes"], item["scores"], item["labels"] - 1]) for item in results]

    def get_layer_aliases(self) -> dict[str, list[nn.Module]]:
        backbone = self.network.backbone
        return {"backbone": [backbone]} | ({"neck": [backbone.fpn]} if hasattr(backbone, "fpn") else {})


class FasterRCNN(TorchvisionDetector):
    """Faster R-CNN (Ren et al. 2015) on a ResNet-50 FPN, trained on `regions` sampled regions per image.

    A `pretrained` backbone has a frozen stem, first stage and BatchNorm, as in torchvision.
    """

    def __init__(
        self,
        builder: ModelBuilder,
        class_count: int,
        pretrained: bool | str = False,
        regions: int = 512,
        nominal_batch: int | None = 64,
        **components: Any,
    ) -> None:
        super().__init__(builder, nominal_batch, components)
        norm_layer, trainable_layers = (FrozenBatchNorm2d, 3) if pretrained else (nn.BatchNorm2d, 5)
        backbone = detection.backbone_utils.resnet_fpn_backbone(
            backbone_name="resnet50", weights=None, norm_layer=norm_layer, trainable_layers=trainable_layers
        )
        self.network = detection.FasterRCNN(
            backbone, class_count + 1, box_score_thresh=NMS_MIN_SCORE, box_batch_size_per_image=regions
        )
        force_float32_outputs(backbone, self.network.rpn.head, self.network.roi_heads.box_predictor)
        self.nms_iou = self.network.roi_heads.nms_thresh
        if pretrained:
            classifier = create_pretrained_classifier(builder, pretrained, "resnet50.a1_in1k")
            classifier.reset_classifier(0)
            backbone.body.load_state_dict(classifier.state_dict())
            builder.mark_pretrained(get_weights_source(classifier), backbone.body)
            transform, timm_config = self.network.transform, classifier.pretrained_cfg
            transform.image_mean, transform.image_std = timm_config["mean"], timm_config["std"]

    def set_max_detections(self, max_detections: int) -> None:
        self.network.roi_heads.detections_per_img = max_detections

    def forward(self, images: Tensor, targets: list[dict[str, Tensor]] | None = None) -> Any:
        transform = self.network.transform  # limits equal to the input size disable resizing
        transform.min_size, transform.max_size = (min(images.shape[2:]),), max(images.shape[2:])
        return super().forward(images, targets)

    def compute_candidates(self, image: Tensor, max_detections: int) -> tuple[Tensor, Tensor]:
        """Return one box per region and class, with a score of 0 for the other classes."""
        transform, heads, (height, width) = self.network.transform, self.network.roi_heads, image.shape[2:]
        padded = transform.batch_images([transform.normalize(image[0])])
        features = list(self.network.backbone(padded).values())
        regions, is_valid = _propose_regions(self.network.rpn, ImageList(padded, [(height, width)]), features)
        pooled = _pool_regions(heads.box_roi_pool, features, regions)
        logits, deltas = heads.box_predictor(heads.box_head(pooled))
        boxes = clip_boxes_to_image(heads.box_coder.decode_single(deltas, regions), (height, width))
        boxes = boxes.unflatten(1, (-1, 4))[:, 1:]
        scores = logits.softmax(1)[:, 1:] * (is_valid[:, None] & _has_min_size(boxes, 1e-2))
        class_scores = scores[..., None] * torch.eye(scores.shape[1], device=image.device)
        return boxes.flatten(0, 1)[None], class_scores.flatten(0, 1)[None]


def _has_min_size(boxes: Tensor, min_size: float) -> Tensor:
    return compute_box_sizes(boxes).amin(-1) >= min_size


def _propose_regions(rpn: Any, images: ImageList, features: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return torchvision's (n, 4) proposals for one image, and an (n,) validity mask.

    torchvision branches on the number of remaining regions, which cannot be exported. Here n is fixed.
    """
    logits, deltas = rpn.head(features)
    counts = [level[0].numel() for level in logits]
    logits, deltas = detection.rpn.concat_box_prediction_layers(logits, deltas)
    boxes = rpn.box_coder.decode_single(deltas, rpn.anchor_generator(images, features)[0])
    boxes = clip_boxes_to_image(boxes, images.image_sizes[0])

    regions, scores = [], []
    for level_boxes, level_logits in zip(boxes.split(counts), logits[:, 0].split(counts), strict=True):
        top_logits, indices = level_logits.topk(min(rpn.pre_nms_top_n(), len(level_logits)))
        top_boxes = level_boxes[indices]
        is_valid = _has_min_size(top_boxes, rpn.min_size)
        # Ranks replace the logits, because ONNX's NMS skips negative scores.
        ranks = torch.arange(len(top_boxes), 0, -1, dtype=boxes.dtype, device=boxes.device)
        kept_indices = nms(top_boxes, ranks * is_valid, rpn.nms_thresh)
        is_kept = torch.zeros_like(top_logits).index_fill(0, kept_indices, 1) > 0
        regions.append(top_boxes)
        scores.append(torch.where(is_kept & is_valid, top_logits, -torch.inf))
    all_scores = torch.cat(scores)
    top_scores, indices = all_scores.topk(min(rpn.post_nms_top_n(), len(all_scores)))
    return torch.cat(regions)[indices], top_scores > -torch.inf


def _pool_regions(pooler: Any, features: Sequence[Tensor], regions: Tensor) -> Tensor:
    """Apply RoIAlign to each of the (n, 4) `regions` on the level that matches its size. Exportable."""
    level_indices = poolers.LevelMapper(ROI_LEVELS[0], ROI_LEVELS[-1])([regions])
    rois = nn.functional.pad(regions, (1, 0))  # the first column is the image index
    size = pooler.output_size
    pooled = features[0].new_zeros(len(regions), features[0].shape[1], *size)
    for index, level in enumerate(ROI_LEVELS):
        rows = (level_indices == index).nonzero()[:, 0]
        pooled[rows] = roi_align(features[index], rois[rows], size, 2**-level, pooler.sampling_ratio)
    return pooled


class CountingMatcher(SSDMatcher):
    """SSD's matcher, which adds the anchors that it matches to `match_count`."""

    match_count: int | Tensor = 0

    def __call__(self, ious: Tensor) -> Tensor:
        matches = super().__call__(ious)
        self.match_count = self.match_count + (matches >= 0).sum()
        return matches


class SSD(TorchvisionDetector):
    """SSD300 (Liu et al. 2016) on a VGG-16. It resizes every input to 300 px.

    A `pretrained` backbone has its first two convolutions frozen, as in torchvision.
    """

    def __init__(
        self,
        builder: ModelBuilder,
        class_count: int,
        pretrained: bool | str = False,
        nominal_batch: int | None = 64,
        **components: Any,
    ) -> None:
        super().__init__(builder, nominal_batch, components)
        options = {"num_classes": class_count + 1, "score_thresh": NMS_MIN_SCORE, **IMAGENET_NORMALIZATION}
        self.network = detection.ssd300_vgg16(weights=None, weights_backbone=None, **options)
        force_float32_outputs(self.network.backbone, self.network.head)
        self.network.proposal_matcher = CountingMatcher(self.network.proposal_matcher.high_threshold)
        self.nms_iou = self.network.nms_thresh
        convs = _list_convs(self.network.backbone)
        if pretrained and builder.load_pretrained:
            classifier = create_pretrained_classifier(builder, pretrained, "vgg16.tv_in1k")
            for conv, pretrained_conv in zip(convs, _list_convs(classifier.features), strict=False):
                conv.load_state_dict(pretrained_conv.state_dict())
                builder.mark_pretrained(get_weights_source(classifier), conv)
        for conv in convs[:2]:
            conv.requires_grad_(not pretrained)

    def compute_rank_weight(self, image_count: int, targets: Targets) -> Tensor:
        """SSD divides its loss by the number of matched anchors."""
        matcher = self.network.proposal_matcher
        count, matcher.match_count = torch.as_tensor(matcher.match_count, device=targets.boxes.device), 0
        return count.clamp(min=1) / all_reduce_count(count, targets).clamp(min=1)

    def set_max_detections(self, max_detections: int) -> None:
        self.network.detections_per_img = max_detections
        self.network.topk_candidates = SSD_CANDIDATES_PER_DETECTION * max_detections

    def compute_candidates(self, image: Tensor, max_detections: int) -> tuple[Tensor, Tensor]:
        network = self.network
        resized, _ = network.transform([image[0]])
        features = list(network.backbone(resized.tensors).values())
        outputs, (anchors,) = network.head(features), network.anchor_generator(resized, features)
        boxes = network.box_coder.decode_single(outputs["bbox_regression"][0], anchors)
        (height, width), (rows, columns) = image.shape[2:], resized.image_sizes[0]
        scale = image.new_tensor([width / columns, height / rows] * 2)
        boxes = clip_boxes_to_image(boxes, (rows, columns)) * scale
        scores = outputs["cls_logits"].softmax(2)[..., 1:]
        top_scores, indices = scores.topk(min(SSD_CANDIDATES_PER_DETECTION * max_detections, len(boxes)), 1)
        return boxes[None], torch.zeros_like(scores).scatter(1, indices, top_scores)


def _list_convs(network: nn.Module) -> list[nn.Conv2d]:
    return [module for module in network.modules() if isinstance(module, nn.Conv2d)]
