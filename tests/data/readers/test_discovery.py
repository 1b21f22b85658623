import json
import struct
import tempfile
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from pomona.data.cache import open_image_cache
from pomona.data.datasets import load_directory_dataset
from pomona.data.readers.base import Annotation, ImageLabels
from pomona.data.readers.discovery import LABEL_FORMATS, LabelFormat
from tests.data.builders import (
    BOX,
    ROW,
    ImageSpec,
    get_boxes,
    get_locations,
    make_image,
    make_specs,
    scan_directory,
    to_coco,
    to_labelme,
    write_file,
    write_images,
)
from tests.data.exports import (
    ALL_WRITERS,
    to_label_studio,
    to_label_studio_min,
    to_supervisely,
    to_via,
    to_via3,
)


def make_png_header(side):
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0), b"IDAT", b"IEND"]
    framed = (
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


ENTITIES = "".join(f'<!ENTITY e{level + 1} "{f"&e{level};" * 10}">' for level in range(12))


ALIASES = "".join(f"a{level + 1}: &a{level + 1} [{f'*a{level},' * 10}]\n" for level in range(12))


LIMIT_CASES = {
    "entities": (
        "a.xml",
        f'<!DOCTYPE a [<!ENTITY e0 "x">{ENTITIES}]><annotation>&e12;</annotation>',
        "entities",
    ),
    "external": (
        "a.xml",
        '<!DOCTYPE a [<!ENTITY e SYSTEM "a.png">]><annotation>&e;</annotation>',
        "entities",
    ),
    "deep xml": ("a.xml", "<a>" * 10_000, "depth"),
    "long yaml": ("data.yaml", "#" * 300_000, "0.25 MB"),
    "deep json": ("a.json", "[" * 500_000, "too deeply"),
    "deep yaml": ("data.yaml", "- " * 5000, "too deeply"),
    "brackets": ("data.yaml", "names: " + "[" * 5000, "100 brackets"),
    "aliases": ("data.yaml", f"a0: &a0 x\n{ALIASES}names: *a12", "list of names"),
    "class id": ("a.txt", "1000000000 .5 .5 .1 .1", "9,999"),
    "boxes": ("a.txt", ROW * 10_001, "10,000 boxes"),
    "lines": ("a.txt", "\n" * 1_000_001, "1,000,000 lines"),
    "large image": ("b.png", make_png_header(13_000), "150 megapixels"),
    "huge image": ("b.png", make_png_header(2**30), "150 megapixels"),
}


CLASSES = ("a<b & c", "no", "pear", "青苹果")


STEMS = ("IMG_1", "IMG_2", "a.b.c", "tree (1)", "果园", "0276", "x y", "é")


@st.composite
def draw_spec(draw, stem):
    size = draw(st.tuples(st.integers(16, 90), st.integers(16, 90)))
    spans = [
        st.lists(st.integers(0, 4 * side), min_size=2, max_size=2, unique=True).map(sorted) for side in size
    ]
    boxes = draw(st.lists(st.tuples(st.sampled_from(CLASSES), *spans), max_size=4))
    suffix = draw(st.sampled_from([".png", ".jpg", ".JPG", ".jpeg"]))
    return ImageSpec(
        stem + suffix, [(name, x[0] / 4, y[0] / 4, x[1] / 4, y[1] / 4) for name, x, y in boxes], size
    )


DATASETS = st.lists(st.sampled_from(STEMS), min_size=1, unique=True).flatmap(
    lambda stems: st.tuples(*map(draw_spec, stems))
)


def generate_mutations(node):
    """Yield copies of `node` in which one value is replaced by a value of another type."""
    yield from (None, "x", -1, 1e999, 10**400, [], [[]], {}, [{"a": []}])
    if isinstance(node, dict):
        yield from ({**node, key: new} for key in node for new in generate_mutations(node[key]))
    elif isinstance(node, list) and node:
        yield from ([new, *node[1:]] for new in generate_mutations(node[0]))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("case", LIMIT_CASES)
def test_input_beyond_a_limit_is_rejected(tmp_path, case):
    name, content, message = LIMIT_CASES[case]
    write_file(tmp_path / "a.png", make_image("a"))
    write_file(tmp_path / (name if name.startswith("a.") else "a.txt"), ROW)
    write_file(tmp_path / name, content)
    assert [problem.file for problem in scan_directory(tmp_path).errors if message in problem.message] == [
        name
    ]


@settings(max_examples=6, deadline=None, derandomize=True, database=None, phases=[Phase.generate])
@given(DATASETS)
def test_all_formats_read_a_dataset_identically(specs):
    classes = sorted({box[0] for spec in specs for box in spec.boxes})
    results = []
    for name, write_dataset in ALL_WRITERS.items():
        with tempfile.TemporaryDirectory() as directory:
            scan = scan_directory(write_dataset(Path(directory), specs, classes))
        assert (scan.format, scan.classes, len(scan.images)) == (name.split()[0], classes, len(specs))
        for spec in specs:
            assert get_boxes(scan, spec.name) == spec.boxes
        results.append(
            [
                (image.digest, image.width, image.height, image.split, image.group_id, image.tags)
                for image in scan.images
            ]
        )
    assert all(result == results[0] for result in results)


@pytest.mark.parametrize(
    ("directory", "images", "rows", "without_area"),
    [
        ("formats/tomato-phone-yolo", 13, 141, 1),
        ("formats/tomato-camera-voc", 3, 36, 0),
        ("formats/fruit-labelme", 18, 31, 0),
        ("formats/fruit-nuts-coco", 18, 165, 0),
        ("formats/strawberry-roboflow", 21, 181, 0),
    ],
)
def test_real_samples_have_known_counts(real_data, directory, images, rows, without_area):
    dataset = load_directory_dataset(str(real_data / directory))
    assert (len(dataset.images), dataset.counts["boxes_read"]) == (images, rows)
    assert sum(len(image.boxes) for image in dataset.images) == rows - without_area
    cache = open_image_cache(dataset, 64)
    assert {max(cache[image].shape) for image in dataset.images} == {64}


@pytest.mark.parametrize("format_key", [key for key in ALL_WRITERS if key != "yolo"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_file_with_bom_and_crlf_is_read(tmp_path, format_key, encoding):
    box = ("苹果", *BOX[1:])
    for path in ALL_WRITERS[format_key](tmp_path, [ImageSpec("a.png", [box])], ["苹果"]).rglob("*.*"):
        if path.suffix != ".png":
            write_file(path, path.read_text("utf-8").replace("\n", "\r\n").encode(encoding))
    assert get_boxes(scan_directory(tmp_path)) == [box]


@pytest.mark.parametrize(
    "document",
    [
        *(convert(ImageSpec("a.png")) for convert in (to_labelme, to_supervisely)),
        *(
            convert([ImageSpec("a.png")])
            for convert in (to_coco, to_label_studio, to_label_studio_min, to_via, to_via3)
        ),
    ],
)
def test_json_value_of_any_type_raises_no_exception(tmp_path, document):
    write_file(tmp_path / "a.png", make_image("a"))
    for index, mutation in enumerate(generate_mutations(document)):
        write_file(tmp_path / f"{index}/a.json", json.dumps(mutation))
    scan = scan_directory(tmp_path)
    assert scan.problems
    assert all(np.isfinite(image.boxes).all() for image in scan.images)


def test_new_format_needs_only_a_reader_and_a_table_entry(tmp_path, monkeypatch):
    def read_labels(file):
        rows = [(line, text.split(",")) for line, text in file.loader.read_lines(file.name)]
        return [
            ImageLabels(
                file.name,
                image,
                is_multi_image=True,
                annotations=[Annotation(name, tuple(map(float, box)), line)],
            )
            for line, (image, name, *box) in rows
        ]

    monkeypatch.setitem(
        LABEL_FORMATS, "csv", LabelFormat("CSV boxes", (".csv",), read_labels, is_multi_image=True)
    )
    write_images(tmp_path, make_specs(2))
    write_file(tmp_path / "boxes.csv", "p0.png,apple,8,6,24,30\n")
    scan = scan_directory(tmp_path)
    assert (scan.format, get_boxes(scan, "p0.png")) == ("csv", [BOX])
    assert get_locations(scan, "unlabelled_left_out") == [("p1.png", None)]
