"""The commands on finished runs: `predict`, `eval`, `explain` and `export`."""

import logging
import time
from dataclasses import replace

from pomona.cli.main import create_console, create_run_parser, parse_path
from pomona.config.overrides import Override
from pomona.data.images import ImageError, encode_jpeg
from pomona.errors import InputError
from pomona.fileio import write_bytes
from pomona.inference.loading import PRECISIONS, is_cuda_usable, load, resolve_run_path
from pomona.inference.metadata import ModelMetadata
from pomona.inference.sources import Frame, open_source
from pomona.inference.trust import TrustPolicy
from pomona.inference.verification import create_sample_input, find_densest_test_image
from pomona.inference.writers import LABEL_FORMATS, OutputDirectory
from pomona.report.formatting import format_count
from pomona.runs.run_directory import RunDirectory
from pomona.runtime import disable_opencv_threads

logger = logging.getLogger(__name__)

PREDICT_EXAMPLES = """examples:
  pomona predict runs/arms/1f0c9a7e5b3d2c48/seed0 photos --out predictions
  pomona predict pears.onnx row7.mp4 --out row7 --confidence 0.4
  pomona predict pears.onnx new_photos --out to_correct --labels labelme"""
EVAL_EXAMPLES = """examples:
  pomona eval runs/arms/1f0c9a7e5b3d2c48/seed0 dataset.root=other_orchard
  pomona eval runs/sweeps/pear_ablation-5d41402a dataset.root=apples --match pear=apple
  pomona eval runs/arms/1f0c9a7e5b3d2c48/seed0 dataset.where=light=backlit"""
EXPLAIN_EXAMPLES = """examples:
  pomona explain BASELINE_RUN EMA_RUN tree.jpg --at end --out heat_maps
  pomona explain RUN photos --at neck.fine --out heat_maps"""
EXPORT_EXAMPLES = """examples:
  pomona export runs/arms/1f0c9a7e5b3d2c48/seed0 --format onnx --out pears.onnx
  pomona export runs/arms/1f0c9a7e5b3d2c48/seed0 --out pears.onnx --image tree.jpg --tile 640
  pomona export runs/arms/1f0c9a7e5b3d2c48/seed0 --precision int8 --out pears-int8.onnx"""


