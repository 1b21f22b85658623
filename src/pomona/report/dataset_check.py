"""The output of `pomona check`: a summary in the terminal, JSON files, an HTML page and a YOLO export."""

import io
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import yaml
from rich import box
from rich.console import Console
from rich.table import Table

from pomona.data.cache import read_image
from pomona.data.datasets import DatasetScan, count_boxes_by_class
from pomona.data.diagnostics import group_problems
from pomona.data.images import decode_image, encode_jpeg, read_image_bytes
from pomona.data.index import EXCLUDED, SPLITS, encode_coco, encode_yolo
from pomona.data.indexing.scanner import ScannedImage
from pomona.data.paths import escape_unprintable, fold_text, get_directory, get_stem, get_subset, get_suffix
from pomona.data.tiling import SmallBoxStats
from pomona.fileio import write_bytes, write_json, write_text
from pomona.runtime import map_in_threads

PREVIEW_COUNT = 48
_PREVIEW_SIZE = 640
_MAX_PAGE_PROBLEMS = 200  # per kind
_MAX_PRINTED_PROBLEMS = {"error": 20, "warning": 5, "note": 2}  # per kind
_SEVERITY_STYLES = {"error": "bold red", "warning": "yellow", "note": "dim"}
_CLASS_COLORS = ("#ff2fd0", "#00d9ff", "#ffe600", "#ff7a00", "#8f7bff", "#ffffff", "#ff3b3b", "#00ff9d")
_COUNT_TITLES = {"images": "images", "photos": "source images", "boxes": "boxes"}  # by key of check.json


class DatasetCheck:
    """Presents a `scan` and its `small_boxes`. Every output shows the numbers of `summary` (check.json)."""

    def __init__(self, scan: DatasetScan, small_boxes: SmallBoxStats) -> None:
        self.scan, self.small_boxes = scan, small_boxes
        self.verdict = "Ready to train on."
        if any(problem.kind == "mostly_empty" for problem in scan.problems):
            self.verdict = "Training would run, but most images have no boxes: check that they were labelled."
        if scan.blocking_problems:
            self.verdict = f"Training would stop. {scan.format_advice()}".strip()
        tags: dict[str, Counter[str]] = defaultdict(Counter)
        for image in scan.used_images:
            for tag, value in image.tags.items():
                tags[tag][value] += 1
        splits = (*SPLITS, EXCLUDED) if scan.get_split(EXCLUDED) else SPLITS
        self.summary: dict[str, Any] = {
            "format": 1,
            "root": str(scan.root),
            "label_format": scan.format,
            "images": len(scan.images),
            "boxes": sum(len(image.boxes) for image in scan.images),
            "classes": scan.classes,
            "trainable": not scan.blocking_problems,
            "splits": {name: _summarize_split(scan.get_split(name), scan.classes) for name in splits},
            "made_splits": scan.generated_splits,
            "counts": scan.counts,
            "small_boxes": vars(small_boxes),
            "tags": {tag: dict(values.most_common()) for tag, values in tags.items()},
            "problems": [vars(problem) for problem in scan.problems],
        }

    def print_summary(self, console: Console, show_all: bool) -> None:
        """Print the counts, tags and problems to `console`; only a few per kind unless `show_all`."""

        def print_line(text: str = "", style: str | None = None) -> None:
            console.print(escape_unprintable(text), style=style, soft_wrap=True)

        header, *rows = self._format_count_rows()
        table = Table(*header, box=box.SIMPLE_HEAD)
        for column in table.columns[1:]:
            column.justify = "right"
        for index, (title, *counts) in enumerate(rows):
            table.add_row("  " * (index >= len(_COUNT_TITLES)) + escape_unprintable(title), *counts)
        print_line(self.scan.format_summary())
        console.print(table)
        print_line(str(self.small_boxes))
        for tag, values in self._format_tags(max_values=8).items():
            print_line(f"Tag {tag}: {values}")
        for headline, group in group_problems(self.scan.problems):
            severity = group[0].severity
            printed = group if show_all else group[: _MAX_PRINTED_PROBLEMS[severity]]
            print_line()
            print_line(f"[{severity}] {headline}", _SEVERITY_STYLES[severity])
            for problem in printed:
                print_line(f"  {problem}")
            if len(group) > len(printed):
                print_line(f"  and {len(group) - len(printed):,} more, which --all lists")
        print_line()
        print_line(self.verdict, "bold")

    def write_files(self, directory: Path) -> None:
        """Write check.json, annotations.json, label_sizes.png and check.html to `directory`."""
        write_json(directory / "check.json", self.summary)
        annotations = encode_coco(self.scan.images, self.scan.classes)
        write_json(directory / "annotations.json", annotations, indent=None)
        plot = _plot_box_histograms(self.scan.used_images)
        write_bytes(directory / "label_sizes.png", plot)
        write_text(directory / "check.html", self.render_page(plot))

    def render_page(self, plot: bytes) -> str:
        """Return a self-contained HTML page with the PNG `plot` and previews of images with their boxes."""
        from pomona.report.templates import create_environment  # the terminal output does not need Jinja

        def encode_preview(image: ScannedImage) -> bytes:
            pixels = read_image(self.scan.root, image, _PREVIEW_SIZE)
            return encode_jpeg(cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), 75)

        captions = _select_previews(self.scan)
        jpegs = map_in_threads(encode_preview, list(captions))
        template = create_environment().get_template("dataset_check.html")
        return template.render(
            **vars(self),
            rows=self._format_count_rows(),
            tags=self._format_tags(max_values=30),
            plot=plot,
            problems=group_problems(self.scan.problems),
            max_problems=_MAX_PAGE_PROBLEMS,
            previews=list(zip(captions, captions.values(), jpegs, strict=True)),
            colors=_CLASS_COLORS,
        )

    def _format_count_rows(self) -> list[list[str]]:
        """Return a header and rows of counts, with one column per split."""
        splits = self.summary["splits"].values()
        rows = [["", *(name.replace(EXCLUDED, "excluded") for name in self.summary["splits"])]]
        rows += [[title, *(f"{split[key]:,}" for split in splits)] for key, title in _COUNT_TITLES.items()]
        return rows + [
            [name, *(f"{split['by_class'][name]:,}" for split in splits)] for name in self.scan.classes
        ]

    def _format_tags(self, max_values: int) -> dict[str, str]:
        """Return each tag's `max_values` most frequent values, with their image counts."""
        return {
            tag: ", ".join(f"{value} ({count:,})" for value, count in list(counts.items())[:max_values])
            + f" and {len(counts) - max_values:,} more" * (len(counts) > max_values)
            for tag, counts in self.summary["tags"].items()
        }


