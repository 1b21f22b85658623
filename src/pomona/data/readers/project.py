"""The files that describe a dataset as a whole: `data.yaml` and class lists."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import yaml

from pomona.data import paths
from pomona.data.diagnostics import Problem
from pomona.data.paths import fold_text, get_directory, get_stem
from pomona.data.readers.base import (
    MAX_CLASSES,
    ClassList,
    ReadError,
    TextLoader,
    format_value,
    parse_class_name,
)

MAX_BRACKETS = 100
_YAML_STEMS = ("data", "dataset")
_LIST_STEMS = ("classes", "labels", "class_names", "names", "label_list", "_classes", "predefined_classes")
_LABELME_PSEUDO_CLASSES = ("__ignore__", "_background_")


@dataclass
class Project:
    """The class lists and split paths that a dataset declares."""

    class_lists: dict[str, ClassList] = field(default_factory=dict)  # by directory
    split_paths: list[tuple[str, str, str]] = field(default_factory=list)  # YAML file, split, path
    problems: list[Problem] = field(default_factory=list)

    def find_class_list(self, directory: str) -> ClassList | None:
        """Return the list in `directory` or its nearest ancestor, else the first list."""
        while directory and directory not in self.class_lists:
            directory = get_directory(directory)
        return self.class_lists.get(directory) or next(iter(self.class_lists.values()), None)


def is_class_list(name: str) -> bool:
    """Return whether the file `name` is a plain-text list of classes."""
    suffix = paths.get_suffix(name)
    return suffix in paths.CLASS_LIST_SUFFIXES or (suffix == ".txt" and get_stem(name).lower() in _LIST_STEMS)


def read_project(listing: paths.FileListing, loader: TextLoader) -> Project:
    """Read the YAML files and class lists of `listing`. Classes in YAML take precedence."""
    project = Project()
    yaml_lists: dict[str, ClassList] = {}
    text_lists: dict[str, ClassList] = {}
    names = [*listing.filter_by_suffix(".yaml", ".yml"), *filter(is_class_list, listing.stamps)]
    for name in sorted(names, key=_get_precedence):
        try:
            if is_class_list(name):
                class_list, by_directory = _read_class_list(name, loader), text_lists
            else:
                class_list, by_directory = _read_data_yaml(name, loader, project), yaml_lists
        except ReadError as error:
            project.problems.append(Problem("class_lists", name, str(error), error.line))
            continue
        if class_list.names:
            first = by_directory.setdefault(get_directory(name), class_list)
            project.problems += _find_conflicts(first, class_list)
    project.class_lists = yaml_lists or text_lists
    for directory, class_list in text_lists.items() if yaml_lists else ():
        project.problems += _find_conflicts(project.find_class_list(directory) or class_list, class_list)
    return project


def _get_precedence(name: str) -> tuple[int, int, str]:
    stems, stem = (*_YAML_STEMS, *_LIST_STEMS), get_stem(name).lower()
    return name.count("/"), stems.index(stem) if stem in stems else len(stems), name


def _find_conflicts(used: ClassList, other: ClassList) -> Iterator[Problem]:
    used_indices = {fold_text(name): index for index, name in used.names.items()}
    keys = {index: fold_text(name) for index, name in other.names.items()}
    differing = [index for index, key in keys.items() if key != fold_text(used.names.get(index, ""))]
    if moved := [index for index in differing if keys[index] in used_indices]:
        name, used_index = other.names[moved[0]], used_indices[keys[moved[0]]]
        message = f"{name!r} is class {moved[0]} here, but class {used_index} in {used.file}"
        yield Problem("class_lists", other.file, f"{message}: correct or remove one of them")
    elif differing:
        yield Problem("class_names", other.file, f"its names differ from those of {used.file}, which is used")


def _read_class_list(name: str, loader: TextLoader) -> ClassList:
    lines = [line.strip("\"',; \t") for _, line in loader.read_lines(name)]
    matches = [re.fullmatch(r"(\d{1,4})\s*[\s:,;]\s*(.+)", line) for line in lines]
    if [match and int(match[1]) for match in matches] == list(range(len(lines))):  # `0 apple`, `1 pear`
        lines = [match[2] for match in matches if match]
    return ClassList(name, _parse_names([line for line in lines if line not in _LABELME_PSEUDO_CLASSES]))


def _read_data_yaml(name: str, loader: TextLoader, project: Project) -> ClassList:
    """Return the classes in the YAML file `name`, and add its split paths to `project`."""
    has_standard_name = get_stem(name).lower() in _YAML_STEMS  # otherwise it may be another program's file
    try:
        content = _parse_yaml(loader.read_text(name))
    except ReadError:
        if has_standard_name:
            raise
        content = {}
    if "names" not in content and not has_standard_name:
        return ClassList(name, {})
    if not any(get_directory(file) == get_directory(name) for file, _, _ in project.split_paths):
        for key in filter(paths.parse_split_name, content):
            for path in content[key] if isinstance(content[key], list) else [content[key]]:
                if isinstance(path, str) and path.strip() not in ("", "~", "null", "None"):
                    project.split_paths.append((name, paths.parse_split_name(key), path))
    names = _parse_names(content.get("names") or [])
    if names and content.get("nc") not in (None, "", str(len(names))):
        message = f"nc is {format_value(content['nc'])}, but there are {len(names)} names, which are used"
        project.problems.append(Problem("class_names", name, message))
    return ClassList(name, names, "kpt_shape" in content)


def _parse_yaml(text: str) -> dict[str, Any]:
    if text.count("[") + text.count("{") > MAX_BRACKETS:  # parsing time grows steeply with their depth
        raise ReadError(f"the file exceeds the limit of {MAX_BRACKETS} brackets")
    try:
        # BaseLoader keeps every scalar as text, including a class named `no` or `007`.
        content = yaml.load(text.expandtabs(2).replace("\xa0", " "), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
            raise ReadError(f"invalid YAML: {error.problem}", error.problem_mark.line + 1) from error
        raise ReadError("the YAML is invalid or nested too deeply") from error
    if not isinstance(content, dict):
        raise ReadError("expected `names:` with the list of classes")
    return {fold_text(key): value for key, value in content.items()}


def _parse_names(names: Any) -> dict[int, str]:
    if isinstance(names, str):
        if re.search(r"[:，]|\s-\s", names):
            raise ReadError(f"`names` must be a list, such as [apple, pear], not {format_value(names)}")
        names = names.split(",")
    if len(names) > MAX_CLASSES:
        raise ReadError(f"the file exceeds the limit of {MAX_CLASSES:,} classes")
    try:
        entries = names.items() if isinstance(names, dict) else enumerate(names)
        return dict(sorted((int(index), parse_class_name(name)) for index, name in entries))
    except (ValueError, ReadError) as error:
        raise ReadError("`names` must be a list of names, or lines such as `0: apple`") from error
