"""Exported models in OpenVINO or ONNX Runtime: on the CPU, without torch or telemetry."""

import json
import logging
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import cv2
import numpy as np

from pomona.boxes import NMS_MAX_CANDIDATES, NMS_MIN_SCORE, compute_box_sizes
from pomona.errors import InputError
from pomona.inference.metadata import ModelMetadata
from pomona.inference.predictor import DetectFunction, Engine

METADATA_KEY = "pomona"
METADATA_FORMAT = 1
MAX_FILE_BYTES = 2**31  # ONNX's limit for a single file

type Candidates = tuple[np.ndarray, np.ndarray]  # boxes (n, 4) and scores (n, classes), before NMS
# ((size, size, 3) uint8 RGB, min_score) -> candidates. Only a model with a second input applies `min_score`.
type CompiledModel = Callable[[np.ndarray, float], Candidates]


@dataclass(frozen=True)
class ExportedModel:
    """A serialized ONNX model and its parsed metadata."""

    content: bytes
    metadata: ModelMetadata
    nms_iou: float | None  # None for an NMS-free model
    fixed_shapes: bool  # False if a tensor's shape depends on the image's content

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Read the file `path`, which `pomona export` wrote."""
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} exceeds ONNX's size limit of {MAX_FILE_BYTES:,} bytes.")
        return cls.from_bytes(path.read_bytes(), str(path))

    @classmethod
    def from_bytes(cls, content: bytes, name: str) -> Self:
        """Parse `content`. Raises InputError, which refers to it as `name`."""
        try:
            # ONNX Runtime imports and loads much faster than the onnx package. A model with external tensors
            # fails here, so it never reaches OpenVINO.
            session = create_session(content, 1, optimize=False)
            record = json.loads(session.get_modelmeta().custom_metadata_map[METADATA_KEY])
            if record.pop("format") != METADATA_FORMAT:
                raise InputError(f"{name} was exported by a newer pomona. Upgrade, or export it again.")
            nms_iou, fixed_shapes = record.pop("nms_iou"), record.pop("fixed_shapes")
            nms_iou = None if nms_iou is None else float(nms_iou)
            return cls(content, ModelMetadata(**record), nms_iou, fixed_shapes)
        except (ImportError, InputError):
            raise
        except Exception:  # ONNX Runtime's exceptions have no narrower base class
            raise InputError(
                f"{name} is not a valid file from `pomona export`: it is corrupt, or another tool wrote it. "
                "Export a pomona run, or pass the run directory."
            ) from None

    @property
    def preferred_runtime(self) -> str:
        """The faster installed runtime, which is OpenVINO unless shapes are dynamic."""
        return "openvino" if self.fixed_shapes and has_openvino() else "onnxruntime"


class OnnxEngine(Engine):
    """Executes one image per core, which is faster than all cores per image, and keeps images independent."""

    max_streams = 16  # each holds a decoded image

    def __init__(
        self, model: ExportedModel, runtime: str = "auto", allows_bf16: Callable[[], bool] | None = None
    ) -> None:
        self.model, self.name = model, model.preferred_runtime if runtime == "auto" else runtime
        self.allows_bf16 = allows_bf16  # called only if OpenVINO could use bfloat16, since it takes seconds
        self.compiled_models: dict[int, CompiledModel] = {}  # by stream count

    def minimize_startup(self) -> Engine:
        """OpenVINO takes four times as long to compile a model as ONNX Runtime takes to load it."""
        return OnnxEngine(self.model, "onnxruntime")

    def create_detect_function(self, stream_count: int, core_count: int) -> DetectFunction:
        """Compile the model for `stream_count` callers, unless it is cached; they divide `core_count`."""
        if self.allows_bf16 and self.name == "openvino" and not self.compiled_models:
            self.uses_bf16 = has_openvino_bf16() and self.allows_bf16()
        if stream_count not in self.compiled_models:
            try:
                compiler = compile_openvino_bf16 if self.uses_bf16 else COMPILERS[self.name]
                run_model = compiler(self.model.content, stream_count, core_count // stream_count)
                if stream_count > 1:  # the bindings initialize in the first call; concurrent ones deadlock
                    size = self.model.metadata.image_size
                    run_model(np.zeros((size, size, 3), np.uint8), 1)
            except InputError:
                raise
            except Exception as error:  # the runtimes' exceptions have no narrower base class
                raise InputError(f"{self.name} cannot run this model: {error}") from error
            self.compiled_models[stream_count] = run_model
        run_model, nms_iou = self.compiled_models[stream_count], self.model.nms_iou
        return lambda inputs, min_score, max_detections: [
            apply_nms(*run_model(pixels, max(min_score, NMS_MIN_SCORE)), nms_iou, max_detections, min_score)
            for pixels in inputs
        ]


def encode_metadata(metadata: ModelMetadata, nms_iou: float | None, fixed_shapes: bool) -> dict[str, str]:
    """Return the ONNX metadata properties that `ExportedModel` parses."""
    record = {"format": METADATA_FORMAT, **asdict(metadata), "nms_iou": nms_iou, "fixed_shapes": fixed_shapes}
    return {METADATA_KEY: json.dumps(record)}


def apply_nms(
    boxes: np.ndarray, scores: np.ndarray, nms_iou: float | None, max_detections: int, min_score: float = 0
) -> np.ndarray:
    """Apply per-class NMS without torch, with the same result as `models.detector.select_detections`.

    Args:
        boxes: (n, 4) candidate boxes.
        scores: (n, classes) candidate scores.
        nms_iou: The IoU above which the lower-scoring box is suppressed, or None to suppress nothing.
        max_detections: The maximum number of rows.
        min_score: Candidates at or below it are skipped, which changes no row above it.

    Returns:
        Rows of (x1, y1, x2, y2, score, label), by descending score.
    """
    indices, labels = np.nonzero(scores > np.float32(max(min_score, NMS_MIN_SCORE)))
    order = np.argsort(-scores[indices, labels], kind="stable")[:NMS_MAX_CANDIDATES]
    indices, labels = indices[order], labels[order]
    rows: Any = np.column_stack([boxes[indices], scores[indices, labels], labels])
    if nms_iou is None:
        return rows[:max_detections]
    # (x, y, width, height), offset by class so that boxes of different classes never overlap.
    rectangles: Any = np.hstack([rows[:, :2] + 1e5 * rows[:, 5:], compute_box_sizes(rows[:, :4])])

    candidate_count = 2 * max_detections
    while True:
        kept = cv2.dnn.NMSBoxes(rectangles[:candidate_count], rows[:candidate_count, 4], 0, nms_iou)
        if len(kept) >= max_detections or candidate_count >= len(rows):
            return rows[np.asarray(kept[:max_detections], int)]
        candidate_count *= 3


def has_openvino() -> bool:
    """Return whether OpenVINO is installed, without importing it."""
    return find_spec("openvino") is not None


def has_openvino_bf16() -> bool:
    """Return whether OpenVINO is installed, and this CPU has bfloat16 instructions."""
    return has_openvino() and "BF16" in import_openvino().Core().get_property(
        "CPU", "OPTIMIZATION_CAPABILITIES"
    )


def to_onnx_input(pixels: np.ndarray) -> np.ndarray:
    """Convert (size, size, 3) uint8 `pixels` to the (1, 3, size, size) float32 input `images`."""
    return np.divide(pixels.transpose(2, 0, 1)[None], 255, dtype=np.float32, order="C")


@contextmanager
def suppress_library_messages() -> Iterator[None]:
    """Within the block, hide the warnings and log records of converters, which are for their developers."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)


