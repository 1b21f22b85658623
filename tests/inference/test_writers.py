"""The output files of `pomona predict`."""

import shutil
import tracemalloc

import cv2
import numpy as np
import pytest
from PIL import Image

from pomona import load
from pomona.data.datasets import scan_dataset
from pomona.data.options import DatasetOptions
from pomona.inference.writers import OutputDirectory
from tests.inference.helpers import (
    USER_CONFIG,
    create_image,
    read_counts,
    read_json,
    read_test_image_ids,
    run_cli,
)
from tests.oracle import compute_coco_ap


def test_predictions_on_test_images_reproduce_the_stored_ap(run_path, dataset_root, tmp_path):
    assert (
        run_cli("predict", run_path, dataset_root / "images/test", "--out", tmp_path, "--confidence", 0.001)
        == 0
    )
    image_ids = read_test_image_ids(run_path)
    rows = [
        row | {"image_id": image_ids[row["file_name"]]} for row in read_json(tmp_path / "predictions.json")
    ]
    actual = compute_coco_ap(read_json(run_path / "truth.json"), rows)
    expected = read_json(run_path / "result.json")["test"]
    assert expected["map50"] > 0.2
    assert actual == pytest.approx({name: expected[name] for name in actual}, abs=0.002)
    assert len(read_counts(tmp_path)) == len(list((tmp_path / "pictures").iterdir())) == 12


def test_single_image_skips_openvino_and_produces_the_same_boxes(
    run_path, predictor, image_directory, tmp_path
):
    image_path = image_directory / "row 1/a.png"
    assert run_cli("predict", run_path, image_path, "--out", tmp_path / "out") == 0
    assert read_json(tmp_path / "out/predict.json")["engine"] in ("onnxruntime", "cuda")
    corners = [row["bbox"][:2] for row in read_json(tmp_path / "out/predictions.json")]
    assert corners and np.allclose(corners, predictor.predict(image_path).boxes[:, :2], atol=0.05)


def test_counts_use_the_stored_threshold(run_path, dataset_root, tmp_path):
    assert run_cli("predict", run_path, dataset_root / "images/test", "--out", tmp_path, "--no-pictures") == 0
    threshold = read_json(run_path / "result.json")["val"]["threshold"]
    image_ids = [
        row["image_id"] for row in read_json(run_path / "predictions.json") if row["score"] >= threshold
    ]
    expected = [image_ids.count(image_id) for _, image_id in sorted(read_test_image_ids(run_path).items())]
    assert [int(row["count_fruit"]) for row in read_counts(tmp_path)] == expected
    assert not (tmp_path / "pictures").exists()


def test_unreadable_files_are_reported_and_skipped(run_path, image_directory, capsys):
    (image_directory / "truncated.jpg").write_bytes((image_directory / "row 1/a.jpg").read_bytes()[:700])
    (image_directory / "phone.heic").write_bytes(b"?")
    shutil.copy(image_directory / "row 1/a.jpg", image_directory / "=1+1.jpg")
    for _ in range(2):  # the second command must not read the annotated images of the first
        assert run_cli("predict", run_path, image_directory, "--out", image_directory) == 0
    names = [row["file_name"] for row in read_counts(image_directory)]
    assert names == ["./=1+1.jpg", "row 1/a.jpg", "row 1/a.png", "row 1/梨.png"]
    failures = read_json(image_directory / "predict.json")["unreadable"]
    assert [failure["file_name"] for failure in failures] == ["phone.heic", "truncated.jpg"]
    assert (
        "truncated.jpg" in capsys.readouterr().err
        and len(list(image_directory.glob("pictures/**/*.jpg"))) == 4
    )


@pytest.mark.parametrize("label_format", ["yolo", "labelme"])
def test_labels_load_as_a_dataset_and_are_never_overwritten(
    run_path, predictor, image_directory, label_format
):
    output_directory = image_directory.with_name("out")
    arguments = ["predict", run_path, image_directory, "--out", output_directory, "--labels", label_format]
    assert run_cli(*arguments) == 0
    scan = scan_dataset(output_directory / label_format, DatasetOptions())
    assert scan.classes == ["fruit"] and not scan.errors and len(scan.images) == 3
    image = next(image for image in scan.images if image.name == "row 1/a.jpg")
    expected = predictor.predict(image_directory / image.name).boxes
    np.testing.assert_allclose(np.sort(image.boxes, 0), np.sort(expected, 0), atol=0.01)
    assert run_cli(*arguments) == 2


def test_video_produces_one_row_per_frame_and_an_annotated_video(run_path, predictor, tmp_path):
    video_path, output_directory = tmp_path / "row.avi", tmp_path / "out"
    writer = cv2.VideoWriter(str(video_path), cv2.VideoWriter.fourcc(*"FFV1"), 10, (64, 48))
    for seed in range(7):
        writer.write(create_image(seed)[..., ::-1].copy())
    writer.release()
    assert run_cli("predict", run_path, video_path, "--out", output_directory, "--labels", "yolo") == 0
    rows = [
        (int(row["frame"]), float(row["seconds"]), int(row["count"])) for row in read_counts(output_directory)
    ]
    assert rows == [(i, pytest.approx(i / 10), len(predictor.predict(create_image(i)))) for i in range(7)]
    assert cv2.VideoCapture(str(output_directory / "pictures/row.mp4")).get(cv2.CAP_PROP_FRAME_COUNT) == 7
    assert (output_directory / "yolo/row_000006.jpg").exists()
    video_path.write_bytes(video_path.read_bytes()[: video_path.stat().st_size * 2 // 3])
    with pytest.warns(UserWarning, match="of its 7 frames"):
        assert 0 < len(list(predictor.stream(video_path))) < 7


@pytest.mark.parametrize(
    "options", ["--confidence 25", "--tile 3", "--engine tpu", "--batch-size 2 --engine openvino"]
)
def test_invalid_options_write_no_output(run_path, image_directory, tmp_path, options):
    assert run_cli("predict", run_path, image_directory, "--out", tmp_path / "out", *options.split()) == 2
    assert not (tmp_path / "out").exists()


def test_predict_does_not_overwrite_the_stored_predictions(run_copy, image_directory):
    expected = (run_copy / "predictions.json").read_bytes()
    assert run_cli("predict", run_copy, image_directory, "--out", run_copy) == 2
    assert (run_copy / "predictions.json").read_bytes() == expected


def test_reaching_max_detections_is_reported(run_path, image_directory, tmp_path, capsys):
    options = ["--out", tmp_path / "out", "--confidence", 0, "--max-detections", 2]
    assert run_cli("predict", run_path, image_directory, *options) == 0
    assert "limit of 2 detections was reached in 3 of the 3" in capsys.readouterr().out


def test_peak_memory_is_independent_of_image_count(run_path, tmp_path):
    predictor, peak_bytes = load(run_path, config_dirs=[USER_CONFIG], confidence=0, threads=1), []
    for image_count in (5, 5, 50):  # the first iteration is a warm-up
        (directory := tmp_path / f"in{len(peak_bytes)}").mkdir()
        for index in range(image_count):
            Image.fromarray(create_image()).save(directory / f"{index}.png")
        output_directory = OutputDirectory(tmp_path / "out", draw_images=False, label_format=None)
        tracemalloc.start()
        stats = output_directory.write_predictions(predictor, output_directory.open_source(directory))
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert stats.class_counts["fruit"] > 500 and peak_bytes[2] < peak_bytes[1] + 60_000
