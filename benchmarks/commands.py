"""Times every command and the Python API as whole processes, on a copy of a finished sweep.

python benchmarks/commands.py runs/sweeps/NAME-HASH photos

The second argument is the sweep's dataset. The commands share a cache, which is empty at the start.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from monitor import measure_commands
from race import POMONA_COMMAND

from pomona.runs.sweep_directory import SweepDirectory


def list_commands(sweep: SweepDirectory, data: Path) -> dict[str, list]:
    """Return the arguments of each command by its label, in an order in which they can run."""
    record, images = sweep.read_record(), data / "images/test"
    runs, image = [arm.runs[0].path for arm in record.arms], min(images.iterdir())
    has_root = "root" in record.arms[0].runs[0].read_config()["dataset"]  # if so, it may be relative
    dataset_override, dataset_option = [f"dataset.root={data}"] * has_root, ["--dataset", data] * has_root
    commands = {
        "--help": ["--help"],
        "describe": ["describe"],
        "check": ["check", data, "--out", "check"],
        "train --dry-run, 45 runs": ["train", "-m", "sweep=yolo11_ablation", "--dry-run"],
        "list": ["list", "runs"],
        "report, up to date": ["report", sweep.path],
        "report --force": ["report", sweep.path, "--force"],
        "compare": ["compare", runs[0].parent, runs[-1].parent],
        "predict, one image": ["predict", runs[0], image, "--out", "one"],
        "predict, the test images": ["predict", runs[0], images, "--out", "all"],
        "eval": ["eval", runs[0], *dataset_override],
        "explain": ["explain", runs[0], image, "--out", "heat"],
        "export": ["export", runs[0], "--out", "fp32.onnx"],
        "export --precision int8": [
            "export",
            runs[0],
            "--precision",
            "int8",
            *dataset_option,
            "--out",
            "int8.onnx",
        ],
        "cache": ["cache"],
    }
    expressions = {
        "read_runs": "read_runs('runs')",
        "read_sweep(...).to_dataframe": f"read_sweep({str(sweep.path)!r}).to_dataframe()",
        "read_sweep(...).best_run": f"read_sweep({str(sweep.path)!r}).best_run",
        "load(...).predict": f"load({str(runs[0])!r}).predict({str(image)!r})",
    }
    return {f"pomona {label}": [*POMONA_COMMAND, *arguments] for label, arguments in commands.items()} | {
        f"pomona.{label}": [sys.executable, "-c", f"import pomona; pomona.{expression}"]
        for label, expression in expressions.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sweep", type=Path, help="the directory of a sweep with two or more arms")
    parser.add_argument("data", type=Path, help="a dataset with images/test")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        output_directory = shutil.copytree(options.sweep.resolve().parents[1], directory / "runs")
        sweep = SweepDirectory(output_directory / "sweeps" / options.sweep.resolve().name)
        print("| Command | First | Repeated |\n|---|---:|---:|")
        for label, command in list_commands(sweep, options.data.absolute()).items():
            first, repeated = (measure_commands([command], directory).seconds for _ in range(2))
            print(f"| {label} | {first:.1f} s | {repeated:.1f} s |", flush=True)


if __name__ == "__main__":
    main()
