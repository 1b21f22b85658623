"""Reads the tensors of a `torch.save` file, of a whole model or a state dict, without executing any code.

Nothing that the pickle names is imported or called. Python's unpickler can be restricted too, but a few bytes
can still cost it gigabytes or hours. Here each opcode takes bounded time, because strings are truncated and
only strings are hashed.
"""

import pickletools
import re
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pomona.errors import InputError

MAX_PICKLE_BYTES = 2_000_000  # ten times YOLOv8x's
MAX_ENTRIES = 20_000  # modules and tensors
MAX_DIMENSIONS = 8
MAX_STRING_LENGTH = 256
DTYPES = {
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.FloatStorage": torch.float32,
    "torch.DoubleStorage": torch.float64,
    "torch.LongStorage": torch.int64,
}
# The globals that a checkpoint may call. In Python, these calls only construct a value.
CALLABLE_GLOBALS = re.compile(
    r"(builtins|__builtin__)\.(set|frozenset|dict|list|tuple|slice|range|bytes|object|getattr)"
    r"|collections\.(OrderedDict|defaultdict)|_codecs\.encode|dill\._dill\._load_type"
    r"|argparse\.Namespace|(types\.|ultralytics\.(yolo\.)?utils\.Iterable)SimpleNamespace"
    r"|pathlib(\._local)?\.(Pure)?(Posix|Windows)Path"
    r"|numpy\.(dtype|ndarray|_?core\.multiarray\.(scalar|_reconstruct))"
    r"|torch\.(Size|device|torch_version\.TorchVersion|_utils\._rebuild_(tensor_v2|parameter))"
)
# These may be named and have instances, but a file that calls one is rejected.
TYPE_GLOBALS = re.compile(
    r"(ultralytics|torch\.nn\.modules)\.[\w.]+|torch\.([A-Za-z0-9]+Storage|(b?float|u?int)\d+)"
)
CONSTANT_OPCODES = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
LITERAL_OPCODES = re.compile(r"BININT[12]?|LONG[14]|BINFLOAT|(SHORT_)?BIN(UNICODE|BYTES)8?")
READ_ERRORS = (zipfile.BadZipFile, EOFError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


@dataclass(frozen=True)
class PickledGlobal:
    """A reference to a class or function, which is never imported."""

    name: str


@dataclass(eq=False)
class PickledObject:
    """The record of a call to the global `name`, which is never made. A tensor's data is named "storage"."""

    name: str
    arguments: tuple[Any, ...]
    state: Any = None
    items: dict[str, Any] = field(default_factory=dict)


def read_torch_file(path: Path) -> dict[str, Tensor]:
    """Return the tensors in the file at `path` by state-dict key, or raise InputError.

    They are views of the file's bytes, so whatever shapes it declares they take no more memory than it does.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            return _read_archive(archive, path.stat().st_size)
    except READ_ERRORS as error:
        raise InputError("the file is corrupt, truncated, or not a PyTorch checkpoint") from error


def _read_archive(archive: zipfile.ZipFile, file_size: int) -> dict[str, Tensor]:
    members = archive.infolist()
    is_compressed = any(member.compress_type != zipfile.ZIP_STORED for member in members)
    if is_compressed or sum(max(member.file_size, member.compress_size) for member in members) > file_size:
        raise InputError("the file is a compressed archive, which PyTorch does not write. Extract it first")
    root = members[0].filename.partition("/")[0]
    if f"{root}/constants.pkl" in archive.namelist():
        raise InputError("the file is a TorchScript export. Use the .pt file that it was exported from")
    if archive.getinfo(f"{root}/data.pkl").file_size > MAX_PICKLE_BYTES:
        raise InputError(f"the non-tensor data exceeds the limit of {MAX_PICKLE_BYTES // 10**6} MB")

    checkpoint = _parse_pickle(archive.read(f"{root}/data.pkl"))
    # The EMA weights, if the checkpoint has them, are the ones that were validated.
    model = next(filter(None, map(_get_items(checkpoint).get, ("ema", "model", "state_dict"))), checkpoint)
    entries = list(islice(_walk_entries(model, ""), MAX_ENTRIES + 1))
    if len(entries) > MAX_ENTRIES:
        raise InputError(f"the file exceeds the limit of {MAX_ENTRIES:,} modules and tensors")
    read_storage = cache(lambda key: bytearray(archive.read(f"{root}/data/{key}")))
    return {
        name: _rebuild_tensor(value, read_storage)
        for name, value in entries
        if isinstance(value, PickledObject) and value.name.startswith("torch._utils._rebuild_")
    }


def _walk_entries(container: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """Yield the contents of `container`, a pickled module or state dict, by state-dict key."""
    if len(prefix) > MAX_STRING_LENGTH:
        raise ValueError("modules are nested too deeply")
    state = _get_items(container.state) if isinstance(container, PickledObject) else {}
    if "_modules" not in state:
        yield from ((prefix + name, value) for name, value in _get_items(container).items())
        return
    for attribute in ("_parameters", "_buffers", "_modules"):
        for name, value in _get_items(state.get(attribute)).items():
            yield prefix + name, value
            if attribute == "_modules":
                yield from _walk_entries(value, f"{prefix}{name}.")


def _rebuild_tensor(pickled: PickledObject, read_storage: Callable[[str], bytearray]) -> Tensor:
    if pickled.name.endswith("parameter"):
        pickled = pickled.arguments[0]
    storage, offset, shape, strides = pickled.arguments[:4]
    _, storage_type, key = storage.arguments[:3]
    if not isinstance(key, str) or max(len(shape), len(strides)) > MAX_DIMENSIONS:
        raise ValueError("invalid storage key or dimension count")
    if not (content := read_storage(key)):
        return torch.empty(0)
    return torch.frombuffer(content, dtype=DTYPES[storage_type.name]).as_strided(shape, strides, offset)


def _get_items(value: Any) -> dict[str, Any]:
    """Return the string-keyed entries of a pickled dict or OrderedDict; none for another `value`."""
    return value.items if isinstance(value, PickledObject) else value if isinstance(value, dict) else {}


def _parse_pickle(content: bytes) -> Any:
    """Interpret the pickle `content` as plain data. Corrupt input raises one of `READ_ERRORS`."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}

    def pop_values(count: int | None = None) -> list[Any]:
        start = marks.pop() if count is None else len(stack) - count
        values, stack[start:] = stack[start:], []
        return values

    argument: Any
    for opcode, argument, _ in pickletools.genops(content):
        match code := opcode.name:
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "MARK":
                marks.append(len(stack))
            case "EMPTY_TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3" | "TUPLE":
                stack.append(tuple(pop_values(None if code == "TUPLE" else len(opcode.stack_before))))
            case "EMPTY_DICT":
                stack.append({})
            case "SETITEM" | "SETITEMS":
                values = pop_values(2 if code == "SETITEM" else None)
                entries = zip(values[::2], values[1::2], strict=True)
                _get_items(stack[-1]).update(entry for entry in entries if isinstance(entry[0], str))
            case "EMPTY_LIST" | "EMPTY_SET":  # these never hold weights, so they stay empty
                stack.append(())
            case "APPEND" | "APPENDS" | "ADDITEMS":
                pop_values(1 if code == "APPEND" else None)
            case "GLOBAL" | "STACK_GLOBAL":
                stack.append(_resolve_global(*(argument.split(" ", 1) if argument else pop_values(2))))
            case "INST" | "OBJ":
                raise _create_unsafe_error(argument or "a class")
            case "REDUCE" | "NEWOBJ":
                function, arguments = pop_values(2)
                stack.append(_record_call(function, arguments, is_called=code == "REDUCE"))
            case "BUILD":
                instance, state = stack[-2], stack.pop()
                if isinstance(instance, PickledObject):
                    instance.state = state
            case "BINPERSID":
                stack.append(PickledObject("storage", stack.pop()))
            case _ if code in CONSTANT_OPCODES:
                stack.append(CONSTANT_OPCODES[code])
            case _ if LITERAL_OPCODES.fullmatch(code):
                stack.append(argument[:MAX_STRING_LENGTH] if isinstance(argument, str) else argument)
            case _ if code not in ("PROTO", "FRAME", "STOP"):
                raise ValueError(f"torch.save never writes the opcode {code}")
    return stack.pop()


def _resolve_global(*components: str) -> PickledGlobal:
    name = ".".join(components)[:MAX_STRING_LENGTH]
    if not (CALLABLE_GLOBALS.fullmatch(name) or TYPE_GLOBALS.fullmatch(name)):
        raise _create_unsafe_error(name)
    return PickledGlobal(name)


def _record_call(function: Any, arguments: tuple[Any, ...], is_called: bool) -> PickledObject | PickledGlobal:
    if not isinstance(function, PickledGlobal):
        raise _create_unsafe_error("a dynamically resolved function")
    if is_called and not CALLABLE_GLOBALS.fullmatch(function.name):
        raise _create_unsafe_error(function.name)
    if function.name == "dill._dill._load_type":  # Ultralytics has saved with dill, which names `set` so
        return _resolve_global("builtins", *arguments[:1])
    return PickledObject(function.name, arguments)


def _create_unsafe_error(name: str) -> InputError:
    return InputError(f"the file is rejected, because unpickling it would execute code: {name!a}")
