import cv2
import numpy as np
import pytest
from PIL import Image

from pomona.inference.layercam import compute_layercam
from pomona.inference.metadata import ModelMetadata
from pomona.inference.sources import Frame
from pomona.inference.torch_engine import TrainedModel, load_trained_model
from pomona.inference.trust import TrustPolicy
from tests.inference.helpers import USER_CONFIG, create_image, run_cli
from tests.models.helpers import create_detector


@pytest.fixture
def model(run_path):
    return load_trained_model(run_path, TrustPolicy([USER_CONFIG]))


@pytest.mark.parametrize(("layer_name", "tile_size"), [("stem", 0), ("neck", 0), ("backbone.stem.1", 64)])
def test_heat_map_concentrates_on_detections(model, layer_name, tile_size):
    image = np.hstack([create_image(seed, 64, 64) for seed in (0, 1)]) if tile_size else create_image()
    model = TrainedModel(model.detector, model.metadata.apply_overrides(tile=tile_size))
    heat_map, boxes = compute_layercam(model, Frame.from_image(image), layer_name, None, image.shape)
    box_mask = np.zeros(heat_map.shape, bool)
    for x1, y1, x2, y2 in boxes.round().astype(int):
        box_mask[y1:y2, x1:x2] = True
    assert heat_map.max() == 1 and heat_map[box_mask].mean() > 2 * heat_map[~box_mask].mean()


def test_heat_map_is_flip_equivariant_with_flip_tta(model):
    image, model.detector.flip_tta = create_image(0, 64, 64), True
    heat_map, flipped_map = (
        compute_layercam(model, Frame.from_image(pixels), "neck", None, image.shape)[0]
        for pixels in (image, image[:, ::-1].copy())
    )
    np.testing.assert_allclose(heat_map, flipped_map[:, ::-1], atol=1e-3)
    assert np.abs(heat_map - heat_map[:, ::-1]).max() > 0.5


def test_explain_draws_one_panel_per_run_and_validates_names(run_path, run_copy, tmp_path, capsys):
    Image.fromarray(create_image()).save(image_path := tmp_path / "tree.png")
    arguments = [image_path, "--out", tmp_path / "out"]
    assert run_cli("explain", run_path, run_copy, *arguments, "--at", "stage2") == 0
    assert cv2.imread(str(tmp_path / "out/tree.png.stage2.jpg")).shape[1] // 640 == 3
    assert run_cli("explain", run_path, *arguments, "--at", "stag2") == 2
    assert "Did you mean stage2" in capsys.readouterr().err
    assert run_cli("explain", run_path, *arguments, "--class", "pear") == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "override", ["experiment=pear", "model=yolov7_tiny", "model=ssd", "model=faster_rcnn"]
)
def test_heat_map_of_other_architectures_is_zero_without_detections(override):
    detector, image = create_detector(override).create_fused_copy(), create_image()
    for name, parameter in detector.named_parameters():
        if "towers" in name and name.endswith("bias"):
            parameter.zero_()
        elif ".bn3.weight" in name:  # otherwise an untrained ResNet's scores saturate
            parameter.fill_(0.1)
    for threshold in (0.0, 1.0):
        model = TrainedModel(detector, ModelMetadata(["fruit"], 64, threshold, 10))
        heat_map, _ = compute_layercam(model, Frame.from_image(image), "backbone", None, image.shape)
        assert heat_map.max() == 1 - threshold
