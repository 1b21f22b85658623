"""The output files of `pomona predict`. Each image is written as it arrives, so memory stays bounded."""

import csv
import io
import json
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from pomona.data.images import encode_jpeg
from pomona.data.index import encode_yolo
from pomona.data.paths import fold_text
from pomona.errors import InputError
from pomona.evaluation.matching import Detections
from pomona.fileio import open_atomic, write_bytes, write_json, write_text
from pomona.inference.predictor import Prediction, Predictor, TiledInput
from pomona.inference.sources import Frame, FrameSource, ReadFailure, open_source
from pomona.inference.visualization import draw_prediction, open_video_writer
from pomona.runs.run_directory import FORMAT_VERSION

logger = logging.getLogger(__name__)

LABEL_FORMATS = ("yolo", "labelme")
LABEL_README = """These images are model-labelled: `pomona predict` made the labels.
Nobody has checked them. Correct them before you train or test on them.
"""


@dataclass
class PredictionStats:
    """The totals of one `pomona predict`."""

    image_count: int = 0
    class_counts: Counter[str] = field(default_factory=Counter)
    capped_count: int = 0  # images that reached `max_detections`
    failures: list[ReadFailure] = field(default_factory=list)


class OutputDirectory:
    """`--out`. Replaces the files of a previous prediction, but never labels, which may hold corrections."""

    def __init__(self, path: Path, draw_images: bool, label_format: str | None) -> None:
        self.path, self.draw_images, self.label_format = path, draw_images, label_format
        self.record_file, self.image_directory = path / "predict.json", path / "pictures"
        self.table_files = path / "predictions.json", path / "counts.csv"
        if path.exists() and not path.is_dir():
            raise InputError(f"--out {path} is a file; expected a directory.")
        if label_format and (path / label_format).exists():
            raise InputError(f"{path / label_format} exists, and may hold corrections. Use another --out.")
        for output in (*self.table_files, self.image_directory):
            if output.exists() and not self.record_file.exists():
                raise InputError(f"{output} exists, and is not from `pomona predict`. Use another --out.")

    def open_source(self, path: Path) -> FrameSource:
        """Open the source `path`, excluding this directory's outputs."""
        if path.resolve().is_relative_to(self.image_directory.resolve()):
            raise InputError(f"{path} would be overwritten. Use another --out.")
        return open_source(path, [self.image_directory, *(self.path / name for name in LABEL_FORMATS)])

    def write_predictions(
        self, predictor: Predictor, source: FrameSource, on_frame: Callable[[], object] = lambda: None
    ) -> PredictionStats:
        """Run `predictor` on `source` and write every output. Calls `on_frame` once per frame."""
        classes, stats = predictor.metadata.classes, PredictionStats()
        if not self.record_file.exists():
            write_json(self.record_file, {"format": FORMAT_VERSION, "status": "interrupted"})
        label_writer = LabelWriter(self.path / self.label_format, classes) if self.label_format else None
        with ExitStack() as stack:
            json_file, csv_file = (stack.enter_context(open_atomic(path)) for path in self.table_files)
            table_writer = TableWriter(json_file, csv_file, classes, source.frame_rate is not None)
            if source.frame_rate and self.draw_images:
                video_path = (self.image_directory / source.name).with_suffix(".mp4")
                write_frame = stack.enter_context(open_video_writer(video_path, source.frame_rate))
            results = stack.enter_context(closing(predictor.map_source(source, self._draw_frame)))
            for image_id, result in enumerate(results, 1):
                on_frame()
                if isinstance(result, ReadFailure):
                    stats.failures.append(result)
                    logger.warning("Cannot read %s", result)
                    continue
                frame, prediction, pixels = result
                table_writer.write_prediction(image_id, prediction)
                if label_writer:
                    label_writer.write_labels(frame, prediction)
                if pixels is not None:
                    write_frame(pixels)
                stats.image_count += 1
                stats.capped_count += prediction.capped
                stats.class_counts.update(prediction.counts)
            if not stats.image_count:
                raise InputError("No image could be read.")
            table_writer.close()
        record = {"format": FORMAT_VERSION, **asdict(predictor.metadata), "engine": predictor.engine.name}
        record["bf16"] = predictor.engine.uses_bf16
        record |= {"status": "finished", "images": stats.image_count, "counts": stats.class_counts}
        record |= {"capped": stats.capped_count, "unreadable": list(map(asdict, stats.failures))}
        write_json(self.record_file, record)
        return stats

    def _draw_frame(self, tiled_input: TiledInput, prediction: Prediction) -> tuple[Frame, Prediction, Any]:
        """Writes an annotated image, but returns an annotated video frame, which must be written in order."""
        pixels = draw_prediction(tiled_input, prediction) if self.draw_images else None
        if pixels is not None and prediction.frame is None:
            # The suffix is appended, so that a.png and a.jpg do not collide.
            suffix = "" if prediction.file_name.lower().endswith((".jpg", ".jpeg")) else ".jpg"
            with open_atomic(
                self.image_directory / f"{prediction.file_name}{suffix}", durable=False
            ) as stream:
                stream.write(encode_jpeg(pixels, 90))
            pixels = None
        return tiled_input.frame, prediction, pixels


