"""Sample inputs, and the comparison of two runtimes' or precisions' outputs on them. It needs no torch."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from pomona.data.images import ImageError
from pomona.data.synthetic import draw_orchard
from pomona.errors import InputError
from pomona.inference.metadata import ModelMetadata, load_stored_config
from pomona.inference.onnx_engine import (
    Candidates,
    ExportedModel,
    apply_nms,
    compile_onnxruntime,
    compile_openvino_bf16,
)
from pomona.inference.predictor import TiledInput
from pomona.inference.sources import Frame
from pomona.runs.run_directory import RunDirectory, read_json_record
from pomona.runtime import count_usable_cores

COMPARED_COUNT = 100  # the number of top-scoring rows that are compared in each direction
SCORE_TOLERANCE = 1e-3
BOX_TOLERANCE = 1e-3  # as a fraction of the image size
OUTLIER_FRACTION = 0.03  # of two region proposals with equal scores, a runtime may drop either


class Deviation(NamedTuple):
    """The difference between two runtimes' outputs, in box coordinates and in score."""

    pixels: float
    score: float

    def is_within_tolerance(self, image_size: int) -> bool:
        """Return whether rounding explains the difference, for an input of `image_size` pixels."""
        return self.pixels <= BOX_TOLERANCE * image_size and self.score <= SCORE_TOLERANCE

    def __str__(self) -> str:
        return f"{self.pixels:.1g} px and {self.score:.1g} in score"


BF16_TOLERANCE = Deviation(pixels=2, score=0.05)


def measure_deviation(detections: np.ndarray, expected: Candidates, actual: Candidates) -> Deviation:
    """Compare `detections`, the (n, 6) NMS output for `expected`, with `actual`, and the reverse.

    Each side's top rows are looked up among the other side's candidates, since rounding can change NMS.
    """
    boxes, scores = actual
    indices, labels = np.unravel_index(np.argsort(-scores, axis=None)[:COMPARED_COUNT], scores.shape)
    actual_rows = np.column_stack([boxes[indices], scores[indices, labels], labels])
    distances = [_measure_nearest_distance(row, actual) for row in detections[:COMPARED_COUNT]]
    distances += [_measure_nearest_distance(row, expected) for row in actual_rows]
    return Deviation(*np.quantile(distances, 1 - OUTLIER_FRACTION, axis=0).tolist())


def is_bf16_accurate(model: ExportedModel, sample: np.ndarray) -> bool:
    """Return whether `model` has the same detections in bfloat16 and float32, on the input `sample`."""
    arguments = model.content, 1, count_usable_cores()
    try:
        expected, actual = (
            compiler(*arguments)(sample, 0) for compiler in (compile_onnxruntime, compile_openvino_bf16)
        )
    except RuntimeError:  # an operator has no bfloat16 implementation
        return False
    return are_detections_close(expected, actual, model.nms_iou, model.metadata.threshold)


def are_detections_close(
    first: Candidates, second: Candidates, nms_iou: float | None, threshold: float
) -> bool:
    """Return whether each side has a candidate within `BF16_TOLERANCE` of every detection of the other.

    Detections count from half of `threshold`. Without any, nothing is verified and the result is False.
    """
    distances = [
        _measure_nearest_distance(row, other)
        for candidates, other in ((first, second), (second, first))
        for row in apply_nms(*candidates, nms_iou, COMPARED_COUNT, threshold / 2)
    ]
    return bool(distances) and bool(np.less_equal(distances, BF16_TOLERANCE).all())


def create_synthetic_input(image_size: int) -> np.ndarray:
    """Return a synthetic 4:3 orchard image, letterboxed to (image_size, image_size, 3)."""
    pixels = cv2.cvtColor(draw_orchard(image_size, 8, np.random.default_rng(0))[0], cv2.COLOR_RGB2BGR)
    return next(iter(TiledInput(Frame("", pixels[: image_size * 3 // 4]), image_size, None)))


def create_sample_input(path: Path | None, metadata: ModelMetadata) -> np.ndarray:
    """Return the network input for the image `path` (with tiling, its middle tile), or a synthetic one."""
    if path is None:
        return create_synthetic_input(metadata.image_size)
    try:
        tiled_input = TiledInput(
            Frame(path.name, path, white_levels=metadata.white_levels), metadata.image_size, metadata.tile
        )
    except ImageError as error:
        raise InputError(f"{path}: {error}.") from None
    return tiled_input.letterbox_window(tiled_input.windows[len(tiled_input.windows) // 2])


def find_densest_test_image(run_path: Path) -> Path | None:
    """Return the test image of `run_path` with the most boxes, or None if its dataset has moved."""
    with suppress(KeyError, TypeError, ValueError, OSError):
        ground_truth = read_json_record(RunDirectory(run_path).truth_file)
        image_id = np.bincount([row["image_id"] for row in ground_truth["annotations"]]).argmax()
        root = Path(load_stored_config(run_path).dataset["root"]).expanduser()
        if (path := root / ground_truth["images"][image_id - 1]["file_name"]).is_file():
            return path
    return None


def _measure_nearest_distance(row: np.ndarray, candidates: Candidates) -> tuple[float, float]:
    boxes, scores = candidates
    box_distances, score_distances = np.abs(boxes - row[:4]).max(1), np.abs(scores[:, int(row[5])] - row[4])
    index = np.argmin(box_distances + score_distances)
    return box_distances[index], score_distances[index]
