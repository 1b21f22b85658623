"""`pomona check` and `pomona cache`."""

import argparse
import textwrap
from pathlib import Path

from pomona.cli.main import create_console, create_parser
from pomona.config.overrides import Override
from pomona.data.cache import clear_cache, get_cache_directory, get_cache_limit, measure_cache_usage
from pomona.data.datasets import scan_dataset
from pomona.data.options import DatasetOptions, parse_options
from pomona.data.tiling import analyze_small_boxes, describe_tiling, validate_tile_size
from pomona.errors import InputError
from pomona.report.dataset_check import DatasetCheck, export_yolo
from pomona.runtime import disable_opencv_threads

DEFAULT_IMAGE_SIZE = 640


def run_check(argv: list[str]) -> int:
    """Report the contents and problems of the dataset in `argv`. Return 2 if it has errors, else 0."""
    keys = ["recipe.image_size", "dataset.tile", *(f"dataset.{key}" for key in DatasetOptions.model_fields)]
    description = "Show the contents and problems of a dataset. Exits with status 2 if it has errors."
    parser = create_parser("check", description, textwrap.fill(f"Settings: {', '.join(keys)}."))
    parser.add_argument("root", metavar="ROOT", help="the directory with the images and their labels")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="as for pomona train")
    parser.add_argument("--out", metavar="DIR", help="write an HTML page, a plot and JSON files here")
    parser.add_argument("--export", choices=["yolo"], help="also write the exact split to DIR/yolo")
    parser.add_argument("--all", action="store_true", help="print every problem, not a few of each kind")
    arguments = parser.parse_intermixed_args(argv)
    options, image_size, tile_size = _parse_overrides(arguments.overrides)
    output_directory = _get_output_directory(arguments)
    disable_opencv_threads()  # each core already processes one image
    scan = scan_dataset(arguments.root, options)
    check = DatasetCheck(scan, analyze_small_boxes(scan.used_images, image_size, tile_size))
    check.print_summary(create_console(), arguments.all)
    if tile_size:
        print(describe_tiling(scan.used_images, tile_size))
    try:
        if output_directory:
            check.write_files(output_directory)
            print(f"The page is {output_directory / 'check.html'}")
        else:
            print("Add --out DIR for a page of images with their boxes.")
        if output_directory and arguments.export:
            scan.to_index()  # raises if training would stop
            export_yolo(scan, output_directory / arguments.export)
            print(f"The split is in {output_directory / arguments.export}")
    except OSError as error:
        raise InputError(f"{output_directory} cannot be written: {error.strerror}.") from error
    return 2 if scan.errors else 0


def _parse_overrides(texts: list[str]) -> tuple[DatasetOptions, int, int | None]:
    """Return the dataset options, recipe.image_size and dataset.tile."""
    try:
        overrides = list(map(Override.parse, texts))
    except InputError as error:
        raise InputError(f"{error} Quote a path with spaces.") from None
    values = {override.key.removeprefix("dataset."): override.parse_value() for override in overrides}
    image_size = values.pop("recipe.image_size", DEFAULT_IMAGE_SIZE)
    if type(image_size) is not int or not 32 <= image_size <= 2**15:
        raise InputError(f"recipe.image_size must be a number of pixels, such as 640, not {image_size!r}.")
    validate_tile_size(tile_size := values.pop("tile", None))
    return parse_options(**values), image_size, tile_size


def _get_output_directory(arguments: argparse.Namespace) -> Path | None:
    if not arguments.out:
        if arguments.export:
            raise InputError("--export needs --out DIR, the output directory.")
        return None
    directory = Path(arguments.out).expanduser()
    if directory.resolve().is_relative_to(Path(arguments.root).expanduser().resolve()):
        raise InputError(f"--out {directory} is inside the dataset, which pomona never writes to.")
    if arguments.export and (directory / arguments.export).exists():
        raise InputError(f"{directory / arguments.export} already exists. Remove it, or change --out.")
    return directory


def run_cache(argv: list[str]) -> int:
    """Show the size of the cache, or clear it if `argv` has --clear."""
    epilog = "POMONA_CACHE moves the cache, and POMONA_CACHE_GB sets its limit."
    parser = create_parser("cache", "Show the cache of decoded images, or clear it.", epilog)
    parser.add_argument("--clear", action="store_true", help="remove it all; it is rebuilt when needed")
    arguments = parser.parse_args(argv)
    directory, limit, usage = get_cache_directory(), get_cache_limit(), measure_cache_usage()
    if arguments.clear:
        clear_cache()
        removed_bytes = sum(usage.values()) - sum(measure_cache_usage().values())
        print(f"Removed {removed_bytes / 1e6:,.1f} MB from {directory}")
        return 0
    print(f"{directory} contains {sum(usage.values()) / 1e6:,.1f} MB. Images may use {limit / 1e9:g} GB.")
    for category, byte_count in usage.items():
        print(f"{byte_count / 1e6:>11,.1f} MB  {category}")
    return 0
