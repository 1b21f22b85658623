"""An exported model in float16 or INT8, and the accuracy that it loses on its run's val split.

Only the convolutions and the layers that feed them are converted. What follows them computes coordinates and
scores, which need float32.
"""

import logging
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Literal

import numpy as np
import onnx
from onnxscript import ir

from pomona.data.images import ImageError
from pomona.errors import InputError, RunError
from pomona.inference.data_selection import DataSelector, EvaluationData
from pomona.inference.evaluator import Evaluator
from pomona.inference.metadata import ModelMetadata
from pomona.inference.onnx_engine import ExportedModel, OnnxEngine, suppress_library_messages, to_onnx_input
from pomona.inference.predictor import TiledInput
from pomona.inference.sources import Frame
from pomona.inference.trust import TrustPolicy

logger = logging.getLogger(__name__)

CALIBRATION_INPUT_COUNT = 128


@dataclass(frozen=True)
class ReducedModel:
    """An `exported` model of reduced precision, with its scores on `image_count` val images."""

    exported: ExportedModel
    image_count: int
    float32_scores: dict[str, float]
    scores_by_runtime: dict[str, dict[str, float]]

    def format_accuracy(self) -> str:
        """Return a line with the AP in float32, and for each runtime one with the change in points."""
        metrics, baseline = {"mAP50": "map50", "mAP50-95": "map50_95"}, self.float32_scores
        values = ", ".join(f"{name} {100 * baseline[key]:.1f}" for name, key in metrics.items())
        lines = [f"On {self.image_count:,} val images, float32 has {values}. At this precision:"]
        for runtime, scores in self.scores_by_runtime.items():
            changes = (
                f"{name} {100 * scores[key]:.1f} ({100 * (scores[key] - baseline[key]):+.1f})"
                for name, key in metrics.items()
            )
            lines.append(f"  {runtime} has {', '.join(changes)}")
        return "\n".join(lines)


class PrecisionReducer:
    """Converts an export of the run in `run_path` to `precision`. The constructor reads its dataset.

    Args:
        precision: "fp16" or "int8".
        dataset_root: The directory of the run's dataset, if it has moved.
    """

    def __init__(
        self,
        run_path: Path,
        precision: Literal["fp16", "int8"],
        trust: TrustPolicy,
        dataset_root: Path | None = None,
    ) -> None:
        self.run_path, self.precision = run_path, precision
        selector = DataSelector([], "val", trust, moved_root=dataset_root)
        try:
            self.val_data = selector.select_images(run_path)
            selector.split = "train"
            self.train_data = selector.select_images(run_path)
        except InputError as error:
            raise InputError(
                f"--precision {precision} needs the run's train and val images: {error} "
                "If the dataset has moved, add --dataset DIR."
            ) from None
        for note in dict.fromkeys([*self.val_data.notes, *self.train_data.notes]):
            logger.warning("%s", note)

    def convert_model(self, exported: ExportedModel) -> ReducedModel:
        """Convert the float32 model `exported`, and score both on the val split."""
        model, metadata = onnx.load_from_string(exported.content), exported.metadata
        properties = {entry.key: entry.value for entry in model.metadata_props}
        try:
            with suppress_library_messages():
                if self.precision == "fp16":
                    model = convert_to_float16(model)
                else:
                    model = quantize_to_int8(model, sample_calibration_inputs(self.train_data, metadata))
            onnx.helper.set_model_props(model, properties)
            onnx.checker.check_model(model)
        except InputError:
            raise
        except Exception as error:  # the converters' exceptions have no narrower base class
            raise RunError(f"This model cannot be converted to {self.precision}: {error}") from error
        reduced = ExportedModel.from_bytes(model.SerializeToString(), f"The {self.precision} model")
        evaluator = Evaluator(self.run_path, metadata, self.val_data, {})
        runtimes = dict.fromkeys(["onnxruntime", reduced.preferred_runtime])
        scores = {runtime: evaluator.score_engine(OnnxEngine(reduced, runtime)) for runtime in runtimes}
        return ReducedModel(
            reduced, len(evaluator.images), evaluator.score_engine(OnnxEngine(exported)), scores
        )


