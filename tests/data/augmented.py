"""Builds one batch for both augmentation backends, from noise images of any size."""

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from pomona.data.batching import AugmentedDataset, DeferredDataset
from pomona.data.device_transforms import load_pixel_buffer
from pomona.data.images import compute_resized_shape
from pomona.data.index import ImageRecord
from pomona.data.transforms import AugmentationSettings

IMAGE_SIZE = 64
DEFAULT_SETTINGS = AugmentationSettings(
    mosaic=0.7, mosaic_epochs=1, zoom=0.5, shift=0.1, hsv_gains=(0.015, 0.7, 0.4), flip=0.5
)


class NoiseCache:
    """An `ImageCache` of uniform noise, on which a pixel read from a wrong index is detectable."""

    def __getitem__(self, record):
        rng = np.random.default_rng(int(record.name))
        return rng.integers(256, size=compute_resized_shape(record, IMAGE_SIZE), dtype=np.uint8)


def make_random_record(index, width, height):
    rng, box_count = np.random.default_rng(index), index % 4
    boxes = np.sort(rng.random((box_count, 2, 2)) * (width, height), 1).reshape(-1, 4)
    labels, is_crowd = rng.integers(3, size=box_count), rng.random(box_count) < 0.2
    return ImageRecord(str(index), width, height, str(index), boxes, labels, is_crowd)


def build_noise_dataset(sizes, settings=DEFAULT_SETTINGS, seed=0):
    """Return an `AugmentedDataset` with one image for each (width, height) in `sizes`."""
    records = [make_random_record(index, *size) for index, size in enumerate(sizes)]
    return AugmentedDataset(records, NoiseCache(), IMAGE_SIZE, settings, seed)


def build_batch_pair(sizes, settings=DEFAULT_SETTINGS, seed=0, device="cpu"):
    """Return OpenCV's `Batch`, and the equivalent `DeferredBatch` and its pixel buffer on `device`."""
    dataset, key = build_noise_dataset(sizes, settings, seed), (0, list(range(len(sizes))))
    deferred = DeferredDataset(dataset)
    deferred_batch = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), deferred[key])
    pixel_buffer = load_pixel_buffer(dataset.images, dataset.cache, deferred.buffer_offsets, device)
    return dataset[key], deferred_batch, pixel_buffer


def assert_pixels_close(pixels, expected):
    """Assert the tolerance in docs/training.md. A differently rounded hue makes a few large errors."""
    assert (pixels.shape, pixels.dtype) == (expected.shape, expected.dtype)
    assert pixels.stride() == expected.stride()
    errors = (pixels.cpu().float() - expected).abs()
    assert errors.mean() < 0.5
    assert (errors <= 1).float().mean() > 0.99
