"""Writers of small datasets as labelling tools export them, independent of pomona's code."""

import csv
import io
import json
from urllib.parse import quote
from xml.sax.saxutils import escape, quoteattr

from tests.data.builders import WRITERS, write_file, write_images


def format_csv(rows, delimiter=","):
    stream = io.StringIO()
    csv.writer(stream, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return stream.getvalue()


def to_cvat(body, classes=("apple",), task=""):
    labels = "".join(f"<label><name>{escape(name)}</name></label>" for name in classes)
    return f"<annotations>\n<meta><task>{task}<labels>{labels}</labels></task></meta>\n{body}</annotations>\n"


def write_cvat(root, specs, classes=("apple",)):
    write_images(root / "images", specs)
    body = ""
    for spec in specs:
        body += f'<image name={quoteattr(spec.name)} width="{spec.size[0]}" height="{spec.size[1]}">\n'
        for name, x1, y1, x2, y2 in spec.boxes:
            body += f'<box label={quoteattr(name)} xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}"/>\n'
        body += "</image>\n"
    write_file(root / "annotations.xml", to_cvat(body, classes))
    return root


def to_label_studio_values(spec):
    width, height = spec.size
    return [
        {
            "x": 100 * x1 / width,
            "y": 100 * y1 / height,
            "width": 100 * (x2 - x1) / width,
            "height": 100 * (y2 - y1) / height,
            "rotation": 0,
            "rectanglelabels": [name],
        }
        for name, x1, y1, x2, y2 in spec.boxes
    ]


def to_label_studio_annotation(values, size=(64, 48), **fields):
    size_fields = {"original_width": size[0], "original_height": size[1]}
    return {
        "result": [{"id": f"r{index}", "value": value, **size_fields} for index, value in enumerate(values)],
        **fields,
    }


def to_upload_url(name):
    return f"/data/upload/3/1a2b3c4d-{quote(name.replace(' ', '_'))}"


def to_label_studio(specs):
    return [
        {
            "data": {"image": to_upload_url(spec.name)},
            "annotations": [to_label_studio_annotation(to_label_studio_values(spec), spec.size)],
        }
        for spec in specs
    ]


def to_label_studio_min(specs):
    return [
        {
            "image": to_upload_url(spec.name),
            "label": [
                value | {"original_width": spec.size[0], "original_height": spec.size[1]}
                for value in to_label_studio_values(spec)
            ],
            "annotation_id": index,
        }
        for index, spec in enumerate(specs, 1)
    ]


def to_label_studio_csv(specs):
    rows = (
        [task["annotation_id"], task["image"], json.dumps(task["label"])]
        for task in to_label_studio_min(specs)
    )
    return format_csv([["annotation_id", "image", "label"], *rows])


def to_via_regions(spec):
    return [
        {
            "shape_attributes": {"name": "rect", "x": x1, "y": y1, "width": x2 - x1, "height": y2 - y1},
            "region_attributes": {"fruit": name},
        }
        for name, x1, y1, x2, y2 in spec.boxes
    ]


def to_via(specs):
    return {f"{spec.name}-1": {"filename": spec.name, "regions": to_via_regions(spec)} for spec in specs}


def to_via_csv(specs):
    rows = [
        [spec.name, *(json.dumps(region.get(key, {})) for key in ("shape_attributes", "region_attributes"))]
        for spec in specs
        for region in to_via_regions(spec) or [{}]
    ]
    return format_csv([["#filename", "region_shape_attributes", "region_attributes"], *rows])


def to_via3(specs):
    boxes = [(str(index), box) for index, spec in enumerate(specs) for box in spec.boxes]
    return {
        "file": {str(index): {"fname": spec.name} for index, spec in enumerate(specs)},
        "view": {f"v{index}": {"fid_list": [index]} for index in range(len(specs))},
        "attribute": {
            "1": {"aname": "fruit", "options": {str(index): box[0] for index, (_, box) in enumerate(boxes)}}
        },
        "metadata": {
            f"m{index}": {
                "vid": f"v{key}",
                "z": [],
                "xy": [2, x1, y1, x2 - x1, y2 - y1],
                "av": {"1": str(index)},
            }
            for index, (key, (_, x1, y1, x2, y2)) in enumerate(boxes)
        },
    }


def to_csv(specs):
    rows = [[spec.name, *spec.size, *box] for spec in specs for box in spec.boxes or [[""] * 5]]
    return format_csv([["filename", "width", "height", "class", "xmin", "ymin", "xmax", "ymax"], *rows])


def to_supervisely(spec):
    objects = [
        {
            "classTitle": name,
            "geometryType": "polygon",
            "points": {"exterior": [[x1, y1], [x2, y1], [x2, y2]]},
        }
        for name, x1, y1, x2, y2 in spec.boxes
    ]
    return {"size": {"width": spec.size[0], "height": spec.size[1]}, "objects": objects}


def write_supervisely(root, specs, classes=("apple",)):
    write_images(root / "img", specs)
    write_file(root / "meta.json", {"classes": [{"title": name} for name in classes], "tags": []})
    for spec in specs:
        write_file(root / f"ann/{spec.name}.json", to_supervisely(spec))
        write_file(root / f"img_info/{spec.name}.json", {"id": 1})
    return root


def create_writer(file_name, convert_specs):
    """Return a writer of a dataset whose labels are `convert_specs(specs)`, in the file `file_name`."""

    def write_dataset(root, specs, classes=None):
        write_images(root / "images", specs)
        content = convert_specs(specs)
        write_file(root / file_name, content if isinstance(content, str) else json.dumps(content, indent=1))
        return root

    return write_dataset


# A key is the value of dataset.format, then the variant.
ALL_WRITERS = WRITERS | {
    "cvat": write_cvat,
    "supervisely": write_supervisely,
    "label_studio": create_writer("export.json", to_label_studio),
    "label_studio min": create_writer("export.json", to_label_studio_min),
    "label_studio csv": create_writer("export.csv", to_label_studio_csv),
    "via": create_writer("via.json", to_via),
    "via project": create_writer("via.json", lambda specs: {"_via_img_metadata": to_via(specs)}),
    "via 3": create_writer("via.json", to_via3),
    "via csv": create_writer("via.csv", to_via_csv),
    "csv": create_writer("boxes.csv", to_csv),
}
