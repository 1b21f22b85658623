"""Times training against Ultralytics: the same network, split, image size, batch, epochs and mosaic schedule.

Each is timed as a whole command, one after the other, with every core and an empty cache.
Ultralytics gets the fastest of its `cache`, `compile` and `workers` settings, found by short trials.
Both validate after every epoch. pomona then scores the test split, and the peer the validation split again.
"""

import argparse
import csv
import json
import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from joblib import cpu_count
from monitor import Measurement, measure_commands

from pomona.data.index import SPLITS

POMONA_COMMAND = [sys.executable, "-m", "pomona"]
PEER_SCRIPT = Path(__file__).absolute().with_name("peer.py")
TRIAL_EPOCHS = 3
LONG_RUN_EPOCHS = 200  # the default recipe's


@dataclass
class TrainingBenchmark:
    """One training workload, which either program can run in `directory`."""

    data: Path  # a YOLO dataset that the peer may write into
    directory: Path
    peer_python: Path
    epochs: int
    image_size: int = 640
    batch_size: int = 16
    device: str = "cpu"
    model: str = "yolov8"  # at scale n
    first_batch_only: bool = False
    peer_settings: dict = field(default_factory=dict)  # further arguments of Ultralytics' `train`
    overrides: tuple[str, ...] = ()  # further arguments of `pomona train`

    @property
    def mosaic_off_epochs(self) -> int:
        return 10 if self.epochs >= 10 else 0  # the peer's schedule

    def measure_pomona(self, run_count: int = 1, keep_cache: bool = False) -> Measurement:
        """Measure one command that trains `run_count` seeds."""
        for name in ["runs"] if keep_cache else ["runs", "cache"]:
            shutil.rmtree(self.directory / name, ignore_errors=True)
        overrides = [
            f"model={self.model}",
            "dataset=folder",
            f"dataset.root={self.data}",
            f"recipe.epochs={self.epochs}",
            f"recipe.image_size={self.image_size}",
            f"recipe.batch_size={self.batch_size}",
            f"recipe.augment.mosaic_off_epochs={self.mosaic_off_epochs}",
            f"trainer.accelerator={self.device}",
            f"seed={','.join(map(str, range(run_count)))}",
            *self.overrides,
        ]

        def is_first_batch_done() -> bool:
            log_files = self.directory.glob("runs/arms/*/seed0/train.log")
            return any("first batch" in log_file.read_text() for log_file in log_files)

        command = [*POMONA_COMMAND, "train", *["-m"] * (run_count > 1), *overrides]
        measurement = self._measure_commands([command], is_first_batch_done)
        for file in self.directory.glob("runs/arms/*/seed0/metrics.csv"):
            measurement.epoch_end_times = [float(row["time"]) for row in csv.DictReader(file.open())]
        return measurement

    def count_gflop(self) -> float:
        """Return the GFLOP of pomona's last run, as direct convolutions. A training step is three passes."""
        model = json.loads(next(self.directory.glob("runs/arms/*/seed0/result.json")).read_text())["model"]
        train, val, test = (len(list(self.data.glob(f"images/{split}/*"))) for split in SPLITS)
        return model["gflops"] * ((3 * train + val) * self.epochs + test)

    def measure_peer(self, run_count: int = 1, keep_cache: bool = False) -> Measurement:
        """Measure `run_count` concurrent runs of Ultralytics."""
        shutil.rmtree(self.directory / "peer", ignore_errors=True)
        for cache_file in [] if keep_cache else self.data.rglob("*.cache"):
            cache_file.unlink()
        settings = self.peer_settings | {
            "model": f"{self.model}n.yaml",
            "data": str(self.data / "data.yaml"),
            "epochs": self.epochs,
            "imgsz": self.image_size,
            "batch": self.batch_size,
            "close_mosaic": self.mosaic_off_epochs,
            "device": "cpu" if self.device == "cpu" else 0,
        }
        prefix, thread_count = [self.peer_python.absolute(), PEER_SCRIPT], max(cpu_count() // run_count, 1)
        commands = [
            [*prefix, self.directory / f"peer/{seed}", thread_count, json.dumps(settings | {"seed": seed})]
            for seed in range(run_count)
        ]
        measurement = self._measure_commands(commands, (self.directory / "peer/0/first_batch").exists)
        for file in self.directory.glob("peer/0/epoch_end_times.json"):
            measurement.epoch_end_times = json.loads(file.read_text())
        return measurement

    def tune_peer(self) -> "TrainingBenchmark":
        """Return this workload with the `peer_settings` that finish it soonest, trying each in turn."""
        trial, best_settings = replace(self, epochs=min(self.epochs, TRIAL_EPOCHS)), {}

        def measure_trial(settings: dict) -> float:
            measurement = replace(trial, peer_settings=settings).measure_peer()
            is_short = trial.epochs == self.epochs or self.first_batch_only
            seconds = measurement.seconds if is_short else measurement.project_seconds(self.epochs)
            print(f"Ultralytics with {settings}: {seconds:.1f} s", file=sys.stderr)
            return seconds

        best_seconds = measure_trial(best_settings)
        # On a CPU, Ultralytics ignores `workers`.
        changes = [{"cache": True}, {"compile": True}] + [{"workers": cpu_count()}] * (self.device == "gpu")
        for change in changes:
            if (seconds := measure_trial(best_settings | change)) < best_seconds:
                best_seconds, best_settings = seconds, best_settings | change
        return replace(self, peer_settings=best_settings)

    def _measure_commands(self, commands: list[list], is_first_batch_done: Callable[[], bool]) -> Measurement:
        until = is_first_batch_done if self.first_batch_only else None
        return measure_commands(commands, self.directory, self.device == "gpu", until)


def export_yolo(data: Path, directory: Path) -> Path:
    """Export `data` under `directory`. The copy fixes the split, and the peer writes into its dataset."""
    command = [*POMONA_COMMAND, "check", data.absolute(), "--out", directory, "--export", "yolo"]
    measure_commands([command], directory)
    return directory / "yolo"


def add_peer_option(parser: argparse.ArgumentParser) -> None:
    default = Path(__file__).parents[1] / ".venv-peer/bin/python"
    parser.add_argument("--peer-python", type=Path, default=default, help="an interpreter with Ultralytics")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="any dataset directory that pomona reads")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--image-size", type=int, default=640)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--model", choices=["yolov8", "yolo11", "yolo26"], default="yolov8")
    parser.add_argument("--peer-settings", type=json.loads, metavar="JSON", help="instead of the trials")
    add_peer_option(parser)
    options = vars(parser.parse_args())
    with tempfile.TemporaryDirectory() as directory:
        data = export_yolo(options.pop("data"), Path(directory))
        benchmark = TrainingBenchmark(data, Path(directory), **options)
        if benchmark.peer_settings is None:
            benchmark = benchmark.tune_peer()
        pomona, peer = benchmark.measure_pomona(), benchmark.measure_peer()
    for name, measurement in (("pomona", pomona), (f"Ultralytics with {benchmark.peer_settings}", peer)):
        print(f"{name}: {measurement.seconds:.1f} s, {measurement.peak_bytes / 1e9:.1f} GB")
    print(f"Ratio: {peer.seconds / pomona.seconds:.2f}")
    if benchmark.epochs > 1:
        ratio = peer.project_seconds(LONG_RUN_EPOCHS) / pomona.project_seconds(LONG_RUN_EPOCHS)
        print(f"Projected to {LONG_RUN_EPOCHS} epochs: {ratio:.2f}")


if __name__ == "__main__":
    main()
