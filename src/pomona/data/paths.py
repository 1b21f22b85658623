"""Lists a dataset's files, and interprets their names.

A *name* is a path relative to the dataset's root, with forward slashes on every platform.
"""

import os
import re
import time
import unicodedata
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from pomona.errors import InputError

MAX_FILES = 1_000_000
IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".tif", ".tiff", ".webp", ".avif"}
UNSUPPORTED_SUFFIXES = {".heic", ".heif", ".gif", ".dng", ".nef", ".cr2", ".cr3", ".arw", ".jp2"}
CLASS_LIST_SUFFIXES = {".names", ".labels"}
TABLE_SUFFIXES = (".csv", ".tsv")
TEXT_SUFFIXES = {".txt", ".xml", ".json", ".yaml", ".yml", *TABLE_SUFFIXES} | CLASS_LIST_SUFFIXES
# Files that often hold labels. They are listed only so that a message can name them.
UNSUPPORTED_LABEL_SUFFIXES = {
    *(
        ".jsonl",
        ".ndjson",
        ".geojson",
        ".manifest",
        ".xlsx",
        ".xls",
        ".ods",
        ".parquet",
        ".tfrecord",
        ".record",
    ),
    *(".mat", ".h5", ".hdf5", ".npz", ".pkl", ".shp", ".roi", ".zip"),
}
_LISTED_SUFFIXES = IMAGE_SUFFIXES | UNSUPPORTED_SUFFIXES | TEXT_SUFFIXES | UNSUPPORTED_LABEL_SUFFIXES
_IGNORED_NAMES = {"__macosx", "@eadir", "$recycle.bin", "system volume information", "lost+found"}
_IGNORED_PREFIXES = (".", "~$", "segmentationclass", "segmentationobject")  # hidden files, VOC's masks
# Files that identify a directory as pomona's output or a Python environment.
_NON_DATA_MARKERS = (
    {"check.json", "check.html"},
    {"config.yaml", "result.json"},
    {"truth.json", "predictions.json"},
    {"counts.csv", "predictions.json"},
    {"report.json", "report.html"},
    {"pyvenv.cfg"},
)
# Other YOLO trainers write plots to a directory named `train`, and predictions that look like labels.
_TRAINER_OUTPUT_PATH = re.compile(r"(.*/)?(runs/(detect|segment|obb|pose|classify|train|val|test)|wandb)/")
_TRAINER_OUTPUT_MARKERS = ({"args.yaml", "weights"}, {"opt.yaml", "hyp.yaml"})

_SPLIT_TOKENS = {
    **dict.fromkeys(["train", "training", "trainset", "训练", "训练集"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "validate", "valset", "验证", "验证集"], "val"),
    **dict.fromkeys(["test", "testing", "testset", "测试", "测试集"], "test"),
    "trainval": "trainval",
}
# A role token states the type of file in a directory, and does not identify a subset of the images.
_ROLE_TOKEN = re.compile(
    r"(jpeg)?images?|imgs?|photos?|pictures?|labels?|annotations?|anns?|xmls?|txts?|jsons?|obj|data|set"
    r"|yolo|voc|coco|labelme|图片|图像|标签|标注"
)
# These match the `_images` of `pear_images`, and the `_train` of `pear_train`.
ROLE_AFFIX, SPLIT_AFFIX = (
    re.compile(rf"[ _.-]*(?<![a-z])(?:{tokens})(?![a-z])", re.IGNORECASE)
    for tokens in (_ROLE_TOKEN.pattern, "|".join(sorted(_SPLIT_TOKENS, reverse=True)))
)


@dataclass
class FileListing:
    """The image and text files below `root`."""

    root: Path
    stamps: dict[str, str] = field(default_factory=dict)  # size and timestamps, by name, sorted
    stable_time: float = 0  # from this Unix time on, every edit changes the file's stamp
    trainer_outputs: list[str] = field(default_factory=list)  # skipped directories of other trainers

    def add_file(self, name: str, status: os.stat_result) -> None:
        """Record the file `name` with the stamp of its `status`."""
        self.stamps[name] = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        resolution = 0.02 if status.st_ctime_ns % 10**9 or status.st_mtime_ns % 10**9 else 2
        self.stable_time = max(self.stable_time, max(status.st_mtime, status.st_ctime) + resolution)

    def filter_by_suffix(self, *suffixes: str) -> list[str]:
        """Return the sorted names that have one of the lowercase `suffixes`."""
        return [name for name in self.stamps if get_suffix(name) in suffixes]

    def wait_until_stable(self) -> None:
        """Sleep until the file system's clock has advanced, so that content read next may be cached."""
        time.sleep(min(2, max(0, self.stable_time - time.time())))


