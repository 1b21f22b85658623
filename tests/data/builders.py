"""Writers of small datasets in each label format, independent of pomona's code, and accessors for a scan."""

import hashlib
import io
import json
from dataclasses import dataclass, field
from xml.sax.saxutils import escape

import numpy as np
from PIL import Image

from pomona.data.datasets import scan_dataset
from pomona.data.options import parse_options

BOX = ("apple", 8, 6, 24, 30)
ROW = "0 0.25 0.375 0.25 0.5\n"  # BOX as a YOLO row, on an image of 64 × 48


@dataclass
class ImageSpec:
    name: str
    boxes: list = field(default_factory=lambda: [BOX])
    size: tuple = (64, 48)

    @property
    def stem(self):
        return self.name.rsplit(".", 1)[0]


def make_specs(count, prefix="p"):
    return [ImageSpec(f"{prefix}{index}.png") for index in range(count)]


def make_image(key, size=(64, 48), cells=(8, 6)):
    """Return a grid of `cells` random colors, seeded by `key` and interpolated to `size`."""
    rng = np.random.default_rng(list(str(key).encode()))
    colors = rng.integers(20, 220, (cells[1], cells[0], 3), np.uint8)
    return Image.fromarray(colors).resize(size, Image.Resampling.BILINEAR)


def encode_image(image, format="PNG", **options):
    stream = io.BytesIO()
    image.save(stream, format, **options)
    return stream.getvalue()


def encode_with_orientation(image, orientation, format="JPEG"):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encode_image(image, format, exif=exif)


def write_file(path, content):
    """Write an image, a dict (as JSON), text or bytes to `path`, and return `path`."""
    if isinstance(content, Image.Image):
        content = encode_image(content, "PNG" if path.suffix.lower() == ".png" else "JPEG")
    if isinstance(content, dict):
        content = json.dumps(content, indent=1, ensure_ascii=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_images(directory, specs):
    for spec in specs:
        write_file(directory / spec.name, make_image(spec.name, spec.size))


def write_yolo_image(root, name, image):
    """Add `image` to the YOLO dataset at `root`, labelled with ROW."""
    write_file(root / "images" / name, image)
    write_file((root / "labels" / name).with_suffix(".txt"), ROW)


def write_yolo_tiles(root, source, pattern="{source}_{n}.png", step=72):
    """Add 2 × 3 tiles of 96 px, `step` px apart, cut from the image with the key `source`."""
    source_image = make_image(source, (step * 2 + 96, step + 96), cells=(80, 56))
    for row, column in np.ndindex(2, 3):
        tile = source_image.crop((column * step, row * step, column * step + 96, row * step + 96))
        write_yolo_image(
            root, pattern.format(source=source, row=row, column=column, n=3 * row + column), tile
        )


def to_voc(spec):
    objects = "".join(
        f"<object><name>{escape(name)}</name><bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin>"
        f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>\n"
        for name, x1, y1, x2, y2 in spec.boxes
    )
    size = "<size><width>{}</width><height>{}</height></size>".format(*spec.size)
    return f"<annotation>\n<filename>{escape(spec.name)}</filename>\n{size}\n{objects}</annotation>\n"


def to_labelme(spec):
    shapes = [
        {"label": name, "points": [[x1, y1], [x2, y2]], "shape_type": "rectangle"}
        for name, x1, y1, x2, y2 in spec.boxes
    ]
    return {"shapes": shapes, "imagePath": spec.name, "imageWidth": spec.size[0], "imageHeight": spec.size[1]}


def to_coco(specs, classes=("apple",)):
    boxes = [(image_id, box) for image_id, spec in enumerate(specs) for box in spec.boxes]
    return {
        "images": [
            {"id": image_id, "file_name": spec.name, "width": spec.size[0], "height": spec.size[1]}
            for image_id, spec in enumerate(specs)
        ],
        "annotations": [
            {
                "id": index,
                "image_id": image_id,
                "category_id": 3 * classes.index(name),
                "bbox": [x1, y1, x2 - x1, y2 - y1],
            }
            for index, (image_id, (name, x1, y1, x2, y2)) in enumerate(boxes)
        ],
        "categories": [{"id": 3 * label, "name": name} for label, name in enumerate(classes)],
    }


def write_yolo(root, specs, classes=("apple",)):
    write_images(root / "images", specs)
    write_file(root / "data.yaml", "names: " + json.dumps(list(classes), ensure_ascii=False))
    for spec in specs:
        w, h = spec.size
        rows = (
            f"{classes.index(name)} {(x + x2) / 2 / w} {(y + y2) / 2 / h} {(x2 - x) / w} {(y2 - y) / h}\n"
            for name, x, y, x2, y2 in spec.boxes
        )
        write_file(root / "labels" / f"{spec.stem}.txt", "".join(rows))
    return root


def write_voc(root, specs, classes=None):
    write_images(root / "JPEGImages", specs)
    for spec in specs:
        write_file(root / "Annotations" / f"{spec.stem}.xml", to_voc(spec))
    return root


def write_labelme(root, specs, classes=None):
    write_images(root, specs)
    for spec in specs:
        write_file(root / f"{spec.stem}.json", to_labelme(spec))
    return root


def write_coco(root, specs, classes=("apple",)):
    write_images(root / "images", specs)
    write_file(root / "annotations/instances.json", to_coco(specs, classes))
    return root


WRITERS = {"yolo": write_yolo, "voc": write_voc, "labelme": write_labelme, "coco": write_coco}


def scan_directory(root, **options):
    return scan_dataset(root, parse_options(**options))


def get_problems(scan, kind):
    return [problem for problem in scan.problems if problem.kind == kind]


def get_locations(scan, kind):
    return [(problem.file, problem.line) for problem in get_problems(scan, kind)]


def get_boxes(scan, suffix=""):
    """Return the (class, x1, y1, x2, y2) boxes of the one image whose name ends with `suffix`."""
    (image,) = [image for image in scan.images if image.name.endswith(suffix)]
    rows = zip(image.labels, image.boxes.round(6).tolist(), strict=True)
    return [(scan.classes[label], *box) for label, box in rows]


def get_splits(scan):
    return {image.name.rsplit("/")[-1]: image.split for image in scan.images}


def snapshot_directory(root):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and hashlib.sha256(path.read_bytes()).digest())
        for path in [root, *root.rglob("*")]
    }
