"""Runs an ONNX detector from any tool, to time it. Its outputs are not interpreted."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from pomona.errors import InputError
from pomona.inference.onnx_engine import (
    MAX_FILE_BYTES,
    create_session,
    get_openvino_options,
    has_openvino,
    import_openvino,
)

INPUT_DTYPES = {
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(uint8)": np.uint8,
    "tensor(int32)": np.int32,
    "tensor(int64)": np.int64,
}
DYNAMIC_SHAPE_OPERATORS = (b"NonZero", b"NonMaxSuppression")


class ImportedOnnxModel:
    """The ONNX file at `path`, with inputs made from the (size, size, 3) uint8 RGB `image`.

    Raises:
        InputError: ONNX Runtime cannot run the file on one image.
    """

    def __init__(self, path: Path, image: np.ndarray) -> None:
        if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is not a file of at most {MAX_FILE_BYTES:,} bytes.")
        self.content = path.read_bytes()
        try:
            # This rejects a model with external tensors, so that it never reaches OpenVINO.
            session = create_session(self.content, 1, optimize=False)
            image_node, *other_nodes = sorted(session.get_inputs(), key=lambda node: -len(node.shape))
            batch, self.height, self.width = _create_image_input(image_node, image)
            self.inputs = {image_node.name: batch}
            for node in other_nodes:  # such as the image's size, which DETRs take
                shape = [size if isinstance(size, int) else 1 for size in node.shape]
                self.inputs[node.name] = np.full(shape, self.height, INPUT_DTYPES[node.type])
            session.run(None, self.inputs)
        except Exception as error:  # ONNX Runtime's exceptions have no narrower base class
            raise InputError(
                f"{path} cannot be run: {' '.join(str(error).split())[:300]} Expected a self-contained ONNX "
                "file whose input is one RGB image."
            ) from None

    def create_call(self, thread_count: int) -> tuple[Callable[[], object], str]:
        """Return a function that runs the graph, and its runtime, chosen as for pomona's own models."""
        if has_openvino() and not any(operator in self.content for operator in DYNAMIC_SHAPE_OPERATORS):
            with suppress(RuntimeError):  # OpenVINO lacks one of its operators
                return self._create_openvino_call(thread_count), "openvino"
        session = create_session(self.content, thread_count)
        return lambda: session.run(None, self.inputs), "onnxruntime"

    def _create_openvino_call(self, thread_count: int) -> Callable[[], object]:
        core = import_openvino().Core()
        graph = core.read_model(self.content)
        graph.reshape({name: list(array.shape) for name, array in self.inputs.items()})
        compiled = core.compile_model(graph, "CPU", get_openvino_options(1, thread_count))
        request = compiled.create_infer_request()
        return lambda: request.infer(self.inputs)


def _create_image_input(node: Any, image: np.ndarray) -> tuple[np.ndarray, int, int]:
    """Return `image` in the layout, size and type of the input `node`, with its height and width."""
    if len(node.shape) != 4 or node.type not in INPUT_DTYPES:
        raise ValueError(f"its input {node.name} is a {node.type} of shape {node.shape}.")
    is_channels_last = node.shape[3] == 3
    sizes = node.shape[1:3] if is_channels_last else node.shape[2:]
    height, width = (size if isinstance(size, int) else len(image) for size in sizes)
    pixels, dtype = cv2.resize(image, (width, height)), INPUT_DTYPES[node.type]
    values = pixels / 255 if np.issubdtype(dtype, np.floating) else pixels
    batch = values[None] if is_channels_last else values.transpose(2, 0, 1)[None]
    return np.ascontiguousarray(batch, dtype), height, width
