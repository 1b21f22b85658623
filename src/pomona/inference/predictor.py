"""Detections for one image or a stream of images, in bounded memory."""

import warnings
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import batched, chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pomona.data.images import FULL_SIZE, ImageError, letterbox_image, resize_to_rgb
from pomona.data.index import Window
from pomona.data.tiling import compute_windows
from pomona.errors import InputError
from pomona.evaluation.tile_merging import merge_tile_detections
from pomona.inference.metadata import ModelMetadata
from pomona.inference.sources import VIDEO_SUFFIXES, Frame, FrameSource, ReadFailure, open_source

SCORE_EPSILON = 1e-6  # a score just below the threshold may be rounded up to it
TILE_SCORE_FRACTION = 0.1  # of the threshold: a low-scoring fragment at a tile boundary extends a merged box

# (inputs, min_score, max_detections) -> one (n, 6) array of (x1, y1, x2, y2, score, label) per input.
# An input is (size, size, 3) uint8 RGB. Rows below `min_score` may be omitted.
type DetectFunction = Callable[[Sequence[np.ndarray], float, int], list[np.ndarray]]


class Engine(ABC):
    """A runtime that executes the network."""

    name: str
    max_streams: int  # the number of concurrent callers that saturates it
    batch_size = 1
    uses_bf16 = False  # known after `create_detect_function`

    @abstractmethod
    def create_detect_function(self, stream_count: int, core_count: int) -> DetectFunction:
        """Return a function that `stream_count` threads may call concurrently, on `core_count` cores."""

    def minimize_startup(self) -> "Engine":
        """Return the engine that starts fastest on the same model, for a single input."""
        return self


@dataclass
class SourceImage:
    """The image of a prediction: its file or its pixels, in `frame`."""

    frame: Frame

    def release_pixels(self, video_path: Path) -> None:
        """Refer to the video instead of one of its frames, so that a list of predictions stays small."""
        self.frame = replace(self.frame, content=video_path)

    def load_pixels(self) -> np.ndarray:
        """Return the BGR image at its full size. Raises InputError if its file has become unreadable."""
        frame, path = self.frame, self.frame.content
        try:
            if frame.index is not None and isinstance(path, Path):  # seeking is inexact in some videos
                if not isinstance(
                    item := next(islice(open_source(path).frames, frame.index, None), None), Frame
                ):
                    raise ImageError(f"it has no frame {frame.index}")
                frame = item
            return frame.decode_image(FULL_SIZE).pixels
        except ImageError as error:
            raise InputError(f"{path} cannot be read again: {error}.") from None


@dataclass(frozen=True, eq=False)
class Prediction:
    """The detections in one image, by descending score, in pixels of the EXIF-oriented image."""

    boxes: np.ndarray  # (n, 4): x1, y1, x2, y2
    scores: np.ndarray
    labels: np.ndarray  # indices into `classes`
    classes: list[str]
    file_name: str  # relative to the source directory; empty for an array or a PIL image
    width: int
    height: int
    frame: int | None  # the index in a video, from 0
    seconds: float | None
    capped: bool  # `max_detections` was reached, so there may be more objects
    source: SourceImage = field(repr=False)

    def __len__(self) -> int:
        return len(self.scores)

    @property
    def names(self) -> list[str]:
        """The class name of each detection."""
        return [self.classes[label] for label in self.labels]

    @property
    def counts(self) -> dict[str, int]:
        """The number of detections by class name."""
        counts = np.bincount(self.labels, minlength=len(self.classes))
        return dict(zip(self.classes, counts.tolist(), strict=True))

    def plot(self) -> Image.Image:
        """Return the image at its full size, with the boxes and scores. A notebook displays it."""
        from pomona.inference.visualization import draw_detections  # it imports this module

        return Image.fromarray(draw_detections(self.source.load_pixels(), self)[..., ::-1])


class TiledInput:
    """A frame that is decoded, tiled, resized and letterboxed exactly as in a run's validation."""

    def __init__(self, frame: Frame, image_size: int, tile_size: int | None) -> None:
        self.frame, self.image_size, self.tile_size = frame, image_size, tile_size
        self.image = frame.decode_image(FULL_SIZE if tile_size else image_size)
        size = self.image.width, self.image.height
        self.windows = compute_windows(*size, tile_size) if tile_size else [Window(0, 0, *size)]

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.letterbox_window, self.windows)

    def letterbox_window(self, window: Window) -> np.ndarray:
        """Return the (image_size, image_size, 3) uint8 RGB network input for one of `windows`."""
        pixels = window.crop_pixels(self.image.pixels) if self.tile_size else self.image.pixels
        resized = resize_to_rgb(pixels, window.width, window.height, self.image_size)
        return letterbox_image(resized, self.image_size)


