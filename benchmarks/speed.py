"""Runs the training benchmarks against Ultralytics on one device type, and writes a Markdown table."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from datasets import write_large_images
from monitor import Measurement, measure_commands
from orchards import write_orchards
from race import POMONA_COMMAND, TrainingBenchmark, add_peer_option, export_yolo

COLUMNS = ["Workload", "pomona", "Ultralytics", "Ratio", "FLOP utilization", "Peak GB, pomona", "Ultralytics"]
MODELS = ["yolov8", "yolo11"]
WORKLOADS = {
    "cpu": ["crowded", "large", "sweep", "start", "run"],
    "gpu": ["run", "variants", "profile", "sweep"],
}
GPU_VARIANTS = ["trainer.augment_on_device=true", "trainer.cuda_graphs=false"]


class ResultRow(NamedTuple):
    workload: str
    pomona: Measurement
    peer: Measurement
    gflop: float = 0  # of pomona's command
    peer_factor: float = 1  # multiplies the peer's time

    def format_cells(self, peak_gflops: float) -> list[str]:
        seconds, peer_seconds = self.pomona.seconds, self.peer.seconds * self.peer_factor
        return [
            self.workload,
            f"{seconds:.{1 if peer_seconds else 2}f} s",
            *([f"{peer_seconds:.1f} s", f"{peer_seconds / seconds:.2f}"] if peer_seconds else ["", ""]),
            f"{self.gflop / seconds / peak_gflops:.0%}" if self.gflop else "",
            *(f"{usage.peak_bytes / 1e9:.1f}" if self.gflop else "" for usage in (self.pomona, self.peer)),
        ]


def measure_workload(name: str, benchmark: TrainingBenchmark, run_count: int = 1) -> ResultRow:
    """Measure `run_count` runs of pomona, against one run of the peer times `run_count`."""
    name += f"; {benchmark.model}n; Ultralytics with {benchmark.peer_settings or 'its defaults'}"
    pomona, peer = benchmark.measure_pomona(run_count), benchmark.measure_peer()
    return ResultRow(name, pomona, peer, run_count * benchmark.count_gflop(), run_count)


def write_profile(benchmark: TrainingBenchmark, path: Path) -> None:
    """Write PyTorch's table of the operators in a few eager steps to `path`."""
    overrides = "trainer.profiler=pytorch", "trainer.cuda_graphs=false"
    replace(benchmark, epochs=1, overrides=overrides).measure_pomona(keep_cache=True)
    shutil.copy(next(benchmark.directory.glob("runs/arms/*/seed0/fit-profile-rank0.txt")), path)


def run_gpu_benchmarks(directory: Path, options: argparse.Namespace) -> Iterator[ResultRow]:
    if options.data:
        data = export_yolo(options.data, directory)
    else:
        write_orchards(data := directory / "synthetic", 500, held_out_count=100, fruit_range=(5, 30))
    epoch_count, name = options.epochs or 30, (options.data or data).name
    benchmark = TrainingBenchmark(data, directory, options.peer_python, epoch_count, device="gpu").tune_peer()
    name = f"One run, {name}, {epoch_count} epochs"
    yield (single := measure_workload(name, benchmark))
    for model in MODELS[1:] if "run" in options.only else ():
        yield measure_workload(name, replace(benchmark, model=model))
    for override in GPU_VARIANTS if "variants" in options.only else ():
        variant = replace(benchmark, overrides=(override,)).measure_pomona()
        yield single._replace(workload=f"{single.workload}; `{override}`", pomona=variant)
    if "profile" in options.only:
        write_profile(benchmark, options.out.with_name("profile.txt"))
    if "sweep" not in options.only:
        return
    sweep, gflop = benchmark.measure_pomona(run_count=8), 8 * single.gflop
    yield ResultRow("8 such runs; the peer's time is 8 × one run", sweep, single.peer, gflop, 8)
    for run_count in options.together:
        name = f"8 such runs; the peer's time is that of {run_count} concurrent runs, scaled to 8"
        yield ResultRow(name, sweep, benchmark.measure_peer(run_count, keep_cache=True), gflop, 8 / run_count)


def run_cpu_benchmarks(directory: Path, options: argparse.Namespace) -> Iterator[ResultRow]:
    help_measurement = measure_commands([[*POMONA_COMMAND, "--help"]], directory)
    yield ResultRow("`pomona --help`", help_measurement, Measurement())
    if "crowded" in options.only:
        write_orchards(data := directory / "synthetic", 64, held_out_count=16, fruit_range=(500, 500))
        crowded = TrainingBenchmark(data, directory, options.peer_python, options.epochs or 3).tune_peer()
        yield measure_workload(f"64 images of 500 fruit each, {crowded.epochs} epochs", crowded)
    if "large" in options.only:
        write_large_images(directory / "large/source", 100)
        data = export_yolo(directory / "large/source", directory / "large")
        large = TrainingBenchmark(data, directory, options.peer_python, options.epochs or 10).tune_peer()
        yield measure_workload(f"100 images of 12 megapixels, {large.epochs} epochs", large)
    if not options.data:
        return
    data = export_yolo(options.data, directory)
    benchmark = TrainingBenchmark(data, directory, options.peer_python, options.epochs or 10)
    if "sweep" in options.only:
        sweep = replace(benchmark, image_size=320, epochs=options.epochs or 3).tune_peer()
        name = f"4 runs at 320 px, {sweep.epochs} epochs; the peer's time is 4 × one run"
        yield measure_workload(name, sweep, run_count=4)
    if "start" in options.only:
        for image_size in (320, 640):
            startup = replace(benchmark, image_size=image_size, first_batch_only=True)
            startup.measure_pomona(), startup.measure_peer()  # fills their caches
            name = f"To the end of the first batch at {image_size} px, with a warm cache"
            pomona = startup.measure_pomona(keep_cache=True)
            yield ResultRow(name, pomona, startup.measure_peer(keep_cache=True))
    if "run" in options.only:
        benchmark, name = benchmark.tune_peer(), f"One run, {options.data.name}, {benchmark.epochs} epochs"
        for model in MODELS:
            yield measure_workload(name, replace(benchmark, model=model))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cpu", "gpu"])
    parser.add_argument("--data", type=Path, help="a dataset directory; a GPU's default is synthetic images")
    parser.add_argument("--only", nargs="+", help=f"some of the workloads: {WORKLOADS}")
    parser.add_argument("--epochs", type=int, help="for every workload")
    parser.add_argument("--together", type=int, nargs="*", default=[4], help="concurrent peer runs (GPU)")
    parser.add_argument("--out", type=Path, default=Path("runs/speed.md"), help="written row by row")
    add_peer_option(parser)
    options = parser.parse_args()
    options.only = options.only or WORKLOADS[options.device]
    # In a subprocess, so that this process holds no GPU memory.
    command = [sys.executable, Path(__file__).with_name("peak_flops.py"), options.device]
    peak_gflops = float(subprocess.check_output(command))
    run_benchmarks = run_gpu_benchmarks if options.device == "gpu" else run_cpu_benchmarks
    options.out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as directory, options.out.open("w", buffering=1) as table:
        table.write(f"Peak: {peak_gflops:,.0f} GFLOP/s.\n\n| {' | '.join(COLUMNS)} |\n|---|{'---:|' * 6}\n")
        for row in run_benchmarks(Path(directory), options):
            table.write(f"| {' | '.join(row.format_cells(peak_gflops))} |\n")
    print(options.out.read_text())


if __name__ == "__main__":
    main()
