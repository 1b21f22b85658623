"""`pomona.load`: path resolution, engine selection and the cache of converted models."""

import ctypes
import hashlib
import logging
import shlex
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from pomona import __version__
from pomona.config.paths import compute_file_digest
from pomona.data.cache import get_cache_directory
from pomona.errors import InputError, RunError, suggest_choices
from pomona.fileio import write_bytes
from pomona.inference.metadata import ModelMetadata, load_stored_config
from pomona.inference.onnx_engine import COMPILERS, ExportedModel, OnnxEngine
from pomona.inference.predictor import Engine, Predictor
from pomona.inference.trust import TrustPolicy
from pomona.inference.verification import create_sample_input, find_densest_test_image, is_bf16_accurate
from pomona.runs.fingerprint import find_sources
from pomona.runs.run_directory import RESULT_FILE_NAME, RunDirectory
from pomona.runs.sweep_directory import SweepDirectory
from pomona.runtime import count_usable_cores, set_torch_threads

logger = logging.getLogger(__name__)

ENGINES = ("auto", "cuda", "openvino", "onnxruntime", "torch")
PRECISIONS = ("auto", "fp32")
MAX_LISTED_RUNS = 12
MAX_CACHE_BYTES = 2 * 10**9
CONVERSION_PACKAGES = ("models", "losses", "ops", "inference")  # a converted model depends on their code


def load(
    model: str | Path,
    *,
    confidence: float | None = None,
    tile: int | None = None,
    max_detections: int | None = None,
    engine: str = "auto",
    precision: str = "auto",
    batch_size: int | None = None,
    threads: int | None = None,
    config_dirs: Sequence[str | Path] = (),
    trust_code: bool = False,
) -> Predictor:
    """Load a model for `predict` and `stream`.

    Args:
        model: A run directory, or a file from `pomona export`.
        confidence: The minimum score. Default: the run's threshold.
        tile: The tile size in pixels, or 0 for no tiling. Default: as trained.
        max_detections: The limit per image or tile. Default: the run's.
        engine: One of `ENGINES`; "auto" selects the fastest that is available.
        precision: With "auto", OpenVINO computes a run in bfloat16 if that is within `BF16_TOLERANCE`.
        batch_size: The batch size in PyTorch. On a CPU, setting it selects PyTorch.
        threads: The number of cores to use. Default: all.
        config_dirs: Directories whose modules the run may use.
        trust_code: Allow any code that the run names or stores.
    """
    if engine not in ENGINES:
        raise InputError(f"Unknown engine {engine!r}. {suggest_choices(engine, ENGINES)}")
    if precision not in PRECISIONS:
        raise InputError(f"Unknown precision {precision!r}. {suggest_choices(precision, PRECISIONS)}")
    for name, value in (("batch_size", batch_size), ("threads", threads)):
        if value is not None and value < 1:
            raise InputError(f"{name} must be at least 1, got {value}.")
    if batch_size and engine in COMPILERS:
        raise InputError(f"batch_size has no effect with engine={engine}, which runs one image per core.")
    path = Path(model).expanduser()

    _reject_weights_file(path)
    selected_engine: Engine
    if path.is_file():
        if engine in ("cuda", "torch") or batch_size or config_dirs or trust_code:
            raise InputError("PyTorch, batch_size and user code require a run directory, not an ONNX file.")
        selected_engine = OnnxEngine(exported := ExportedModel.from_file(path), engine)
        metadata = exported.metadata.apply_overrides(confidence, tile, max_detections)
    else:
        run_path, trust = resolve_run_path(path), TrustPolicy(list(map(Path, config_dirs)), trust_code)
        metadata = ModelMetadata.from_run(run_path).apply_overrides(confidence, tile, max_detections)
        selected_engine = select_engine(run_path, trust, engine, batch_size, threads, precision == "auto")
    return Predictor(selected_engine, metadata, threads or count_usable_cores())


def resolve_run_path(path: Path) -> Path:
    """Return the run directory `path`, or the only run of the sweep, arm or output directory `path`."""
    _reject_weights_file(path)
    if not path.is_dir():
        raise InputError(f"{path} is not a run directory." if path.exists() else f"No such run: {path}")
    if RunDirectory(path).result_file.exists():
        return path
    if SweepDirectory(path).record_file.is_file():
        arms = [arm for arm in SweepDirectory(path).read_record().arms if not arm.external]
        labels = {run.path.resolve(): f"  ({arm.name})" for arm in arms for run in arm.runs}
    else:
        files = [*path.glob(f"seed*/{RESULT_FILE_NAME}"), *path.glob(f"arms/*/seed*/{RESULT_FILE_NAME}")]
        labels = {file.parent: "" for file in sorted(files)}
    if len(labels) == 1:
        return next(iter(labels))
    if not labels:
        raise InputError(f"{path} is not a run directory: it has no result.json.")
    lines = [f"  {run_path}{label}" for run_path, label in labels.items()]
    lines[MAX_LISTED_RUNS:] = ["  ..."] * (len(lines) > MAX_LISTED_RUNS)
    raise InputError("\n".join([f"{path} has {len(labels)} runs. Pass one of them:", *lines]))