type Postprocess[Result] = Callable[[TiledInput, Prediction], Result]


def get_prediction(_tiled_input: TiledInput, prediction: Prediction) -> Prediction:
    """Return `prediction`: the postprocessing function that does nothing."""
    return prediction


def get_min_score(metadata: ModelMetadata) -> float:
    """Return the score below which an engine may omit a detection, under the settings `metadata`."""
    return metadata.threshold * TILE_SCORE_FRACTION if metadata.tile else metadata.threshold - SCORE_EPSILON


@dataclass
class Predictor:
    """A model that is ready to predict. `pomona.load` creates one."""

    engine: Engine
    metadata: ModelMetadata
    core_count: int

    def predict(self, image: Any) -> Prediction:
        """Detect objects in `image`: a path, a PIL image, or a (height, width, 3) uint8 RGB array."""
        frame = replace(Frame.from_image(image), white_levels=self.metadata.white_levels)
        path = frame.content
        if isinstance(path, Path) and (path.is_dir() or path.suffix.lower() in VIDEO_SUFFIXES):
            raise InputError(f"{path} is not a single image. Use `stream` for a directory or a video.")
        detect = self.engine.create_detect_function(1, self.core_count)
        (result,) = self._predict_batch([frame], detect, get_prediction)
        if isinstance(result, ReadFailure):
            raise InputError(str(result))
        return result

    def stream(self, source: str | Path) -> Iterator[Prediction]:
        """Yield a prediction per frame of `source`: an image, directory or video. Warns of read errors."""
        for result in self.map_source(open_source(path := Path(source).expanduser()), get_prediction):
            if isinstance(result, ReadFailure):
                warnings.warn(str(result), stacklevel=2)
            else:
                yield result
                if result.frame is not None:
                    result.source.release_pixels(path)

    def map_source[Result](
        self, source: FrameSource, postprocess: Postprocess[Result]
    ) -> Generator[Result | ReadFailure]:
        """Yield `postprocess(tiled_input, prediction)` for each frame of `source`, in order.

        Decoding, the network and `postprocess` run in a pool with one thread per stream.
        """
        stream_count = min(self.engine.max_streams, self.core_count, source.frame_count or self.core_count)
        detect = self.engine.create_detect_function(stream_count, self.core_count)
        levels = self.metadata.white_levels or source.measure_white_levels()
        scaled_frames = (
            replace(f, white_levels=levels) if isinstance(f, Frame) else f for f in source.frames
        )
        pending: deque[Future[list[Result | ReadFailure]]] = deque()
        pool = ThreadPoolExecutor(stream_count)
        try:
            for frames in batched(scaled_frames, 1 if self.metadata.tile else self.engine.batch_size):
                pending.append(pool.submit(self._predict_batch, frames, detect, postprocess))
                if len(pending) > 2 * stream_count:
                    yield from pending.popleft().result()
            while pending:
                yield from pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)

    def _predict_batch[Result](
        self, frames: Sequence[Frame | ReadFailure], detect: DetectFunction, postprocess: Postprocess[Result]
    ) -> list[Result | ReadFailure]:
        metadata, decoded = self.metadata, [self._decode_frame(frame) for frame in frames]
        inputs = chain.from_iterable(item for item in decoded if isinstance(item, TiledInput))
        min_score, batches = get_min_score(metadata), batched(inputs, self.engine.batch_size)
        outputs = chain.from_iterable(detect(batch, min_score, metadata.max_detections) for batch in batches)
        return [
            item
            if isinstance(item, ReadFailure)
            else postprocess(item, self._build_prediction(item, outputs))
            for item in decoded
        ]

    def _decode_frame(self, frame: Frame | ReadFailure) -> TiledInput | ReadFailure:
        if isinstance(frame, ReadFailure):
            return frame
        try:
            return TiledInput(frame, self.metadata.image_size, self.metadata.tile)
        except ImageError as error:
            return ReadFailure(frame.name, str(error))

    def _build_prediction(self, tiled_input: TiledInput, pending: Iterator[np.ndarray]) -> Prediction:
        """Consumes one of the `pending` network outputs per window of `tiled_input`."""
        outputs = [next(pending) for _ in tiled_input.windows]
        threshold, limit = self.metadata.threshold, self.metadata.max_detections
        detections = merge_tile_detections(outputs, tiled_input.windows, tiled_input.image_size)
        boxes, scores, labels = (column[detections.scores >= threshold] for column in detections)
        capped = any(len(rows) == limit and rows[-1, 4] >= threshold for rows in outputs)
        frame, image = tiled_input.frame, tiled_input.image
        origin = frame.name, image.width, image.height, frame.index, frame.seconds
        return Prediction(boxes, scores, labels, self.metadata.classes, *origin, capped, SourceImage(frame))