def sample_calibration_inputs(data: EvaluationData, metadata: ModelMetadata) -> Iterator[np.ndarray]:
    """Yield (size, size, 3) uint8 network inputs from a fixed random sample of the images of `data`."""
    rng, white_levels = np.random.default_rng(0), metadata.white_levels or data.dataset.white_levels
    indices = rng.permutation(len(data.images))[:CALIBRATION_INPUT_COUNT]
    for image in (data.images[index] for index in indices):
        path = data.dataset.root / (image.embedded_in or image.name)
        try:
            frame = Frame(image.name, path, white_levels=white_levels)
            tiled_input = TiledInput(frame, metadata.image_size, metadata.tile)
        except ImageError as error:
            raise InputError(f"{path}: {error}.") from None
        for index in rng.permutation(len(tiled_input.windows))[: CALIBRATION_INPUT_COUNT // len(indices)]:
            yield tiled_input.letterbox_window(tiled_input.windows[index])


def convert_to_float16(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return `model` with float16 convolutional layers, and float32 inputs and outputs."""
    from onnxruntime.transformers.float16 import convert_float_to_float16

    # The converter gets the first part alone: between two nodes that it skips, it still rounds to float16.
    graph, names = model.graph, _find_convolutional_nodes(model)
    produced = {tensor for node in graph.node if node.name in names for tensor in node.output}
    float32_nodes = [node for node in graph.node if node.name not in names]
    float32_inputs = {tensor for node in float32_nodes for tensor in node.input}
    first_part = onnx.utils.Extractor(model).extract_model(["images"], sorted(produced & float32_inputs))
    del first_part.graph.value_info[:]
    renamed = {tensor.name: f"{tensor.name}.float16" for tensor in first_part.graph.initializer}
    for tensor in first_part.graph.initializer:  # both parts may use one, each in its own precision
        tensor.name = renamed[tensor.name]
    for node in first_part.graph.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]
    converted = convert_float_to_float16(first_part, keep_io_types=True)
    converted.graph.node.extend(float32_nodes)
    converted.graph.initializer.extend(
        tensor for tensor in graph.initializer if tensor.name in float32_inputs
    )
    del converted.graph.output[:]
    converted.graph.output.extend(graph.output)
    sorted_model = ir.from_proto(converted)
    sorted_model.graph.sort()
    return ir.to_proto(sorted_model)


def quantize_to_int8(model: onnx.ModelProto, inputs: Iterable[np.ndarray]) -> onnx.ModelProto:
    """Return `model` in QDQ form, with activation ranges from the (size, size, 3) uint8 `inputs`."""
    from onnxruntime import quantization

    feeds = ({"images": to_onnx_input(pixels)} for pixels in inputs)
    with tempfile.TemporaryDirectory() as directory:
        quantization.quantize_static(
            model,
            path := Path(directory, "model.onnx"),
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            per_channel=True,
            reduce_range=True,  # 7-bit weights: without VNNI, x86 adds products in 16 bits, which saturate
            activation_type=quantization.QuantType.QUInt8,
            op_types_to_quantize=["Conv"],  # with the other layers too, it is no faster
            nodes_to_quantize=sorted(_find_convolutional_nodes(model) - _find_output_convolutions(model)),
        )
        return onnx.load(path)


def _find_convolutional_nodes(model: onnx.ModelProto) -> set[str]:
    """Return the names of the convolutions, and of the nodes on which one depends."""
    names, required_tensors = set(), set[str]()
    for node in reversed(model.graph.node):
        if node.op_type == "Conv" or not required_tensors.isdisjoint(node.output):
            names.add(node.name)
            required_tensors.update(node.input)
    return names


def _find_output_convolutions(model: onnx.ModelProto) -> set[str]:
    """Return the names of the convolutions on which no other depends. Their outputs are the logits."""
    names = _find_convolutional_nodes(model)
    inputs = {tensor for node in model.graph.node if node.name in names for tensor in node.input}
    return {node.name for node in model.graph.node if node.op_type == "Conv" and node.output[0] not in inputs}