def is_cuda_usable(required: bool) -> bool:
    """Return whether PyTorch can run a kernel on a CUDA GPU. If not and `required`, raise InputError."""
    problem = None
    if _has_cuda_driver():  # without one, the import of torch is skipped, which saves seconds
        import torch

        from pomona.training.cuda_support import find_cuda_problem

        if not (problem := find_cuda_problem()) and torch.cuda.is_available():
            return True
    if required:
        raise InputError(problem or "CUDA was requested, but PyTorch finds no CUDA GPU. Use auto instead.")
    if problem:
        logger.warning("Using the CPU. %s", problem)
    return False


def _has_cuda_driver() -> bool:
    try:
        return bool(ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"))
    except OSError:
        return False


def _reject_weights_file(path: Path) -> None:
    """Explains the usage to users of tools that take a weights file where pomona takes a run."""
    if path.is_dir() or path.suffix.lower() not in (".pt", ".safetensors"):
        return
    if RunDirectory(path.parent).result_file.exists():
        raise InputError(f"{path} contains only weights. Pass its run directory: {path.parent}")
    raise InputError(
        f"{path} is a weights file; expected the directory of a run that pomona trained. "
        "To fine-tune Ultralytics' weights, with their family as model and their size as model.scale:\n"
        f"  pomona train dataset=folder dataset.root=DIR {shlex.quote(f'model.weights={path}')}\n"
        "That command prints the run directory when it finishes."
    )


def select_engine(
    run_path: Path,
    trust: TrustPolicy,
    requested: str,
    batch_size: int | None,
    thread_count: int | None,
    allow_bf16: bool = False,
) -> Engine:
    """Return the `requested` engine, one of `ENGINES`, for the run in `run_path`."""
    use_cuda = requested in ("auto", "cuda") and is_cuda_usable(required=requested == "cuda")
    if not (use_cuda or batch_size or requested == "torch"):
        try:
            model = _load_converted_model(run_path, trust)
            return OnnxEngine(
                model, requested, partial(_verify_bf16, model, run_path) if allow_bf16 else None
            )
        except RunError as error:
            if requested != "auto":
                raise
            logger.warning("%s Falling back to PyTorch; the engine `torch` skips the conversion.", error)

    from pomona.inference.torch_engine import TorchEngine, load_trained_model

    if thread_count:
        set_torch_threads(thread_count)
    return TorchEngine(load_trained_model(run_path, trust).detector, use_cuda, batch_size)


def _load_converted_model(run_path: Path, trust: TrustPolicy) -> ExportedModel:
    """Converts the run to ONNX and caches it, so that only the first prediction imports torch."""
    path = get_cache_directory() / "models" / f"{_compute_cache_key(run_path, trust)}.onnx"
    with suppress(OSError, InputError):  # missing or corrupt
        return ExportedModel.from_file(path)

    from pomona.inference.export import export_optimized_onnx
    from pomona.inference.torch_engine import load_trained_model

    model = load_trained_model(run_path, trust)
    logger.info("Converting the run for the CPU. The result is cached.")
    exported, _ = export_optimized_onnx(model, create_sample_input(None, model.metadata))
    with suppress(OSError):  # a full or read-only disk must not fail the prediction
        _evict_oldest_models(path.parent, len(exported.content))
        write_bytes(path, exported.content)
    return exported


def _verify_bf16(model: ExportedModel, run_path: Path) -> bool:
    """Return `is_bf16_accurate` on a test image of the run, or a synthetic one. The result is cached."""
    try:
        sample = create_sample_input(find_densest_test_image(run_path), model.metadata)
    except InputError:  # the test image has become unreadable
        sample = create_sample_input(None, model.metadata)
    key = hashlib.sha256(model.content + sample.tobytes()).hexdigest()[:32]
    path = get_cache_directory() / "models" / f"{key}.bf16"
    with suppress(OSError):
        return path.read_bytes() == b"1"
    is_accurate = is_bf16_accurate(model, sample)
    with suppress(OSError):
        write_bytes(path, b"%d" % is_accurate)
    return is_accurate


def _compute_cache_key(run_path: Path, trust: TrustPolicy) -> str:
    """Depends on the weights, the config, and the source code of the model and of the conversion."""
    metadata, config = ModelMetadata.from_run(run_path), load_stored_config(run_path)
    root = Path(__file__).parents[1]
    code = [path.read_bytes() for name in CONVERSION_PACKAGES for path in sorted((root / name).rglob("*.py"))]
    if trust.extend_import_path(run_path) or trust.trust_code:
        code += [source.code for source in find_sources({"model": config.model}).values()]
    weights_digest = compute_file_digest(RunDirectory(run_path).weights_file)
    identity = [__version__, weights_digest, metadata, config.model, config.epoch_count, code]
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:32]


def _evict_oldest_models(directory: Path, reserved_bytes: int) -> None:
    total_bytes = reserved_bytes
    for path in sorted(directory.glob("*.onnx"), key=lambda path: -path.stat().st_mtime):
        if (total_bytes := total_bytes + path.stat().st_size) > MAX_CACHE_BYTES:
            path.unlink()
