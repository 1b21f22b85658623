"""Rewrites of a fused detector that make its ONNX graph faster on a CPU."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pomona.inference.onnx_engine import has_openvino
from pomona.losses.base import build_point_grid, decode_boxes, list_level_shapes
from pomona.models.detector import ComposedDetector, Detector
from pomona.models.heads.decoupled import DecoupledHead
from pomona.models.layers.conv import Conv, ConvNormAct
from pomona.ops.dispatch import IS_AVX2, WINOGRAD_INPUT_TRANSFORM, WINOGRAD_KERNEL_TRANSFORM, is_plain_conv3x3

MIN_WINOGRAD_CHANNELS = 32  # with fewer, the transforms cost as much as they save
TRACEABLE_PACKAGES = {"pomona", "timm", "torch", "transformers"}


def apply_winograd_pass(detector: Detector) -> Detector:
    """Return a copy of the fused `detector` with `WinogradConv` layers, where that was measured to be faster.

    With AVX2, OpenVINO's convolutions run near the CPU's peak rate, so only less arithmetic speeds them up.
    """
    if not (IS_AVX2 and has_openvino()):
        return detector
    detector = copy.deepcopy(detector)
    for name, module in list(detector.named_modules(remove_duplicate=False)):
        if name.startswith(("backbone.", "neck.", "head.class_towers.")) and _supports_winograd(module):
            detector.set_submodule(name, WinogradConv(module))
    return detector


def _supports_winograd(module: nn.Module) -> bool:
    if type(module) is not ConvNormAct or type(conv := module.conv) is not Conv:
        return False
    is_wide = min(conv.weight.shape[:2]) >= MIN_WINOGRAD_CHANNELS
    return is_plain_conv3x3(conv) and is_wide and type(module.norm) is nn.Identity


class WinogradConv(nn.Module):
    """A fused 3×3 `layer` as Winograd's F(4, 3) along the height, built from standard operators.

    Six input rows give four output rows with six 1×3 convolutions instead of twelve.
    """

    def __init__(self, layer: ConvNormAct) -> None:
        super().__init__()
        self.layer, weight = layer, layer.conv.get_parameter("weight")
        input_rows, kernel_rows = WINOGRAD_INPUT_TRANSFORM, WINOGRAD_KERNEL_TRANSFORM.T
        self.input_transforms = [row.view(1, 1, 6, 1).repeat(weight.shape[1], 1, 1, 1) for row in input_rows]
        self.kernels = [torch.einsum("r,oirc->oic", row, weight)[:, :, None] for row in kernel_rows]

    def forward(self, x: Tensor) -> Tensor:
        channels, height, width = map(int, x.shape[1:])
        if height % 4:
            return self.layer(x)
        bias = self.layer.conv.get_parameter("bias")  # added to m1, whose coefficient is 1 in every row
        transform = partial(functional.conv2d, x, stride=(4, 1), padding=(1, 0), groups=channels)
        m0, m1, m2, m3, m4, m5 = (
            functional.conv2d(transform(rows), self.kernels[index], bias if index == 1 else None, 1, (0, 1))
            for index, rows in enumerate(self.input_transforms)
        )
        sum12, diff12, sum34, diff34 = m1 + m2, m1 - m2, m3 + m4, m3 - m4
        rows = (m0 + sum12 + sum34, diff12 + 2 * diff34, sum12 + 4 * sum34, diff12 + 8 * diff34 + m5)
        return torch.cat([self.layer.activation(row) for row in rows], 3).reshape(1, -1, height, width)


def is_traceable(detector: Detector) -> bool:
    """Return whether `detector` is known to have no data-dependent branch, as a user's module may."""
    return {type(module).__module__.partition(".")[0] for module in detector.modules()} <= TRACEABLE_PACKAGES


def supports_sparse_boxes(detector: Detector) -> bool:
    """Return whether `SparseBoxHead` applies to `detector`.

    A subclass may use its towers differently.
    """
    has_yolov8_head = type(detector) is ComposedDetector and type(detector.head) is DecoupledHead
    return has_yolov8_head and not detector.flip_tta and is_traceable(detector)


class SparseBoxHead(nn.Module):
    """A fused `detector` whose box towers, a fifth of its FLOPs, run only at cells that reach `min_score`.

    Maps one image and a (1,) `min_score` to boxes (1, n, 4) and scores (1, n, classes).
    """

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector: Any = detector

    def forward(self, image: Tensor, min_score: Tensor) -> tuple[Tensor, Tensor]:
        detector, head, boxes, scores = self.detector, self.detector.head, [], []
        features = detector.apply_neck_attention(detector.neck(detector.backbone(image)))
        for level, (x, stride) in enumerate(zip(features, head.strides, strict=True)):
            score_map = head.class_towers[level](x).sigmoid()
            # Each level keeps its top-scoring cell, so that no tensor is empty.
            mask = score_map.amax(1, keepdim=True) >= torch.minimum(min_score, score_map.amax((1, 2, 3)))
            cells = _find_cell_indices(mask)
            grid = build_point_grid(list_level_shapes([x], [stride]), x.device)
            box_logits = _apply_sparse_tower(head.box_towers[level], x, mask, cells)
            boxes.append(decode_boxes(box_logits, grid.points.index_select(0, cells), grid.strides[:1]))
            scores.append(_flatten_cells(score_map).index_select(0, cells))
        return torch.cat(boxes)[None], torch.cat(scores)[None]


def _apply_sparse_tower(tower: nn.Module, x: Tensor, mask: Tensor, cells: Tensor) -> Tensor:
    """Evaluates the first 3×3 layer in the neighborhood of `mask`, and the other layers at its `cells`."""
    first, second, last = tower.children()
    dilated = functional.max_pool2d(mask.float(), 3, 1, 1) > 0
    hidden = _apply_sparse_conv(first, _flatten_cells(x), torch.ones_like(mask), _find_cell_indices(dilated))
    return _apply_conv_to_patches(last, _apply_sparse_conv(second, hidden, dilated, cells))


def _apply_sparse_conv(layer: nn.Module, rows: Tensor, input_mask: Tensor, cells: Tensor) -> Tensor:
    """`rows` holds the channels of each cell in `input_mask`. A prepended row of zeros is the padding."""
    width = int(input_mask.shape[3])
    row_indices = functional.pad(input_mask.flatten().int().cumsum(0).view(-1, width), (1, 1, 1, 1)).flatten()
    offsets = torch.tensor([dy * (width + 2) + dx for dy in range(3) for dx in range(3)])
    neighbors = ((cells + cells // width * 2)[:, None] + offsets).flatten()
    patches = functional.pad(rows, (0, 0, 1, 0)).index_select(0, row_indices.index_select(0, neighbors))
    output = _apply_conv_to_patches(layer.get_submodule("conv"), patches.view(-1, 9 * int(rows.shape[1])))
    return layer.get_submodule("activation")(output)


def _apply_conv_to_patches(conv: nn.Module, patches: Tensor) -> Tensor:
    weight = conv.get_parameter("weight").permute(0, 2, 3, 1).flatten(1)
    return functional.linear(patches, weight, conv.get_parameter("bias"))


def _flatten_cells(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).flatten(0, 2)


def _find_cell_indices(mask: Tensor) -> Tensor:
    return mask.flatten().nonzero()[:, 0]