def _summarize_split(images: list[ScannedImage], classes: list[str]) -> dict[str, Any]:
    box_counts = count_boxes_by_class(images, classes)
    return {
        "images": len(images),
        "photos": len({image.group_id for image in images}),
        "boxes": sum(box_counts),
        "by_class": dict(zip(classes, box_counts, strict=True)),
    }


def _select_previews(scan: DatasetScan) -> dict[ScannedImage, str]:
    """Return images with captions: a few per kind of problem, a few rotated ones, then an even sample."""
    by_name = {image.name: image for image in scan.images}
    captions: dict[ScannedImage, str] = {}
    for _, group in group_problems(scan.problems):
        for problem in [problem for problem in group if (problem.image or problem.file) in by_name][:4]:
            captions.setdefault(by_name[problem.image or problem.file], escape_unprintable(problem.message))
    for image in [image for image in scan.images if image.has_exif_orientation][:6]:
        captions.setdefault(image, "its EXIF orientation was applied")
    captions = dict(list(captions.items())[: PREVIEW_COUNT * 2 // 3])
    others = [image for image in scan.images if image not in captions]
    sample_size = min(len(others), PREVIEW_COUNT - len(captions))
    return captions | {others[index * len(others) // sample_size]: "" for index in range(sample_size)}


def _plot_box_histograms(images: list[ScannedImage]) -> bytes:
    """Return a PNG of box sizes and centers. Histograms cost the same to draw for any number of boxes."""
    from matplotlib.colors import LogNorm  # slow to import, and the terminal output does not need it
    from matplotlib.figure import Figure

    normalized = (image.boxes / ([image.width, image.height] * 2) for image in images)
    x1, y1, x2, y2 = np.concatenate([np.empty((0, 4)), *normalized]).T
    figure = Figure(figsize=(9.6, 4), dpi=150, layout="constrained")
    sizes, centers = figure.subplots(1, 2)
    max_size = max((x2 - x1).max(initial=0.01), (y2 - y1).max(initial=0.01))
    panels = [(sizes, x2 - x1, y2 - y1, max_size), (centers, (x1 + x2) / 2, (y1 + y2) / 2, 1)]
    for axes, xs, ys, limit in panels:
        counts, edges, _ = np.histogram2d(ys, xs, bins=50, range=[[0, limit]] * 2)
        norm = LogNorm(1, max(10, counts.max()))
        mesh = axes.pcolormesh(edges, edges, np.ma.masked_equal(counts, 0), norm=norm, cmap="viridis_r")
        figure.colorbar(mesh, label="boxes", format="%d")
        axes.set_aspect("equal")
    sizes.set(title="Box sizes", xlabel="box width / image width", ylabel="box height / image height")
    centers.set(title="Box centers", xlabel="x / image width", ylabel="y / image height", ylim=(1, 0))
    figure.savefig(stream := io.BytesIO(), format="png")
    return stream.getvalue()


def export_yolo(scan: DatasetScan, output_directory: Path) -> None:
    """Write the used images of `scan` and their splits as a YOLO dataset, in the new `output_directory`.

    Images are copied, not linked, because some tools rewrite their input files.
    """
    with tempfile.TemporaryDirectory(dir=output_directory.parent, prefix=".export") as temporary_directory:
        staging = Path(temporary_directory) / output_directory.name

        def write_file(name: str, content: bytes) -> None:  # no fsync: the directory is renamed as a whole
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / name).write_bytes(content)

        used_keys: set[str] = set()
        for image in scan.used_images:
            name = f"{image.split}/{get_subset(get_directory(image.name))}/{get_stem(image.name)}"
            while fold_text(name) in used_keys:
                name += "+"
            used_keys.add(fold_text(name))
            content = read_image_bytes(scan.root / (image.embedded_in or image.name))
            # Not every tool applies the orientation, scales over 8 bits per sample, or decodes AVIF.
            if image.has_exif_orientation or image.white_levels or get_suffix(image.name) == ".avif":
                pixels = decode_image(content, max(image.width, image.height), image.white_levels).pixels
                write_file(f"images/{name}.jpg", encode_jpeg(pixels, 98))
            else:
                write_file(f"images/{name}{get_suffix(image.name)}", content)
            boxes, labels = image.boxes[~image.is_crowd], image.labels[~image.is_crowd]
            write_file(f"labels/{name}.txt", encode_yolo(boxes, labels, image.width, image.height).encode())
        config = {split: f"images/{split}" for split in SPLITS} | {"names": dict(enumerate(scan.classes))}
        write_file("data.yaml", yaml.safe_dump(config, allow_unicode=True, sort_keys=False).encode())
        staging.rename(output_directory)