def list_files(root: Path) -> FileListing:
    """Walk `root` once, following links and skipping hidden files and the output of other programs."""
    if root.is_file() and root.suffix.lower() in (".yaml", ".yml"):
        raise InputError(
            f"{root} is not a directory. Pass the directory that contains the images, the labels and "
            f"{root.name}: probably {root.absolute().parent}"
        )
    if not root.is_dir():
        raise InputError(f"{root} is not a directory." if root.exists() else f"There is no directory {root}.")
    listing, entry_count = FileListing(root), 0
    pending: list[tuple[str, tuple[str, ...]]] = [("", ())]
    while pending:
        prefix, ancestors = pending.pop()
        if (real_path := os.path.realpath(root / prefix)) in ancestors:  # a cyclic link
            continue
        try:
            entries = list(os.scandir(real_path))
            contains = {entry.name for entry in entries}.issuperset
            if prefix and any(map(contains, _NON_DATA_MARKERS)):
                continue
            has_trainer_files = any(map(contains, _TRAINER_OUTPUT_MARKERS))
            if prefix and (has_trainer_files or _TRAINER_OUTPUT_PATH.fullmatch(prefix)):
                listing.trainer_outputs.append(prefix.rstrip("/"))
                continue
            if (entry_count := entry_count + len(entries)) > MAX_FILES:
                raise InputError(f"{root} exceeds the limit of {MAX_FILES:,} files.")
            for entry in entries:
                if entry.name.lower().startswith(_IGNORED_PREFIXES) or entry.name.lower() in _IGNORED_NAMES:
                    continue
                if entry.is_dir():
                    pending.append((f"{prefix}{entry.name}/", (*ancestors, real_path)))
                elif get_suffix(entry.name) in _LISTED_SUFFIXES and entry.is_file():
                    listing.add_file(prefix + entry.name, entry.stat())
        except OSError as error:
            raise InputError(f"{error.filename} cannot be read: {error.strerror}.") from error
    listing.stamps = dict(sorted(listing.stamps.items()))
    return listing


def fold_text(text: str) -> str:
    """Return a comparison key for `text` that ignores letter case, spacing and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def normalize_text(text: str) -> str:
    """Return `text` for display: with single spaces, and in NFC, since macOS stores names decomposed."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def escape_unprintable(text: str) -> str:
    """Escape the control characters in `text`, so that it cannot send commands to a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def normalize_path(path: str) -> str:
    """Convert a `path` from any platform to a name, dropping its `.` and `..` segments."""
    segments = path.strip().replace("\\", "/").split("/")
    return "/".join(segment for segment in segments if segment not in ("", ".", ".."))


def get_directory(name: str) -> str:
    """Return the directory of `name`, or "" in the root."""
    return name.rpartition("/")[0]


def get_file_name(name: str) -> str:
    """Return the last segment of `name`."""
    return name.rpartition("/")[2]


def get_stem(name: str) -> str:
    """Return the last segment of `name`, without its suffix."""
    return get_file_name(name).rsplit(".", 1)[0]


def get_suffix(name: str) -> str:
    """Return the lowercase suffix of `name`, including the dot."""
    return get_file_name(name)[len(get_stem(name)) :].lower()


def is_tags_file(name: str) -> bool:
    """Return whether `name` is a default name of the tags file."""
    return get_stem(name).lower() == "tags" and get_suffix(name) in TABLE_SUFFIXES


def strip_image_suffix(name: str) -> str:
    """Return the last segment of `name` without an image suffix. `tree.2` keeps its `.2`."""
    return get_stem(name) if get_suffix(name) in IMAGE_SUFFIXES else get_file_name(name)


@lru_cache(maxsize=4096)
def parse_split_name(segment: str, lenient: bool = False) -> str:
    """Return the split in a `segment` such as `val2017`, else "". If `lenient`, `pear_val` has one too."""
    tokens = re.findall(r"[^\W\d_]+", fold_text(segment))
    tokens = [token for token in tokens if not _ROLE_TOKEN.fullmatch(token)]
    splits = {_SPLIT_TOKENS[token] for token in tokens if token in _SPLIT_TOKENS}
    return splits.pop() if len(splits) == 1 and (lenient or len(tokens) == 1) else ""


@lru_cache(maxsize=4096)
def parse_directory_split(directory: str, lenient: bool = False) -> str:
    """Return the split of the innermost segment of `directory` that names one, else ""."""
    splits = (parse_split_name(segment, lenient) for segment in reversed(directory.split("/")))
    return next(filter(None, splits), "")


@lru_cache(maxsize=4096)
def get_subset(directory: str) -> str:
    """Return `directory` without its split and role segments: `north` for `north/images/train`."""
    return "/".join(segment for segment in directory.split("/") if not _is_split_or_role(segment))


def _is_split_or_role(segment: str) -> bool:
    tokens = re.split(r"[\s_.-]+", fold_text(segment))
    return bool(parse_split_name(segment)) or all(map(_ROLE_TOKEN.fullmatch, tokens))