class TableWriter:
    """Streams predictions.json to `json_file` and counts.csv to `csv_file`."""

    def __init__(self, json_file: BinaryIO, csv_file: BinaryIO, classes: list[str], is_video: bool) -> None:
        self.json_file, self.csv_file, self.is_video, self.separator = json_file, csv_file, is_video, b"\n"
        json_file.write(b"[")
        video_columns = ["frame", "seconds"] * is_video
        self._write_csv_row(["file_name", *video_columns, "count", *(f"count_{name}" for name in classes)])

    def write_prediction(self, image_id: int, prediction: Prediction) -> None:
        """Append `prediction` to both files, under the COCO id `image_id`."""
        name, video_cells = prediction.file_name, [prediction.frame, prediction.seconds] * self.is_video
        origin = {"file_name": name} | ({"frame": prediction.frame} if self.is_video else {})
        for row in Detections(prediction.boxes, prediction.scores, prediction.labels).to_coco(image_id):
            self.json_file.write(self.separator + json.dumps(row | origin).encode())
            self.separator = b",\n"
        prefix = "./" if name.startswith(tuple("=+-@\t\r")) else ""  # a spreadsheet evaluates =a.jpg
        self._write_csv_row([prefix + name, *video_cells, len(prediction), *prediction.counts.values()])

    def close(self) -> None:
        """Terminate the JSON array."""
        self.json_file.write(b"\n]\n")

    def _write_csv_row(self, cells: Sequence[Any]) -> None:
        csv.writer(text := io.StringIO()).writerow(cells)
        self.csv_file.write(text.getvalue().encode(errors="backslashreplace"))


@dataclass
class LabelWriter:
    """Writes a model-labelled dataset to `path`, whose last component is one of `LABEL_FORMATS`.

    Each image is copied beside its labels, since labelling tools write into the directory that they open.
    """

    path: Path
    classes: list[str]
    used_stems: set[str] = field(default_factory=set)

    def write_labels(self, frame: Frame, prediction: Prediction) -> None:
        """Write the image of `frame`, and `prediction` as its label file."""
        if not self.used_stems:
            write_text(self.path / "README.md", LABEL_README)
            if self.path.name == "yolo":
                write_text(self.path / "classes.txt", "".join(f"{name}\n" for name in self.classes))
            self.used_stems.add("classes")
        name = PurePosixPath(frame.name)
        stem = str(name.with_suffix(""))
        if isinstance(frame.content, Path):
            suffix, content = name.suffix, frame.content.read_bytes()
        else:
            stem, suffix, content = f"{stem}_{frame.index:06}", ".jpg", encode_jpeg(frame.content, 98)
        while fold_text(stem) in self.used_stems:  # a.jpg and a.png would share a label file
            stem += "+"
        self.used_stems.add(fold_text(stem))
        write_bytes(image_path := self.path / f"{stem}{suffix}", content)
        if self.path.name == "yolo":
            text = encode_yolo(prediction.boxes, prediction.labels, prediction.width, prediction.height)
            write_text(self.path / f"{stem}.txt", text)
        else:
            write_text(self.path / f"{stem}.json", _encode_labelme(prediction, image_path.name))


def _encode_labelme(prediction: Prediction, image_name: str) -> str:
    shapes: list[dict[str, object]] = []
    for name, box, score in zip(prediction.names, prediction.boxes.tolist(), prediction.scores, strict=True):
        shape = {"label": name, "points": [box[:2], box[2:]], "group_id": None}
        shape["description"] = f"model-labelled, confidence {score:.2f}"
        shapes.append(shape | {"shape_type": "rectangle", "flags": {}})
    record: dict[str, object] = {
        "version": "5.0.0",
        "flags": {},
        "shapes": shapes,
        "imagePath": image_name,
        "imageData": None,
    }
    return json.dumps(record | {"imageHeight": prediction.height, "imageWidth": prediction.width}, indent=2)