def compile_onnxruntime(content: bytes, stream_count: int, thread_count: int) -> CompiledModel:
    """Load the ONNX model `content` for `stream_count` callers with `thread_count` threads each."""
    session = create_session(content, stream_count * (thread_count - 1) + 1)  # each caller joins one pool
    input_names = [node.name for node in session.get_inputs()]

    def run_model(pixels: np.ndarray, min_score: float) -> Candidates:
        inputs = dict(zip(input_names, (to_onnx_input(pixels), np.array([min_score], "f")), strict=False))
        (boxes,), (scores,) = session.run(None, inputs)
        return boxes, scores

    return run_model


def compile_openvino(
    content: bytes, stream_count: int, thread_count: int, precision: str = "f32"
) -> CompiledModel:
    """As `compile_onnxruntime`, for OpenVINO. In `precision` bf16, box decoding stays in float32."""
    openvino = import_openvino()
    core = openvino.Core()
    graph = core.read_model(content)
    shape = graph.input(0).partial_shape
    graph.reshape({0: [1, *(shape[axis].get_length() for axis in (1, 2, 3))]})
    processor = openvino.preprocess.PrePostProcessor(graph)
    processor.input(0).tensor().set_element_type(openvino.Type.u8).set_layout(openvino.Layout("NHWC"))
    processor.input(0).model().set_layout(openvino.Layout("NCHW"))
    processor.input(0).preprocess().convert_element_type(openvino.Type.f32).scale(255.0)
    options = get_openvino_options(stream_count, thread_count, precision)
    compiled, thread_local = core.compile_model(processor.build(), "CPU", options), threading.local()
    input_count = len(compiled.inputs)

    def run_model(pixels: np.ndarray, min_score: float) -> Candidates:
        if not hasattr(thread_local, "request"):
            thread_local.request = compiled.create_infer_request()
        outputs = thread_local.request.infer([pixels[None], np.array([min_score], "f")][:input_count])
        return outputs["boxes"][0], outputs["scores"][0]

    return run_model


COMPILERS = {"openvino": compile_openvino, "onnxruntime": compile_onnxruntime}
compile_openvino_bf16 = partial(compile_openvino, precision="bf16")


def get_openvino_options(stream_count: int, thread_count: int, precision: str = "f32") -> dict[str, Any]:
    """Return the options of `compile_model` for `stream_count` callers with `thread_count` threads each."""
    return {
        "INFERENCE_PRECISION_HINT": precision,
        "NUM_STREAMS": str(stream_count),
        "INFERENCE_NUM_THREADS": stream_count * thread_count,
        "ENABLE_CPU_PINNING": False,
    }


def create_session(content: bytes, thread_count: int, optimize: bool = True) -> Any:
    """Return an ONNX Runtime session for the model `content`, with a pool of `thread_count` threads."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = thread_count, 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # Otherwise a model could load external tensors from any file below the working directory.
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.devnull)
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"], enable_fallback=0)


def import_openvino() -> ModuleType:
    """Import OpenVINO without its optional model converter, whose import sends telemetry."""
    if not has_openvino():
        raise InputError("OpenVINO is not installed: pip install openvino")
    converter = "openvino.tools.ovc"
    sys.modules.setdefault(converter, None)  # type: ignore[arg-type]
    try:
        import openvino
    finally:
        if sys.modules[converter] is None:
            del sys.modules[converter]
    return openvino
