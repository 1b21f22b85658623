"""The files that a run's user code really opens or imports, recorded while it trains.

The fingerprint covers what can be found without running the code. Everything else goes in the run's
dependencies.jsonl, and a stored run is reused only while each file there is unchanged.
"""

import hashlib
import importlib.util
import json
import os
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType
from typing import Any

from pomona.runs.fingerprint import LIBRARIES, SourceFile, is_installed_file, list_string_constants
from pomona.runs.run_directory import RunDirectory

IMPORT_PATH_PREFIX = "<sys.path>/"  # so that the record holds in a copy of the project at another path
PACKAGE_DIRECTORY = Path(__file__).parents[1]
STDLIB_DIRECTORY = Path(sysconfig.get_path("stdlib"))
SYSTEM_DIRECTORIES = ("/proc", "/sys", "/dev", "/run", "/etc")
COMPILER_PACKAGES = {"_dynamo", "_inductor", "triton", "numba"}  # they read their own caches
# The audit events that name a file, each with the index of that argument.
PATH_ARGUMENT_INDICES = {"open": 0, "import": 1, "ctypes.dlopen": 0, "os.rename": 1}
PATH_ARGUMENT_INDICES |= {"os.listdir": 0, "os.scandir": 0, "tempfile.mkdtemp": 0}
OUTPUT_EVENTS = {"os.rename", "tempfile.mkdtemp"}
THREAD_EVENTS = {"_thread.start_new_thread", "_thread.start_joinable_thread"}
OUTPUT_FLAGS = os.O_WRONLY | os.O_CREAT  # Pillow, and hence matplotlib, writes in mode "w+b"
# Native code raises no audit event. These callables open the file in their first argument.
NATIVE_READERS = {"safe_open", "imread", "imreadmulti", "read_file", "read_image", "InferenceSession"}
NATIVE_WRITERS = {"imwrite", "PyTorchFileWriter"}  # the latter is in `torch.save`
NAMED_CALLABLE_TYPES = (type, FunctionType, BuiltinFunctionType)
MONITORING_TOOL_IDS = (3, 4)  # those that `sys.monitoring` does not reserve


def find_changed_dependencies(
    runs: Iterable[RunDirectory], include_inferred: bool = True
) -> dict[str, str | None]:
    """Return the current digest, by name, of each file that has changed since one of `runs` read it.

    With `include_inferred`, a file that is only named in a string counts too, unless a run has written it.
    """
    entries: list[dict[str, Any]] = []
    for run in runs:
        with suppress(FileNotFoundError):
            lines = run.dependencies_file.read_text("utf-8").split("\n")[:-1]  # the last may be truncated
            entries += map(json.loads, lines)
    entries = [entry for entry in entries if include_inferred or not entry.get("is_inferred")]
    paths = {name: _resolve_name(name).absolute() for name in {entry["name"] for entry in entries}}
    outputs = {paths[entry["name"]] for entry in entries if "digest" not in entry}
    digests = {name: _compute_digest(path) for name, path in paths.items() if path not in outputs}
    return {
        entry["name"]: digests[entry["name"]]
        for entry in entries
        if entry["name"] in digests and entry["digest"] != digests[entry["name"]]
    }


@contextmanager
def record_dependencies(
    directory: RunDirectory, sources: Mapping[str, SourceFile], settings: Mapping[str, Any]
) -> Iterator[None]:
    """Record in `directory` the files that the user's modules among `sources` use inside the block.

    Native code other than NATIVE_READERS opens files unobserved, so the files that a string in `settings` or
    in those modules names are recorded too.
    """
    user_sources = [source for module, source in sources.items() if not module.startswith("pomona.")]
    if not user_sources:
        yield
        return
    recorder, modules_before = _Recorder(directory, user_sources), set(sys.modules)
    strings = [(source, text) for source in user_sources for text in list_string_constants(source)]
    strings += product(user_sources, _list_strings(settings))
    recorder.fixed_paths = {path for _, text in strings if (path := Path(text)).is_absolute() and path.name}
    for source, text in strings:
        # In the module's directory, the relative path would tie the run to this working directory.
        expanded = os.path.expanduser(text) if text.startswith("~/") else text  # noqa: PTH111
        paths = {path.absolute(): path for path in (Path(expanded), source.path.parent / expanded)}
        for path in filter(os.path.isfile, paths.values()):  # Path.is_file raises for a long name before 3.14
            recorder.add_file(path, is_inferred=True)
    sys.addaudithook(recorder.handle_event)
    try:
        with _monitor_calls(recorder.handle_call):
            yield
    finally:
        recorder.is_active = False  # an audit hook cannot be removed
        # Another run in this process must import the user's modules again, for its own record.
        for name in sys.modules.keys() - modules_before:
            file = str(getattr(sys.modules[name], "__dict__", {}).get("__file__"))
            if file in recorder.code_files and not is_installed_file(Path(file)):
                del sys.modules[name]


