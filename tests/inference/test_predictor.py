import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image

from pomona import load
from pomona.errors import InputError
from tests.inference.helpers import (
    USER_CONFIG,
    assert_predictions_close,
    create_image,
    read_json,
    read_test_image_ids,
    train_slim_run,
)


@pytest.mark.parametrize("options", [{"batch_size": 5}, {"engine": "torch"}, {"engine": "onnxruntime"}])
def test_predictions_are_independent_of_batch_and_engine(run_path, dataset_root, options):
    predictor = load(run_path, config_dirs=[USER_CONFIG], precision="fp32")
    directory = dataset_root / "images/test"
    predictions = list(load(run_path, config_dirs=[USER_CONFIG], **options).stream(directory))
    assert len(predictions) == 12
    for prediction in predictions:
        assert_predictions_close(prediction, predictor.predict(directory / prediction.file_name))


def test_tiled_prediction_matches_the_stored_test_predictions(tmp_path, dataset_root):
    overrides = ["dataset=folder", f"dataset.root={dataset_root}", "dataset.tile=64", "recipe.epochs=1"]
    run_path = train_slim_run(tmp_path / "run", *overrides)
    predictor = load(run_path, config_dirs=[USER_CONFIG], engine="torch", confidence=0)
    prediction = predictor.predict(dataset_root / "images/test/001.jpg")
    image_id, rows = read_test_image_ids(run_path)["001.jpg"], read_json(run_path / "predictions.json")
    expected = [row["score"] for row in rows if row["image_id"] == image_id][:20]
    assert len(expected) == 20
    np.testing.assert_allclose(prediction.scores[:20], expected, atol=1e-6)
    assert prediction.boxes[:, 2].max() > 150


def test_dark_12_bit_frame_is_predicted_at_the_scale_of_training(tmp_path, dataset_root):
    root = shutil.copytree(dataset_root, tmp_path / "dataset")
    for path in root.rglob("*.jpg"):
        gain = 2 if path.parent.name == "test" else 16
        cv2.imwrite(str(path.with_suffix(".png")), cv2.imread(str(path)).astype(np.uint16) * gain)
        path.unlink()
    run_path = train_slim_run(tmp_path / "run", "dataset=folder", f"dataset.root={root}", "recipe.epochs=1")
    predictor = load(run_path, config_dirs=[USER_CONFIG], engine="torch", confidence=0)
    assert set(predictor.metadata.white_levels.values()) == {4095}
    path = root / "images/test/001.png"
    expected = predictor.predict(
        (cv2.imread(str(path), cv2.IMREAD_UNCHANGED)[..., ::-1] >> 4).astype(np.uint8)
    )
    for prediction in (predictor.predict(path), next(predictor.stream(path))):
        assert len(prediction) and np.array_equal(prediction.scores, expected.scores)


def test_tile_detections_are_offset_and_merged(run_path, predictor):
    tile = create_image(3, 64, 64)
    image = np.hstack([np.full((64, 51, 3), 114, np.uint8), tile])
    prediction = load(run_path, config_dirs=[USER_CONFIG], tile=64).predict(image)
    expected_box = predictor.predict(tile).boxes[0] + [51, 0, 51, 0]
    assert (np.abs(prediction.boxes - expected_box).max(1) < 3).sum() == 1


def test_path_array_and_pil_inputs_agree_under_exif_rotation(predictor, tmp_path):
    pixels, exif = create_image(), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(pixels)).save(path := tmp_path / "rotated.png", exif=exif)
    expected = predictor.predict(pixels)
    assert (expected.width, expected.height) == (64, 48) and expected.counts == {"fruit": len(expected)}
    negative_stride_view = pixels[..., ::-1].copy()[..., ::-1]
    for image in (
        path,
        str(path),
        Image.open(path),
        Image.fromarray(pixels).convert("RGBA"),
        negative_stride_view,
    ):
        assert_predictions_close(predictor.predict(image), expected)


@pytest.mark.parametrize("image", [np.zeros((8, 8, 3)), np.zeros((3, 8, 8), np.uint8), [1], "none.jpg", "."])
def test_predict_rejects_invalid_images(predictor, image):
    with pytest.raises(InputError):
        predictor.predict(image)


def test_plot_draws_the_boxes_on_an_rgb_copy_of_the_image(predictor):
    pixels = create_image(0)
    boxes, scores, labels = np.array([[10.0, 20, 40, 44]]), np.array([0.9]), np.array([0])
    plotted = np.asarray(replace(predictor.predict(pixels), boxes=boxes, scores=scores, labels=labels).plot())
    assert plotted.shape == pixels.shape
    assert np.array_equal(plotted[22:43, 12:39], pixels[22:43, 12:39])
    assert plotted[44, 25].tolist() == [255, 0, 255]


def test_video_predictions_keep_no_pixels_and_can_still_be_plotted(predictor, tmp_path):
    writer = cv2.VideoWriter(str(path := tmp_path / "row.avi"), cv2.VideoWriter.fourcc(*"FFV1"), 10, (64, 48))
    for seed in range(3):
        writer.write(cv2.resize(create_image(seed), (64, 48)))
    writer.release()
    plots = {prediction: np.asarray(prediction.plot()) for prediction in predictor.stream(path)}
    assert [prediction.source.frame.content for prediction in plots] == [path] * 3
    assert all(np.array_equal(prediction.plot(), plot) for prediction, plot in plots.items())
