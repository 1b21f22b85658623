"""Each model's GFLOPs, training time and inference time on one CPU thread, relative to YOLOv8n's.

python benchmarks/models.py --jobs 8                          every option in conf/, eight at a time
python benchmarks/models.py "model/conv=odconv" --profile     one model, with its most expensive operators

The column "per GFLOP" is the relative training time divided by the relative GFLOPs.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from typing import NamedTuple

import torch
from torch.profiler import profile

from pomona.config.catalog import list_model_options, read_default_options
from pomona.config.compose import compose_config
from pomona.config.instantiate import build_detector
from pomona.data.batching import Targets
from pomona.models.complexity import measure_complexity
from pomona.models.cpu_kernels import enable_cpu_kernels
from pomona.runtime import WORKER_ENVIRONMENT, configure_worker_environment
from pomona.training.devices import resolve_precision

BASELINE = "model=yolov8"
BOXES_PER_IMAGE = 12


class Workload(NamedTuple):
    gflops: float
    run_training_step: Callable[[], None]  # the loss and its gradient
    run_inference: Callable[[], None]  # fused, at batch size 1, with NMS


def measure_seconds(functions: Sequence[Callable[[], None]], duration: float) -> list[list[float]]:
    """Return the CPU times of each of `functions`, called in turn so that load affects them equally.

    After a warm-up call, each is timed at least twice, and until the last has taken `duration` seconds.
    """
    times: list[list[float]] = [[] for _ in functions]
    while len(times[-1]) < 3 or sum(times[-1][1:]) < duration:
        for function, function_times in zip(functions, times, strict=True):
            start_time = time.process_time()
            function()
            function_times.append(time.process_time() - start_time)
    return [function_times[1:] for function_times in times]


def measure_min_seconds(functions: Sequence[Callable[[], None]], duration: float) -> list[float]:
    return list(map(min, measure_seconds(functions, duration)))


def restart_with_worker_environment() -> None:
    if not WORKER_ENVIRONMENT.items() <= os.environ.items():  # the allocator reads it at process start
        configure_worker_environment()
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | WORKER_ENVIRONMENT)


def create_workload(overrides: str, batch_size: int, image_size: int) -> Workload:
    torch.manual_seed(0)
    detector = build_detector(compose_config(overrides.split()), class_count=1, load_pretrained=False)
    enable_cpu_kernels(detector)
    detector.call_module_hooks("anneal", 50, 100)
    images = torch.rand(batch_size, 3, image_size, image_size).to(memory_format=torch.channels_last)
    corners, sizes = torch.rand(2, batch_size * BOXES_PER_IMAGE, 2)
    boxes = image_size * torch.cat([0.8 * corners, 0.8 * corners + 0.05 + 0.15 * sizes], 1)
    image_indices = torch.arange(batch_size).repeat_interleave(BOXES_PER_IMAGE)
    targets = Targets(boxes, torch.zeros_like(image_indices), image_indices)
    fused_detector = detector.create_fused_copy()
    autocast = torch.autocast("cpu", enabled=resolve_precision("auto", "cpu") == "bf16-mixed")

    def run_training_step() -> None:
        detector.zero_grad()
        autocast(detector.compute_loss)(images, targets).total.backward()

    @autocast
    @torch.inference_mode()
    def run_inference() -> None:
        fused_detector.detect(images[:1], 300)

    return Workload(measure_complexity(detector, image_size)[0].gflops, run_training_step, run_inference)


create_cached_workload = cache(create_workload)  # for the baseline, once in each process


def measure_model(overrides: str, options: argparse.Namespace) -> str:
    """Time the model of `overrides` in turn with the baseline, and return its row of the table."""
    torch.set_num_threads(1)
    sizes = options.batch_size, options.image_size
    baseline, model = create_cached_workload(BASELINE, *sizes), create_workload(overrides, *sizes)
    training = measure_min_seconds([baseline.run_training_step, model.run_training_step], options.seconds)
    inference = measure_min_seconds([baseline.run_inference, model.run_inference], options.seconds / 4)
    if options.profile and overrides != BASELINE:
        for function in (model.run_training_step, model.run_inference):
            with profile() as profiler:
                function()
            print(profiler.key_averages().table(sort_by="self_cpu_time_total", row_limit=12))
    gflops_ratio, training_ratio = model.gflops / baseline.gflops, training[1] / training[0]
    return (
        f"| `{overrides}` | {model.gflops:.1f} | {gflops_ratio:.2f} "
        f"| {1000 * training[1] / options.batch_size:.0f} | {training_ratio:.2f} "
        f"| {training_ratio / gflops_ratio:.2f} "
        f"| {1000 * inference[1]:.0f} | {inference[1] / inference[0]:.2f} |"
    )


def list_default_models() -> list[str]:
    """Return an override for each option that is not its group's default, and the levels of the papers."""
    defaults, groups = read_default_options(), list_model_options().items()
    overrides = [f"{group}={name}" for group, names in groups for name in names if name != defaults[group]]
    return [*overrides, "model.levels=[2,3,4]", "model.levels=[2,3,4,5]"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", help="each a quoted list of overrides")
    parser.add_argument("--image-size", type=int, default=320)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=1.5, help="duration of each model's training timing")
    parser.add_argument("--jobs", type=int, default=1, help="models that are timed at once")
    parser.add_argument("--profile", action="store_true")
    options = parser.parse_args()
    restart_with_worker_environment()

    times = "Training, ms per image | × YOLOv8n | per GFLOP | Inference, ms | × YOLOv8n"
    print(f"| Model | GFLOPs | × YOLOv8n | {times} |\n|---|" + "---:|" * 7, flush=True)
    models = [BASELINE, *(options.models or list_default_models())]
    with ProcessPoolExecutor(options.jobs) as executor:
        for row in (executor.map if options.jobs > 1 else map)(
            partial(measure_model, options=options), models
        ):
            print(row, flush=True)


if __name__ == "__main__":
    main()
