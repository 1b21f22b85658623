from dataclasses import replace

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from pomona.data.batching import LetterboxDataset, generate_training_keys, list_evaluation_keys
from pomona.data.images import PAD_VALUE
from pomona.data.index import ImageRecord
from tests.data.augmented import DEFAULT_SETTINGS, IMAGE_SIZE, NoiseCache, build_noise_dataset

SETTINGS = replace(DEFAULT_SETTINGS, mosaic=1, mosaic_epochs=2)


def load_pixels(epoch, indices, settings=SETTINGS, seed=0):
    return build_noise_dataset([(64, 48)] * 6, settings, seed)[epoch, indices].pixels


def test_letterbox_batch_shifts_boxes_and_omits_crowd_regions():
    boxes = np.array([[0, 0, 128, 64], [10, 20, 30, 40]], float)
    record = ImageRecord("0", 128, 64, "", boxes, np.array([1, 2]), np.array([True, False]))
    batch = LetterboxDataset([record], NoiseCache(), IMAGE_SIZE)[0, [0, 0]]
    assert batch.targets.boxes.tolist() == [[5, 26, 15, 36]] * 2
    assert (batch.targets.labels.tolist(), batch.targets.image_indices.tolist()) == ([2, 2], [0, 1])
    network_input = batch.to_network_input()
    assert network_input.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(network_input[:, :, :16], torch.full((2, 3, 16, 64), PAD_VALUE / 255))


def test_sample_depends_only_on_seed_epoch_and_index():
    expected = load_pixels(0, [0, 1, 2])[2]
    assert load_pixels(0, [2, 5])[0].equal(expected)
    assert not load_pixels(1, [2])[0].equal(expected)
    assert not load_pixels(0, [2], seed=1)[0].equal(expected)


def test_mosaic_is_off_after_mosaic_epochs():
    without_mosaic = replace(SETTINGS, mosaic=0)
    assert not load_pixels(1, [0]).equal(load_pixels(1, [0], without_mosaic))
    assert load_pixels(2, [0]).equal(load_pixels(2, [0], without_mosaic))


def test_albumentations_is_seeded_per_sample():
    settings = replace(SETTINGS, extra={"GaussNoise": {"p": 1}})
    assert load_pixels(0, [0, 1], settings)[1].equal(load_pixels(0, [1], settings)[0])
    assert not load_pixels(0, [1], settings).equal(load_pixels(0, [1]))


def test_each_epoch_is_a_new_permutation():
    keys = list(generate_training_keys(10, 4, seed=0, epochs=range(2)))
    first, second = (
        [index for _, indices in batches for index in indices] for batches in (keys[:3], keys[3:])
    )
    assert [epoch for epoch, _ in keys] == [0, 0, 0, 1, 1, 1]
    assert first != second
    assert sorted(first) == sorted(second) == list(range(10))
    assert list(generate_training_keys(10, 4, seed=0, epochs=range(1, 2))) == keys[3:]


@given(st.integers(1, 30), st.integers(1, 9), st.integers(1, 5))
def test_ranks_partition_each_training_batch(image_count, batch_size, world_size):
    arguments = image_count, batch_size, 0, range(1)
    keys_by_rank = [generate_training_keys(*arguments, rank, world_size) for rank in range(world_size)]
    for (_, batch), *shards in zip(generate_training_keys(*arguments), *keys_by_rank, strict=True):
        assert all(shard for _, shard in shards)
        replica_count = world_size if len(batch) < world_size else 1
        assert sorted(index for _, shard in shards for index in shard) == sorted(batch * replica_count)


@given(st.integers(1, 30), st.integers(1, 9), st.integers(1, 5))
def test_evaluation_batches_are_independent_of_world_size(image_count, batch_size, world_size):
    keys_by_rank = [
        list_evaluation_keys(image_count, batch_size, rank, world_size) for rank in range(world_size)
    ]
    expected = [tuple(batch) for _, batch in list_evaluation_keys(image_count, batch_size)]
    assert all(keys_by_rank)
    assert sorted({tuple(batch) for keys in keys_by_rank for _, batch in keys}) == expected
    assert [index for batch in expected for index in batch] == list(range(image_count))
