from types import SimpleNamespace

import pytest
import torch

from pomona.config.instantiate import build_dataset_index, build_detector
from pomona.data.cache import compute_resident_bytes
from pomona.training.datamodule import DetectionDataModule
from tests.data.augmented import assert_pixels_close
from tests.tiny import compose_tiny_config


def create_datamodule(config, rank=0, world_size=1, **options):
    datamodule = DetectionDataModule(build_dataset_index(config), config.recipe, config.seed, **options)
    datamodule.trainer = SimpleNamespace(global_rank=rank, world_size=world_size)
    datamodule.setup("fit")
    return datamodule


def test_batches_depend_on_seed_but_not_on_model():
    def load_epoch(*overrides):
        config = compose_tiny_config(*overrides)
        build_detector(config, 1)
        loader = create_datamodule(config).train_dataloader()
        return [(batch.pixels.numpy().tobytes(), batch.targets.boxes.tolist()) for batch in loader]

    assert load_epoch() == load_epoch("model/neck=repgfpn", "loss=inner_siou") != load_epoch("seed=1")


def test_global_batch_size_is_set_only_for_sharded_batches():
    loader = create_datamodule(compose_tiny_config(), rank=2, world_size=3).train_dataloader()
    assert [(len(batch.indices), batch.targets.global_batch_size) for batch in loader] == [
        (1, 4),
        (1, 4),
        (2, None),
    ]


@pytest.mark.parametrize(("limit", "batch_count"), [(2, 2), (0.7, 2), (0.01, 1), (1.0, 3), (9, 3)])
def test_limit_train_batches_keeps_the_start_of_each_epoch(limit, batch_count):
    config = compose_tiny_config()
    full, limited = (
        create_datamodule(config, limit_train_batches=value).train_dataloader() for value in (None, limit)
    )
    for _ in range(config.recipe.epochs):
        assert [batch.indices for batch in limited] == [batch.indices for batch in full][:batch_count]


@pytest.mark.parametrize(
    ("overrides", "shard"), [([], (2, 3)), (["dataset.image_size=100", "dataset.tile=64"], (0, 1))]
)
def test_device_augmentation_yields_the_same_batches(overrides, shard):
    config = compose_tiny_config(*overrides)
    on_host, on_device = (create_datamodule(config, *shard, augment_device=name) for name in (None, "cpu"))
    loaders = on_host.train_dataloader(), on_device.train_dataloader()
    for _ in range(config.recipe.epochs):
        for expected, deferred in zip(*loaders, strict=True):
            batch = on_device.on_after_batch_transfer(deferred, 0)
            torch.testing.assert_close(batch[1:], expected[1:], rtol=0, atol=0)
            assert_pixels_close(batch.pixels, expected.pixels)
    assert on_device.pixels[1:].nbytes == compute_resident_bytes(on_device.dataset, config.recipe.image_size)
