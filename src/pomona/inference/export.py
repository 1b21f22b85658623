"""ONNX export of a detector, from images to the candidates before NMS, verified against PyTorch."""

import io
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pomona.errors import InputError, RunError
from pomona.inference.export_passes import (
    SparseBoxHead,
    apply_winograd_pass,
    is_traceable,
    supports_sparse_boxes,
)
from pomona.inference.onnx_engine import (
    COMPILERS,
    ExportedModel,
    encode_metadata,
    suppress_library_messages,
)
from pomona.inference.torch_engine import TrainedModel, to_image_tensor
from pomona.inference.verification import Deviation, measure_deviation

OPSET = 18
OUTPUT_NAMES = ["boxes", "scores"]
type ExportResult = tuple[ExportedModel, dict[str, Deviation]]  # with the deviation from PyTorch by runtime


class CandidateNetwork(nn.Module):
    """Maps images to boxes (batch, n, 4) and scores (batch, n, classes), before NMS."""

    def __init__(self, model: TrainedModel) -> None:
        super().__init__()
        self.detector, self.metadata, self.nms_iou = model.detector, model.metadata, model.detector.nms_iou

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self.detector.compute_candidates(images, self.metadata.max_detections)


def export_onnx(model: TrainedModel, sample: np.ndarray, dynamic_batch: bool) -> ExportResult:
    """Export the complete network for any runtime, and verify it on the (size, size, 3) uint8 `sample`."""
    dynamic_batch &= model.detector.supports_dynamic_batch
    return _export_and_verify(model, sample, partial(_trace_dense_network, dynamic_batch=dynamic_batch))


def export_optimized_onnx(model: TrainedModel, sample: np.ndarray) -> ExportResult:
    """As `export_onnx`, for the conversion cache: the model may take `min_score` as a second input."""
    if is_traceable(model.detector):
        with suppress(RunError):
            return _export_and_verify(model, sample, _trace_optimized_network)
    return export_onnx(model, sample, dynamic_batch=False)


@torch.no_grad()
def _export_and_verify(
    model: TrainedModel, sample: np.ndarray, trace: Callable[[CandidateNetwork, Tensor], bytes]
) -> ExportResult:
    """Verifies against PyTorch in ONNX Runtime, and in the runtime that prediction would select."""
    network, images = CandidateNetwork(model).eval(), to_image_tensor(sample[None])
    (boxes,), (scores,) = network(images)  # before tracing, so that the cached grids are real tensors
    (detections,) = model.detector.detect(images, model.metadata.max_detections)

    content = trace(network, images.contiguous())
    try:
        exported = ExportedModel.from_bytes(content, "")
    except InputError as error:
        raise RunError(f"ONNX Runtime cannot load the exported model: {error.__context__}") from None
    deviations = {}
    for runtime in dict.fromkeys(["onnxruntime", exported.preferred_runtime]):
        try:
            actual = COMPILERS[runtime](content, 1, torch.get_num_threads())(sample, 0)
        except Exception as error:  # the runtimes' exceptions have no narrower base class
            raise RunError(f"{runtime} cannot run the exported model: {error}") from error
        deviations[runtime] = measure_deviation(detections.numpy(), (boxes.numpy(), scores.numpy()), actual)
        if not deviations[runtime].is_within_tolerance(model.metadata.image_size):
            raise RunError(f"In {runtime} the exported model differs from PyTorch by {deviations[runtime]}.")
    return exported, deviations


def _trace_optimized_network(network: CandidateNetwork, images: Tensor) -> bytes:
    """Uses the TorchScript exporter, which is seven times faster but misses data-dependent branches."""
    import onnx

    module: nn.Module = network
    inputs, axes, stream = {"images": images}, {}, io.BytesIO()
    if supports_sparse_boxes(network.detector):
        module = SparseBoxHead(apply_winograd_pass(network.detector)).eval()
        inputs["min_score"], axes = torch.ones(1), {name: {1: "candidates"} for name in OUTPUT_NAMES}
        module(*inputs.values())  # caches its grids before tracing
    try:
        options = {"input_names": list(inputs), "dynamic_axes": axes, "dynamo": False}
        # The exporter enables its log even without `verbose`, and a failure would print the whole graph.
        with module.register_forward_pre_hook(lambda *_: torch._C._jit_set_onnx_log_enabled(False)):
            _run_exporter(module, tuple(inputs.values()), stream, **options)
    except Exception as error:  # its exceptions have no narrower base class
        raise RunError(str(error)) from error
    proto = onnx.load_from_string(stream.getvalue())
    # At most the last few nodes have dynamic shapes, so OpenVINO is still the faster runtime.
    onnx.helper.set_model_props(proto, encode_metadata(network.metadata, network.nms_iou, fixed_shapes=True))
    return proto.SerializeToString()


def _trace_dense_network(network: CandidateNetwork, images: Tensor, dynamic_batch: bool) -> bytes:
    from onnxscript import ir
    from onnxscript.ir.passes.common import ClearMetadataAndDocStringPass

    images, shapes = (images.repeat(2, 1, 1, 1), ({0: "batch"},)) if dynamic_batch else (images, None)
    try:
        program = _run_exporter(network, (images,), input_names=["images"], dynamic_shapes=shapes)
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise RunError(f"This model cannot be exported: {cause}") from error
    ClearMetadataAndDocStringPass()(program.model)  # each node has a stack trace with local file paths
    fixed_shapes = not any(node.op_type in ("NonZero", "NonMaxSuppression") for node in program.model.graph)
    program.model.metadata_props.update(encode_metadata(network.metadata, network.nms_iou, fixed_shapes))
    return ir.to_proto(program.model).SerializeToString()


def _run_exporter(*arguments: Any, **options: Any) -> Any:
    options.update(output_names=OUTPUT_NAMES, opset_version=OPSET, verbose=False)
    with suppress_library_messages():
        return torch.onnx.export(*arguments, **options)
