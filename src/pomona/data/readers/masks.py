"""Instance masks, as MinneApple has them: one per image, in which each object has a distinct value."""

import io
import re
from collections import defaultdict
from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image

from pomona.data import paths
from pomona.data.images import ImageError, read_header, read_image_bytes
from pomona.data.paths import fold_text, get_directory, get_stem
from pomona.data.readers import base
from pomona.data.readers.base import Annotation, ImageLabels, ReadError
from pomona.data.readers.label_file import LabelFile
from pomona.runtime import map_in_threads

_SUFFIXES = (".png", ".tif", ".tiff", ".bmp")  # lossless, so that the values are exact
_DIRECTORY = re.compile(
    r".*masks?|masks?[ _-].*|instances?|labels?|annotations?|gt|ground.?truths?", re.IGNORECASE
)
MASK_STEM_SUFFIX = re.compile(r"[ _.-](mask|instances?)$", re.IGNORECASE)
_VOID_INDEX = 255  # VOC's palette draws object borders with it
_MAX_COMPONENTS_PER_VALUE = 2  # on average; occlusion splits only some objects


def find_masks(image_names: Sequence[str]) -> dict[str, str]:
    """Return the masks among `image_names`, each with its name without the affixes that mark it as a mask."""
    aliases = {}
    for name in (name for name in image_names if paths.get_suffix(name) in _SUFFIXES):
        segments = [
            segment
            for segment in get_directory(name).split("/")
            if segment and not _DIRECTORY.fullmatch(segment)
        ]
        alias = "/".join([*segments, MASK_STEM_SUFFIX.sub("", get_stem(name)) + name[name.rindex(".") :]])
        if alias != name:
            aliases[name] = alias
    stems = {fold_text(get_stem(name)) for name in image_names if name not in aliases}
    has_image: dict[str, list[bool]] = defaultdict(list)
    for name, alias in aliases.items():
        has_image[get_directory(name)].append(fold_text(paths.strip_image_suffix(get_stem(alias))) in stems)
    directories = {directory for directory, flags in has_image.items() if 2 * sum(flags) >= len(flags)}
    return {name: alias for name, alias in aliases.items() if get_directory(name) in directories}


def read_masks(files: Sequence[LabelFile], aliases: dict[str, str]) -> list[ImageLabels]:
    """Return a box for each value of each mask in `files`. `aliases` is the result of `find_masks`."""
    results = list(map_in_threads(_read_mask, files))
    value_count = sum(len(labels.annotations) for labels, _ in results)
    component_count = sum(count for _, count in results)
    is_binary = all(len(labels.annotations) <= 1 for labels, _ in results)
    is_semantic = is_binary or component_count > _MAX_COMPONENTS_PER_VALUE * value_count
    for labels, count in results:
        labels.alias = aliases[labels.file]
        if is_semantic and count > len(labels.annotations):
            message = f"it has {count:,} separate regions but {len(labels.annotations):,} distinct values"
            advice = "give each object a distinct value, since objects that touch cannot be separated"
            labels.add_problem("semantic_masks", f"{message}: {advice}")
    return [labels for labels, _ in results]


def _read_mask(file: LabelFile) -> tuple[ImageLabels, int]:
    """Return the labels in `file`, and the number of connected regions of equal value."""
    from scipy.ndimage import find_objects  # slow to import, and no other format needs it

    labels, component_count = ImageLabels(file.name, is_scalable=True), 0
    try:
        instances = _decode_instances(file)
    except (ReadError, ImageError) as error:
        labels.add_problem("bad_file", str(error))
        return labels, 0
    labels.image_size = instances.shape[1], instances.shape[0]
    for index, (rows, columns) in enumerate(find_objects(instances), 1):
        box = columns.start, rows.start, columns.stop, rows.stop
        labels.annotations.append(Annotation(file.default_class, box, None))
        component_count += cv2.connectedComponents((instances[rows, columns] == index).view(np.uint8))[0] - 1
    return labels, component_count


def _decode_instances(file: LabelFile) -> np.ndarray:
    """Return the (height, width) mask with its objects numbered from 1, and 0 for the background."""
    content = read_image_bytes(file.loader.root / file.name)
    read_header(io.BytesIO(content))  # enforces the size limit
    try:
        image = Image.open(io.BytesIO(content), formats=("PNG", "TIFF", "BMP"))
        if len(image.getbands()) == 1:
            values = np.array(image)
        else:
            colors = np.asarray(image.convert("RGBA"))
            values = (colors[..., :3] @ np.array([2**16, 2**8, 1], np.int32)) * (colors[..., 3] > 0)
    except (OSError, ValueError, SyntaxError) as error:
        raise ReadError("the mask is corrupt, or is not a PNG, TIFF or BMP image") from error
    is_object = values != 0
    if image.mode == "P" and 0 < values.max(initial=0, where=values != _VOID_INDEX) < _VOID_INDEX - 1:
        is_object &= values != _VOID_INDEX
    elif is_object.all():  # the background has another value, such as white
        distinct_values, counts = np.unique(values, return_counts=True)
        is_object = values != distinct_values[counts.argmax()]
    distinct_values, indices = np.unique(values[is_object], return_inverse=True)
    if len(distinct_values) > base.MAX_BOXES:
        raise ReadError(base.TOO_MANY_BOXES)
    instances = np.zeros(values.shape, np.int32)
    instances[is_object] = indices + 1
    return instances
