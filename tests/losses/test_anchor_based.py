"""The anchor-based losses, assigners and anchors, against reference implementations written as loops."""

import math
from collections import defaultdict

import pytest
import torch
from torch.nn.functional import binary_cross_entropy, one_hot
from torchvision.ops import box_iou, complete_box_iou

from pomona.losses.anchor_assigners import RatioAssigner, ShapeIoUAssigner, SimOTAAssigner
from pomona.losses.anchor_based import MeanReducedAnchorLoss, SumReducedAnchorLoss
from pomona.losses.anchors import AnchorGrid, AnchorLogits, fit_anchors
from pomona.losses.base import build_point_grid
from pomona.losses.iou import CIoU
from tests.models.helpers import create_targets

WIDTH, HEIGHT, BATCH_SIZE = 96, 64, 3
LEVELS = tuple((HEIGHT // stride, WIDTH // stride, stride) for stride in (8, 16, 32))
ANCHORS = [(6, 8), (12, 9), (10, 16), (20, 18), (16, 30), (32, 22), (36, 40), (56, 36), (60, 60)]
ANCHOR_STRIDES = [stride for *_, stride in LEVELS for _ in range(3)]
# Every prior of a batch, in order, as (image index, anchor index, row, column).
PRIORS = [
    (image, 3 * level + anchor, row, column)
    for image in range(BATCH_SIZE)
    for level, (rows, columns, _) in enumerate(LEVELS)
    for row in range(rows)
    for column in range(columns)
    for anchor in range(3)
]
PRIOR_INDICES = {prior: index for index, prior in enumerate(PRIORS)}
ASSIGNERS = [ShapeIoUAssigner(), RatioAssigner(), SimOTAAssigner()]


def create_inputs(class_count=2, offset_range=1.0):
    """Return random logits, and targets with 12 overlapping boxes in the first and in the last image."""
    generator = torch.Generator().manual_seed(0)
    point_grid = build_point_grid(LEVELS, torch.device("cpu"))
    grid = AnchorGrid(
        point_grid, torch.tensor(ANCHORS).float(), (offset_range,) * 3, exponential=offset_range < 2
    )
    values = torch.randn(BATCH_SIZE, grid.prior_count, 5 + class_count, generator=generator) / 2
    rows = []
    for index, (x, y, width, height) in enumerate(torch.rand(24, 4, generator=generator).tolist()):
        width, height = 1 + 50 * width, 1 + 50 * height
        x, y = x * (WIDTH - width), y * (HEIGHT - height)
        rows.append((index // 12 * 2, index % class_count, x, y, x + width, y + height))
    return AnchorLogits(values.requires_grad_(), grid), create_targets(*rows)


def enumerate_boxes(targets):
    """Yield (box index, image index, center x, center y, width, height)."""
    for box, (x1, y1, x2, y2) in enumerate(targets.boxes.tolist()):
        yield box, int(targets.image_indices[box]), (x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1


def decode_all_boxes(logits):
    return logits.decode_boxes(torch.arange(len(PRIORS))).detach()


def list_pairs(assignment):
    return sorted(zip(assignment.prior_indices.tolist(), assignment.box_indices.tolist(), strict=True))


@pytest.mark.parametrize(("extra_iou", "ignore_iou"), [(1.0, 0.5), (0.213, 0.7), (1.0, 0.2)])
def test_shape_iou_assigner_matches_reference(extra_iou, ignore_iou):
    logits, targets = create_inputs(offset_range=1.2)
    anchor_boxes, candidates = torch.tensor([(0.0, 0, *anchor) for anchor in ANCHORS]), defaultdict(list)
    for box, image, x, y, width, height in enumerate_boxes(targets):
        shape_iou = box_iou(torch.tensor([[0, 0, width, height]]), anchor_boxes)[0]
        for anchor, (iou, stride) in enumerate(zip(shape_iou, ANCHOR_STRIDES, strict=True)):
            if iou == shape_iou.max() or iou > extra_iou:
                candidates[PRIOR_INDICES[image, anchor, y // stride, x // stride]].append((iou, box))
    assignment = ShapeIoUAssigner(extra_iou, ignore_iou)(logits, targets)
    assert list_pairs(assignment) == sorted((prior, max(boxes)[1]) for prior, boxes in candidates.items())

    is_same_image = torch.tensor([prior[0] for prior in PRIORS])[:, None] == targets.image_indices
    max_iou = (box_iou(decode_all_boxes(logits), targets.boxes) * is_same_image).amax(1)
    is_positive = torch.tensor([prior in candidates for prior in range(len(PRIORS))])
    assert torch.equal(assignment.objectness.flatten(), is_positive.float())
    assert torch.equal(assignment.objectness_mask.flatten(), is_positive | (max_iou <= ignore_iou))
    assert not assignment.objectness_mask.all()


def compute_ratio_pairs(targets):
    pairs = []
    for box, image, x, y, width, height in enumerate_boxes(targets):
        ratios = [max(width / w, w / width, height / h, h / height) for w, h in ANCHORS]
        for anchor in [index for index, ratio in enumerate(ratios) if ratio < 4 or ratio == min(ratios)]:
            (column, dx), (row, dy) = (divmod(center / ANCHOR_STRIDES[anchor], 1) for center in (x, y))
            cells = (row, column), (row, column + (dx > 0.5 or -1)), (row + (dy > 0.5 or -1), column)
            priors = [(image, anchor, *cell) for cell in cells]
            pairs += [(PRIOR_INDICES[prior], box) for prior in priors if prior in PRIOR_INDICES]
    return sorted(pairs)


def test_ratio_assigner_matches_reference():
    logits, targets = create_inputs(offset_range=2.0)
    assignment = RatioAssigner()(logits, targets)
    assert list_pairs(assignment) == compute_ratio_pairs(targets)
    ciou, expected = complete_box_iou(decode_all_boxes(logits), targets.boxes), torch.zeros(len(PRIORS))
    for prior, box in compute_ratio_pairs(targets):
        expected[prior] = max(expected[prior], ciou[prior, box])
    torch.testing.assert_close(assignment.objectness.flatten(), expected)
    assert assignment.objectness_mask.all()


def test_ratio_assigner_falls_back_to_closest_anchor():
    assignment = RatioAssigner()(create_inputs()[0], create_targets((0, 0, 20, 20, 21, 21)))
    assert [PRIORS[prior][1] for prior in assignment.prior_indices] == [0, 0, 0]


@pytest.mark.parametrize("class_count", [1, 3])
def test_simota_assigner_matches_reference(class_count):
    logits, targets = create_inputs(class_count, offset_range=2.0)
    probabilities = logits.values.detach().flatten(0, 1).sigmoid()
    scores = (probabilities[:, 4:5] * (probabilities[:, 5:] if class_count > 1 else 1)).sqrt()
    iou, costs, matches = box_iou(targets.boxes, decode_all_boxes(logits)), {}, defaultdict(list)
    all_candidates = {prior for prior, _ in compute_ratio_pairs(targets)}
    for box, image, *_ in enumerate_boxes(targets):
        candidates = [prior for prior in all_candidates if PRIORS[prior][0] == image]
        class_target = one_hot(targets.labels[box], class_count).float()
        for prior in candidates:
            class_cost = binary_cross_entropy(scores[prior], class_target, reduction="sum")
            costs[box, prior] = class_cost - 3 * math.log(iou[box, prior] + 1e-8)
        dynamic_k = max(1, int(iou[box, candidates].topk(10).values.sum()))
        for _, prior in sorted((costs[box, prior], prior) for prior in candidates)[:dynamic_k]:
            matches[prior].append(box)
    assert max(map(len, matches.values())) > 1
    for prior, boxes in matches.items():
        if len(boxes) > 1:
            boxes[0] = min((cost, box) for (box, index), cost in costs.items() if index == prior)[1]
    expected = sorted((prior, boxes[0]) for prior, boxes in matches.items())
    assert list_pairs(SimOTAAssigner()(logits, targets)) == expected


@pytest.mark.parametrize("assigner", ASSIGNERS)
def test_center_at_image_corner_is_assigned_to_last_cell(assigner):
    targets = create_targets((1, 0, WIDTH - 5, HEIGHT - 8, WIDTH + 5, HEIGHT + 8))
    prior_indices = assigner(create_inputs()[0], targets).prior_indices
    assert len(prior_indices)
    for image, anchor, row, column in (PRIORS[index] for index in prior_indices):
        assert (image, row + 1, column + 1) == (1, *LEVELS[anchor // 3][:2])


@pytest.mark.parametrize("criterion", [SumReducedAnchorLoss(), *map(MeanReducedAnchorLoss, ASSIGNERS)])
def test_only_objectness_term_is_nonzero_without_boxes(criterion):
    loss = criterion(create_inputs()[0], create_targets(), CIoU())
    assert loss.terms["box"] == loss.terms["class"] == 0 < loss.terms["objectness"]


@pytest.mark.parametrize("assigner", ASSIGNERS[:2])
@pytest.mark.parametrize("class_count", [1, 3])
def test_mean_reduced_loss_matches_reference(assigner, class_count):
    logits, targets = create_inputs(class_count)
    assignment, probabilities = assigner(logits, targets), logits.values.flatten(0, 1).sigmoid()
    levels = torch.tensor([prior[1] // 3 for prior in PRIORS])
    box_term, objectness_term, class_term = torch.zeros(()), torch.zeros(()), torch.zeros(())
    for level, balance in enumerate((4.0, 1.0, 0.4)):
        mask = (levels == level) & assignment.objectness_mask.flatten()
        objectness = assignment.objectness.flatten()[mask]
        objectness_term += balance * binary_cross_entropy(probabilities[mask, 4], objectness)
        priors, boxes = (indices[levels[assignment.prior_indices] == level] for indices in assignment[:2])
        box_term += (
            1 - complete_box_iou(decode_all_boxes(logits)[priors], targets.boxes[boxes]).diag()
        ).mean()
        if class_count > 1:
            class_targets = one_hot(targets.labels[boxes], 3).float()
            class_term += binary_cross_entropy(probabilities[priors, 5:], class_targets)
    expected = {
        "box": 0.05 * box_term,
        "objectness": WIDTH * HEIGHT / 640**2 * objectness_term,
        "class": 0.5 * class_count / 80 * class_term,
    }
    loss = MeanReducedAnchorLoss(assigner)(logits, targets, CIoU())
    torch.testing.assert_close(loss.terms, expected)
    torch.testing.assert_close(loss.total, BATCH_SIZE * sum(expected.values()))


def test_sum_reduced_loss_matches_closed_form_for_zero_logits():
    logits = create_inputs()[0]
    logits = logits._replace(values=torch.zeros_like(logits.values))
    targets = create_targets((0, 1, 10, 10, 34, 28))  # 24 × 18, so its anchor is 20 × 18
    trained_count = ShapeIoUAssigner()(logits, targets).objectness_mask.sum().item()
    box_term = (2 - 24 * 18 / (WIDTH * HEIGHT)) * (2 * math.log(2) + math.log(24 / 20) ** 2 / 2)
    expected = (box_term + trained_count * math.log(2) + 2 * math.log(2)) / BATCH_SIZE
    assert SumReducedAnchorLoss()(logits, targets, CIoU()).total.item() == pytest.approx(expected)


def test_encoded_boxes_decode_exactly_and_minimize_sum_reduced_loss():
    logits, targets = create_inputs()
    assignment, boxes = ShapeIoUAssigner()(logits, targets), list(enumerate_boxes(targets))
    for prior, box in list_pairs(assignment):
        (*_, x, y, width, height), anchor = boxes[box], PRIORS[prior][1]
        cell_offset = torch.tensor([x, y]) / ANCHOR_STRIDES[anchor] % 1
        scale = torch.tensor([width, height]) / torch.tensor(ANCHORS[anchor])
        logits.values.detach().flatten(0, 1)[prior, :4] = torch.cat([cell_offset.logit(), scale.log()])
    decoded = logits.decode_boxes(assignment.prior_indices)
    torch.testing.assert_close(decoded, targets.boxes[assignment.box_indices], atol=1e-4, rtol=0)
    SumReducedAnchorLoss()(logits, targets, CIoU()).terms["box"].backward()
    assert logits.values.grad.abs().max() < 1e-5


def test_fit_anchors_finds_clusters_and_ignores_tiny_boxes():
    centers = torch.tensor([(4 * 1.7**k, 3 * 1.7**k) for k in range(9)])
    jitter = 1 + 0.01 * torch.randn(40, 9, 2, generator=torch.Generator().manual_seed(0))
    sizes = torch.cat([(centers * jitter).flatten(0, 1), torch.full((500, 2), 1.5)])
    torch.testing.assert_close(fit_anchors(sizes, 9, seed=0), centers, rtol=0.01, atol=0)


def test_fit_anchors_requires_one_distinct_size_per_anchor():
    sizes = torch.tensor(ANCHORS).float().repeat(3, 1)
    assert fit_anchors(sizes, 9, seed=0).tolist() == [list(anchor) for anchor in ANCHORS]
    assert fit_anchors(sizes, 10, seed=0) is None
    assert fit_anchors(sizes[:0], 9, seed=0) is None
