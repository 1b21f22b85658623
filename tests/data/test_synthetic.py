import pytest

from pomona.data.index import SPLITS
from pomona.data.synthetic import load_synthetic_dataset
from pomona.errors import InputError

ARGUMENTS = {
    "seed": 0,
    "train_images": 6,
    "val_images": 1,
    "test_images": 1,
    "image_size": 64,
    "fruit": [2, 4],
}


def test_dataset_is_determined_by_its_seed(tmp_path, monkeypatch):
    dataset = load_synthetic_dataset(**ARGUMENTS)
    monkeypatch.setenv("POMONA_CACHE", str(tmp_path))
    assert load_synthetic_dataset(**ARGUMENTS).digest == dataset.digest
    assert load_synthetic_dataset(**ARGUMENTS | {"seed": 1}).digest != dataset.digest
    assert [len(dataset.get_split(split)) for split in SPLITS] == [6, 1, 1]
    assert all(2 <= len(image.boxes) <= 4 for image in dataset.images)


@pytest.mark.parametrize(
    ("name", "value"), [("val_images", 0), ("image_size", 31), ("fruit", [4, 2]), ("fruit", 3)]
)
def test_invalid_argument_is_rejected(name, value):
    with pytest.raises(InputError, match=f"dataset.{name} must be"):
        load_synthetic_dataset(**ARGUMENTS | {name: value})
