from pathlib import Path

import pytest
import yaml

from pomona.data.datasets import load_directory_dataset
from pomona.data.options import DatasetOptions
from pomona.errors import InputError
from tests.data.builders import make_specs, scan_directory, write_yolo


def test_config_file_lists_every_option_with_its_default():
    config = yaml.safe_load((Path(__file__).parents[2] / "conf/dataset/folder.yaml").read_bytes())
    config["split"] = tuple(config["split"])
    assert {key: value for key, value in config.items() if key not in ("_target_", "root", "tile")} == {
        name: field.default for name, field in DatasetOptions.model_fields.items()
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": [70, 10, 20]}, r"dataset.split=\[70, 10, 20\] .* sum to 1"),
        ({"split": 0.7}, "dataset.split=0.7 .* sum to 1"),
        ({"split_seed": "a"}, "dataset.split_seed='a' .* integer"),
        ({"format": "yollo"}, "Did you mean yolo"),
        ({"format": "voc"}, r"no labels \(Pascal VOC XML\)"),
        ({"encoding": "x"}, "dataset.encoding='x' .* gbk"),
        ({"group": "("}, "not a regular expression"),
        ({"group": "zzz"}, "matches no file"),
        ({"resplit": True}, "no effect"),
        ({"skip_bad": "no"}, "dataset.skip_bad='no' .* boolean"),
        ({"tags": "gone.csv"}, "no file gone.csv"),
        ({"wher": "a=b"}, "Did you mean where"),
    ],
)
def test_invalid_option_is_rejected(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        load_directory_dataset(str(write_yolo(tmp_path, make_specs(3))), **options)


def test_numeric_labels_directory_is_accepted(tmp_path):
    (write_yolo(tmp_path, make_specs(3)) / "labels").rename(tmp_path / "2024")
    assert scan_directory(tmp_path, labels=2024).counts["boxes_used"] == 3
