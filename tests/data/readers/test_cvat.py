import pytest

from tests.data.builders import (
    BOX,
    ImageSpec,
    get_boxes,
    get_locations,
    get_splits,
    make_image,
    scan_directory,
    write_file,
    write_images,
)
from tests.data.exports import to_cvat

CORNERS = 'xtl="8" ytl="6" xbr="24" ybr="30"'


def test_each_shape_is_bounded_or_reported(scan_labels):
    shapes = [
        '<polygon label="apple" points="8.0,6.0;24,9;9,30"/>',
        '<ellipse label="apple" cx="16" cy="18" rx="12" ry="8" rotation="90"/>',
        '<mask label="apple" rle="0, 384" left="8" top="6" width="16" height="24"/>',
        '<tag label="sunny"/>',
        '<points label="apple" points="1,2"/>',
        '<box label="apple" xtl="1"/>',
    ]
    xml = to_cvat('<image name="a.png">\n{}</image>'.format("\n".join(shapes)), ["pear", "apple"])
    scan = scan_labels("labels.xml", xml)
    assert (get_boxes(scan), scan.classes) == ([BOX] * 3, ["pear", "apple"])
    assert [get_locations(scan, kind) for kind in ("not_a_box", "bad_box")] == [
        [("labels.xml", line)] for line in (8, 9)
    ]


def test_subsets_of_a_project_select_image_and_split(tmp_path):
    subsets, body = {"Train": "apple", "Validation": "pear", "Test": "plum"}, ""
    for subset, name in subsets.items():
        write_file(tmp_path / f"images/{subset}/a.png", make_image(subset))
        body += f'<image name="a.png" subset="{subset}"><box label="{name}" {CORNERS}/></image>'
    write_file(tmp_path / "annotations.xml", to_cvat(body))
    scan = scan_directory(tmp_path)
    pairs = {image.split: scan.classes[image.labels[0]] for image in scan.images}
    assert pairs == {"train": "apple", "val": "pear", "test": "plum"}


@pytest.mark.parametrize(("start", "step"), [(0, 1), (10, 5)])
def test_tracks_label_the_frames_between_keyframes(tmp_path, start, step):
    names = [f"frame_{start + index * step:06d}.PNG" for index in range(7)]
    write_images(tmp_path / "images", map(ImageSpec, names[:4] + names[5:]))
    shapes = (
        f'<box frame="{start + index * step}" xtl="{left}" ytl="6" xbr="24" ybr="30" outside="{outside}"/>'
        for index, left, outside in [(0, 8, 0), (2, 12, 0), (3, 12, 1)]
    )
    task = f"<size>6</size><start_frame>{start}</start_frame><frame_filter>step={step}</frame_filter>"
    write_file(
        tmp_path / "annotations.xml", to_cvat(f'<track label="apple">{"".join(shapes)}</track>', task=task)
    )
    scan = scan_directory(tmp_path)
    lefts = [image.boxes[:, 0].tolist() for image in sorted(scan.images, key=lambda image: image.name)]
    assert lefts == [[8], [10], [12], [], [], []]
    assert [name for name, split in get_splits(scan).items() if split == "left_out"] == names[6:]
    assert get_locations(scan, "missing_image") == []
