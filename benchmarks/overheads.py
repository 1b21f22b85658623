"""A run's CPU time and memory growth by stage. It takes the overrides of `pomona train`."""

import gc
import pkgutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import psutil

import pomona.launchers.preload  # noqa: F401 (as in a worker)
from pomona.config import instantiate
from pomona.config.compose import compose_config
from pomona.runs.run_directory import RunDirectory
from pomona.training import profiling, task

STAGE_FUNCTIONS = {
    "Dataset indexing": "pomona.config.instantiate:build_dataset_index",
    "Image cache": "pomona.training.datamodule:open_image_cache",
    "Dry step": "pomona.training.profiling:run_dry_step",
    "Model construction": "pomona.training.task:build_detector",
    "FLOP count": "pomona.training.task:measure_complexity",
    "Batch loading": "pomona.data.batching:LetterboxDataset.__getitem__",
    "Input conversion": "pomona.data.batching:to_network_input",
    "Forward pass": "pomona.models.detector:ComposedDetector.forward",
    "Backward pass": "torch:Tensor.backward",
    "Label assignment": "pomona.losses.task_aligned:TaskAlignedAssigner.__call__",
    "Loss": "pomona.models.detector:ComposedDetector.compute_loss_from_logits",
    "Optimizer": "pomona.training.module:DetectionModule.training_step",
    "EMA update": "pomona.training.ema:EMACallback.on_train_batch_end",
    "Layer fusion": "pomona.models.detector:Detector.create_fused_copy",
    "Box decoding": "pomona.models.detector:ComposedDetector.detect",
    "NMS": "pomona.models.detector:select_detections",
    "Matching and AP": "pomona.evaluation.metric:DetectionMetric.compute",
    "Best weights": "pomona.training.callbacks:BestWeights.on_validation_end",
    "Checkpoints": "pomona.training.callbacks:EpochCheckpoint.on_train_epoch_end",
    "Test results": "pomona.runs.run_directory:RunDirectory.write_test_results",
    "Other": "pomona.training.task:run_training",
}
INCLUSIVE_STAGES = {"Dry step", "FLOP count"}  # these include the stages that they call


class StageProfiler:
    """Attributes CPU time and resident memory growth to the innermost running stage."""

    def __init__(self) -> None:
        self.stack: list[str] = []
        self.seconds, self.grown_bytes, self.last_usage = Counter[str](), Counter[str](), (0.0, 0)

    def wrap_function(self, stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def call_profiled(*arguments: Any, **options: Any) -> Any:
            self._record_usage()
            self.stack.append(next(iter(INCLUSIVE_STAGES.intersection(self.stack)), stage))
            try:
                return function(*arguments, **options)
            finally:
                self._record_usage()
                self.stack.pop()

        return call_profiled

    def _record_usage(self) -> None:
        previous, self.last_usage = self.last_usage, (time.process_time(), psutil.Process().memory_info().rss)
        for stage in self.stack[-1:]:
            self.seconds[stage] += self.last_usage[0] - previous[0]
            self.grown_bytes[stage] += self.last_usage[1] - previous[1]


def main() -> None:
    profiler, config = StageProfiler(), compose_config(sys.argv[1:])
    for stage, function_path in STAGE_FUNCTIONS.items():
        parent_path, _, name = function_path.replace(":", ".").rpartition(".")
        parent = pkgutil.resolve_name(parent_path)
        setattr(parent, name, profiler.wrap_function(stage, getattr(parent, name)))
    dataset = instantiate.build_dataset_index(config)
    profiling.run_dry_step(config, len(dataset.classes))
    with tempfile.TemporaryDirectory() as directory:
        task.run_training(config, dataset, RunDirectory(Path(directory)))
    gc.unfreeze()  # undoes the preload; else extension modules report leaks at exit
    print("| Stage | Seconds | Fraction | Resident MB gained |\n|---|---:|---:|---:|")
    for stage, seconds in profiler.seconds.most_common():
        fraction = seconds / profiler.seconds.total()
        print(f"| {stage} | {seconds:.2f} | {fraction:.1%} | {profiler.grown_bytes[stage] / 1e6:.0f} |")


if __name__ == "__main__":
    main()
