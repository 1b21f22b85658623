"""Augmentation throughput: with OpenCV on one core, and with torch on a GPU, or else on the CPU."""

import argparse
import time

import torch
from torch.utils._pytree import tree_map_only

from pomona import runtime
from pomona.config.compose import compose_config
from pomona.config.instantiate import build_dataset_index
from pomona.data.device_transforms import apply_batch_augmentation
from pomona.training.datamodule import DetectionDataModule

OVERRIDES = """dataset.train_images=16 dataset.val_images=1 dataset.test_images=1 dataset.image_size=640
recipe.image_size=640 recipe.batch_size=16 recipe.epochs=10000 recipe.augment.mosaic=1"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=10)
    batch_count, device = parser.parse_args().batches, "cuda" if torch.cuda.is_available() else "cpu"
    config = compose_config(OVERRIDES.split())
    dataset, streams = build_dataset_index(config), []
    for augment_device in (None, device):
        datamodule = DetectionDataModule(dataset, config.recipe, 0, augment_device=augment_device)
        datamodule.setup("fit")
        streams.append(datamodule.train_dataloader().stream)
    batches, deferred_batches = streams
    params = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), next(deferred_batches).params)
    synchronize = torch.get_device_module(device).synchronize
    runtime.disable_opencv_threads()
    for name, function in {
        "OpenCV, with parameter sampling": lambda: next(batches),
        "Parameter sampling for a device": lambda: next(deferred_batches),
        f"Augmentation on {device}": lambda: apply_batch_augmentation(datamodule.pixels, params),
    }.items():
        function()
        synchronize()
        start_time = time.perf_counter()
        for _ in range(batch_count):
            function()
        synchronize()
        print(f"{name}: {16 * batch_count / (time.perf_counter() - start_time):,.0f} images/s")
    if device == "cuda":
        print(f"Peak GPU memory: {torch.cuda.max_memory_allocated() / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