def run_predict(argv: list[str]) -> int:
    """Run `pomona predict` with the arguments `argv`, and return the exit status."""
    parser = create_run_parser("predict", "Detect and count fruit in images or a video.", PREDICT_EXAMPLES)
    add = parser.add_argument
    add("run", type=parse_path, metavar="RUN", help="a finished run, or a file from `pomona export`")
    add("source", type=parse_path, metavar="SOURCE", help="an image, a directory of images, or a video")
    add("--out", type=parse_path, required=True, metavar="DIR", help="the output directory")
    add("--confidence", type=float, metavar="C", help="the minimum score (default: the run's threshold)")
    add("--tile", type=int, metavar="PX", help="the tile size; 0 for no tiling (default: as trained)")
    add("--max-detections", type=int, metavar="N", help="per image or tile (default: the run's limit)")
    add("--labels", choices=LABEL_FORMATS, help="also write a dataset to correct and train on")
    add("--no-pictures", action="store_true", help="write no annotated images")
    add("--engine", default="auto", help="cuda, openvino, onnxruntime or torch (default: the fastest)")
    add("--precision", choices=PRECISIONS, default="auto", help="fp32 disables bf16 on a CPU (default: auto)")
    add("--batch-size", type=int, metavar="N", help="selects PyTorch, with this batch size (GPU default: 16)")
    add("--threads", type=int, metavar="N", help="the number of cores to use (default: all)")
    options = parser.parse_args(argv)

    from rich.progress import MofNCompleteColumn, Progress

    output_directory = OutputDirectory(options.out, not options.no_pictures, options.labels)
    source = output_directory.open_source(options.source)
    names = ("confidence", "tile", "max_detections", "engine", "precision", "batch_size", "threads")
    arguments = {name: getattr(options, name) for name in names}
    predictor = load(options.run, config_dirs=options.config_dir, trust_code=options.trust_code, **arguments)
    metadata, console = predictor.metadata, create_console(stderr=True)
    if options.engine == "auto" and source.frame_count == 1 and not metadata.tile:
        predictor.engine = predictor.engine.minimize_startup()
    disable_opencv_threads()  # each core already processes one image

    start_time, columns = time.monotonic(), (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Predicting", total=source.frame_count or None)
        stats = output_directory.write_predictions(predictor, source, lambda: progress.advance(task))

    images = format_count(stats.image_count, "frame" if source.frame_rate else "image")
    counts = ", ".join(f"{count:,} {name}" for name, count in stats.class_counts.items() if count)
    tiling = f", in tiles of {metadata.tile} px" if metadata.tile else ""
    print(f"Detected {counts or 'nothing'} in {images}, at confidence >= {metadata.threshold:.3g}{tiling}.")
    if stats.failures:
        print(f"Unreadable files: {len(stats.failures):,}. predict.json lists them.")
    if stats.capped_count:
        print(
            f"The limit of {metadata.max_detections} detections was reached in {stats.capped_count:,} of the "
            f"{images}, so counts may be too low. Raise it with --max-detections."
        )
    engine = predictor.engine.name + " in bf16" * predictor.engine.uses_bf16
    print(f"Saved in {options.out} ({time.monotonic() - start_time:.1f} s, on {engine})")
    return 0


def run_eval(argv: list[str]) -> int:
    """Run `pomona eval` with the arguments `argv`, and return the exit status."""
    parser = create_run_parser("eval", "Score a run, or each run of a sweep, on a dataset.", EVAL_EXAMPLES)
    add = parser.add_argument
    add("run", type=parse_path, metavar="RUN", help="the directory of a finished run, or of a sweep")
    add("overrides", nargs="*", metavar="key=value", help="dataset.*, trainer.accelerator or output")
    add("--split", choices=("test", "val", "train", "all"), help="(default: test, or all if there is none)")
    add("--match", action="append", default=[], metavar="A=B", help="the run's class A is the dataset's B")
    options = parser.parse_intermixed_args(argv)
    if not all("=" in pair for pair in options.match):
        raise InputError("--match takes a class of the run and a class of the dataset, such as pear=fruit.")

    from pomona.inference.data_selection import DataSelector
    from pomona.inference.evaluator import Evaluator, find_trained_arms

    overrides = {override.key: override for override in map(Override.parse, options.overrides)}
    output_directory = parse_path(overrides.pop("output").text) if "output" in overrides else None
    accelerator = overrides.pop("trainer.accelerator").value if "trainer.accelerator" in overrides else "auto"
    if key := next((key for key in overrides if key.partition(".")[0] != "dataset"), None):
        raise InputError(f"{key} would have no effect: a finished run keeps its model and its recipe.")
    if accelerator not in ("auto", "cpu", "gpu", "cuda"):
        raise InputError(f"trainer.accelerator must be auto, cpu, gpu or cuda for eval, got {accelerator}.")
    use_cuda = accelerator != "cpu" and is_cuda_usable(required=accelerator != "auto")

    sweep, trust = find_trained_arms(options.run), TrustPolicy(options.config_dir, options.trust_code)
    selector, evaluators, notes = DataSelector(list(overrides.values()), options.split, trust), {}, []
    aliases = dict(pair.split("=", 1) for pair in options.match)
    for run in (run for arm in sweep.arms for run in arm.runs if run.is_finished):
        metadata, data = ModelMetadata.from_run(run.path), selector.select_images(run.path)
        if "dataset.tile" in overrides:
            metadata = metadata.apply_overrides(tile=data.config["tile"] or 0)
        evaluators[run] = Evaluator(run.path, metadata, data, aliases)
        notes += [*data.dataset.notes, *evaluators[run].notes]
    for note in dict.fromkeys(notes):
        logger.info("%s", note)

    from pomona.inference.torch_engine import TorchEngine, load_trained_model
    from pomona.report.comparison import compare_arms
    from pomona.report.terminal import print_score_table
    from pomona.report.writer import write_evaluation_summary

    directories = {}
    for number, (run, evaluator) in enumerate(evaluators.items(), 1):
        images = format_count(len(evaluator.images), "image")
        logger.info("Scoring run %d of %d on %s (%s).", number, len(evaluators), images, evaluator.data.split)
        engine = TorchEngine(load_trained_model(run.path, trust).detector, use_cuda)
        directories[run] = evaluator.run_evaluation(engine, output_directory or run.path)

    # The other runs stay, so that an arm's diverged seeds count as they do in its report.
    arms = [replace(arm, runs=[directories.get(run, run) for run in arm.runs]) for arm in sweep.arms]
    comparison = compare_arms(replace(sweep, arms=arms, primary_split="test"))
    print_score_table(comparison, create_console())
    saved_path, name = directories[run].path, data.dataset.root.name
    if len(directories) > 1:
        saved_path = write_evaluation_summary(output_directory or options.run, name, comparison.finished_arms)
    print(f"Saved in {saved_path}")
    return 0


def run_explain(argv: list[str]) -> int:
    """Run `pomona explain` with the arguments `argv`, and return the exit status."""
    parser = create_run_parser("explain", "Compare the LayerCAM heat maps of runs.", EXPLAIN_EXAMPLES)
    add = parser.add_argument
    add("runs", type=parse_path, nargs="+", metavar="RUN", help="the directory of a finished run")
    add("source", type=parse_path, metavar="SOURCE", help="an image, or a directory of images")
    add("--out", type=parse_path, required=True, metavar="DIR", help="the output directory")
    add("--at", default="neck", metavar="LAYER", help="stage1 to stage4, end, neck (default), a module")
    add("--class", dest="class_name", metavar="NAME", help="explain only the detections of this class")
    options = parser.parse_args(argv)

    run_paths, source = list(map(resolve_run_path, options.runs)), open_source(options.source, [options.out])
    if source.frame_rate:
        raise InputError(f"{options.source} is a video; heat maps require images.")
    if options.out.resolve() == options.source.resolve() or options.out.is_file():
        raise InputError(f"--out must be a directory other than SOURCE, got {options.out}.")

    from pomona.inference.layercam import find_class_index, find_target_modules, render_comparison
    from pomona.inference.torch_engine import load_trained_model
    from pomona.report.names import build_run_labels

    trust, models, image_count = TrustPolicy(options.config_dir, options.trust_code), {}, 0
    for run_path, title in zip(run_paths, build_run_labels(list(map(RunDirectory, run_paths))), strict=True):
        models[title] = model = load_trained_model(run_path, trust)
        try:
            find_target_modules(model.detector, options.at)
            find_class_index(model.metadata.classes, options.class_name)
        except InputError as error:
            raise InputError(f"{run_path}: {error}") from None
    for frame in source.frames:
        assert isinstance(frame, Frame)
        try:
            figure = render_comparison(models, frame, options.at, options.class_name)
        except ImageError as error:
            logger.warning("Cannot read %s: %s.", frame.name, error)
            continue
        write_bytes(options.out / f"{frame.name}.{options.at}.jpg", encode_jpeg(figure, 95))
        image_count += 1
    if not image_count:
        raise InputError("No image could be read.")
    print(f"Saved {format_count(image_count, 'image')} in {options.out}")
    return 0


def run_export(argv: list[str]) -> int:
    """Run `pomona export` with the arguments `argv`, and return the exit status."""
    parser = create_run_parser("export", "Export a run, verified against PyTorch.", EXPORT_EXAMPLES)
    add = parser.add_argument
    add("run", type=parse_path, metavar="RUN", help="the directory of a finished run")
    add("--format", choices=("onnx",), default="onnx")
    add("--precision", choices=("fp32", "fp16", "int8"), default="fp32", help="(default: fp32)")
    add("--dataset", type=parse_path, metavar="DIR", help="for fp16 and int8: the run's dataset, if it moved")
    add("--out", type=parse_path, required=True, metavar="FILE", help="the .onnx file to write")
    add("--image", type=parse_path, metavar="FILE", help="the image to verify on (default: a test image)")
    add("--tile", type=int, metavar="PX", help="the tile size to record; 0 for none (default: as trained)")
    options = parser.parse_args(argv)
    if options.out.suffix.lower() != ".onnx" or options.out.is_dir():
        raise InputError(f"--out must be a file name that ends in .onnx, got {options.out}.")
    if options.dataset and options.precision == "fp32":
        raise InputError("--dataset would have no effect: only --precision fp16 and int8 read it.")

    run_path = resolve_run_path(options.run)
    metadata = ModelMetadata.from_run(run_path).apply_overrides(tile=options.tile)

    from pomona.inference.export import export_onnx
    from pomona.inference.quantization import PrecisionReducer
    from pomona.inference.torch_engine import load_trained_model

    image_path = options.image or find_densest_test_image(run_path)
    sample = create_sample_input(image_path, metadata)
    trust, reducer = TrustPolicy(options.config_dir, options.trust_code), None
    if options.precision != "fp32":
        reducer = PrecisionReducer(run_path, options.precision, trust, options.dataset)
    model = load_trained_model(run_path, trust)
    exported, deviations = export_onnx(replace(model, metadata=metadata), sample, dynamic_batch=True)
    if reduced := reducer and reducer.convert_model(exported):
        exported = reduced.exported
    write_bytes(options.out, exported.content)
    image_name = image_path or "a synthetic image (--image selects another)"
    print(f"Verified {'the float32 model ' if reduced else ''}against PyTorch on {image_name}:")
    for runtime, deviation in deviations.items():
        print(f"  {runtime} differs by {deviation}")
    if reduced:
        print(reduced.format_accuracy())
    print(f"Saved {options.out} ({len(exported.content) / 1e6:.1f} MB)")
    return 0