def _list_strings(node: Any) -> list[str]:
    if isinstance(node, Mapping | list):
        children = node.values() if isinstance(node, Mapping) else node
        return [text for child in children for text in _list_strings(child)]
    return [node] if isinstance(node, str) else []


@contextmanager
def _monitor_calls(callback: Callable[..., object]) -> Iterator[None]:
    """Pass each call inside the block to `callback`, unless other tools hold all MONITORING_TOOL_IDS."""
    monitoring = sys.monitoring
    tool_id = next((index for index in MONITORING_TOOL_IDS if not monitoring.get_tool(index)), None)
    if tool_id is None:
        yield
        return
    monitoring.use_tool_id(tool_id, "pomona")
    monitoring.register_callback(tool_id, monitoring.events.CALL, callback)
    monitoring.set_events(tool_id, monitoring.events.CALL)
    try:
        yield
    finally:
        monitoring.set_events(tool_id, monitoring.events.NO_EVENTS)
        monitoring.register_callback(tool_id, monitoring.events.CALL, None)
        monitoring.free_tool_id(tool_id)


class _Recorder:
    """An audit hook that appends a line to dependencies.jsonl at the first use of each file."""

    def __init__(self, directory: RunDirectory, sources: Iterable[SourceFile]) -> None:
        self.directory, self.is_active = directory, True
        self.source_files = {str(source.path) for source in sources}  # the fingerprint has these
        self.code_files = set(self.source_files)  # a frame in one of these is user code
        self.import_path = list(filter(None, sys.path))  # before the user's code extends it
        self.fixed_paths: set[Path] = set()  # absolute in the code or config, so they do not move with a copy
        self.recorded: set[tuple[Path, bool, bool]] = set()
        self.thread_state = threading.local()
        self.user_threads: set[object] = set()  # their stacks may have only library frames

    def handle_call(self, _code: CodeType, _offset: int, function: object, first_argument: object) -> object:
        """Treat a call to a native reader or writer as an `open` event, and disable any other call site."""
        name = function.__name__ if issubclass(type(function), NAMED_CALLABLE_TYPES) else None  # type: ignore[attr-defined]
        if name not in NATIVE_READERS and name not in NATIVE_WRITERS:
            return sys.monitoring.DISABLE
        flags = os.O_WRONLY if name in NATIVE_WRITERS else os.O_RDONLY
        self.handle_event("open", (first_argument, None, flags))
        return None

    def handle_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in THREAD_EVENTS and self.is_active and self._list_callers(sys._getframe(1)) is not None:
            self.user_threads.add(getattr(arguments[0], "__self__", None))
        if event not in PATH_ARGUMENT_INDICES or not self.is_active or vars(self.thread_state).get("is_busy"):
            return
        if not isinstance(name := arguments[PATH_ARGUMENT_INDICES[event]], str | bytes | os.PathLike):
            return
        self.thread_state.is_busy = True  # recording opens files too
        try:
            is_output = event in OUTPUT_EVENTS or (event == "open" and bool(arguments[2] & OUTPUT_FLAGS))
            self._add_if_used_by_user_code(Path(os.fsdecode(name)), is_output, sys._getframe(1))
        finally:
            self.thread_state.is_busy = False

    def _list_callers(self, frame: FrameType | None) -> list[Path] | None:
        """The files of the frames between `frame` and user code; None if user code is not the caller."""
        intermediate_files = []
        while frame and frame.f_code.co_filename not in self.code_files:
            if frame.f_code.co_filename != __file__:
                intermediate_files.append(Path(frame.f_code.co_filename))
            frame = frame.f_back
        is_user_call = frame is not None or threading.current_thread() in self.user_threads
        is_pomona_call = is_user_call and any(f.is_relative_to(PACKAGE_DIRECTORY) for f in intermediate_files)
        return intermediate_files if is_user_call and not is_pomona_call else None

    def _add_if_used_by_user_code(self, path: Path, is_output: bool, frame: FrameType) -> None:
        if (intermediate_files := self._list_callers(frame)) is None:
            return
        if path.suffix == ".pyc" and not is_output:
            with suppress(ValueError):  # a module without a source file
                path = Path(importlib.util.source_from_cache(str(path)))
        callers = {component for file in intermediate_files for component in file.parts}
        is_import = any("importlib" in component for component in callers)
        is_library_code = is_installed_file(path) and any(map(is_installed_file, intermediate_files))
        if not (is_library_code or callers & COMPILER_PACKAGES or (is_import and path.is_dir())):
            self.add_file(path, is_output)

    def add_file(self, path: Path, is_output: bool = False, is_inferred: bool = False) -> None:
        absolute_path = path.absolute()
        ignored: list[Path | str] = [PACKAGE_DIRECTORY, self.directory.path.absolute(), *SYSTEM_DIRECTORIES]
        ignored += [] if is_installed_file(absolute_path) else [STDLIB_DIRECTORY]
        if (path, is_output, is_inferred) in self.recorded or any(map(absolute_path.is_relative_to, ignored)):
            return
        self.recorded.add((path, is_output, is_inferred))
        import_path = [] if any(map(path.is_relative_to, self.fixed_paths)) else self.import_path
        name = _create_portable_name(path, import_path)
        is_library = name.removeprefix(IMPORT_PATH_PREFIX).partition("/")[0] in LIBRARIES
        if (is_library and is_installed_file(path)) or "__pycache__" in path.parts:
            return
        self.code_files |= {str(path), str(absolute_path)}
        if is_output:  # neither the file nor the listing of its directory is an input
            outputs = dict.fromkeys([path, path.parent, absolute_path, absolute_path.parent])
            entries: list[dict[str, Any]] = [
                {"name": _create_portable_name(output, import_path)} for output in outputs
            ]
        elif str(absolute_path) in self.source_files:
            entries = []
        else:
            entries = [{"name": name, "digest": _compute_digest(path), "is_inferred": is_inferred}]
        with self.directory.dependencies_file.open("a", encoding="utf-8") as stream:
            stream.writelines(json.dumps(entry) + "\n" for entry in entries)


def _create_portable_name(path: Path, import_path: Iterable[str]) -> str:
    """A relative `path` stays relative to the working directory, as the code that opens it means it."""
    for entry in sorted(import_path, key=len, reverse=True) if path.is_absolute() else ():
        if path.is_relative_to(entry):
            name = IMPORT_PATH_PREFIX + path.relative_to(entry).as_posix()
            if _resolve_name(name) == path:
                return name
    return path.as_posix()


def _resolve_name(name: str) -> Path:
    if not name.startswith(IMPORT_PATH_PREFIX):
        return Path(name)
    candidates = (Path(entry, name.removeprefix(IMPORT_PATH_PREFIX)) for entry in filter(None, sys.path))
    return next((path for path in candidates if path.exists()), Path(name))


def _compute_digest(path: Path) -> str | None:
    """Of a file's content or a directory's listing; None if `path` is neither, or cannot be read."""
    with suppress(OSError, ValueError):
        if path.is_dir():
            names = sorted(child.name for child in path.iterdir() if child.name != "__pycache__")
            return hashlib.sha256(json.dumps(names).encode()).hexdigest()
        if path.is_file():
            with path.open("rb") as stream:
                return hashlib.file_digest(stream, "sha256").hexdigest()
    return None
