"""Runs Ultralytics' predict, alone or under SAHI, as an offline black box, for `predict.py`."""

import json
import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path


def import_ultralytics(config_directory: Path):
    """Import and return `ultralytics`, configured to make no network request."""
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=str(config_directory))
    os.environ["CI"] = "true"  # turns off OpenVINO's telemetry
    (config_directory / "Ultralytics").mkdir(parents=True, exist_ok=True)
    # Without a font it would download one.
    font = next(Path(find_spec("matplotlib").origin).parent.rglob("DejaVuSans.ttf"))
    for directory in (config_directory, config_directory / "Ultralytics"):
        shutil.copy(font, directory / "Arial.ttf")
        shutil.copy(font, directory / "Arial.Unicode.ttf")
    import ultralytics

    ultralytics.settings.update(sync=False)
    return ultralytics


def create_model(ultralytics, class_count: int, weights: str | None) -> None:
    """Write YOLOv8n's state-dict keys to names.json, and with `weights` a model and its export."""
    import torch

    peer = ultralytics.YOLO("yolov8n.yaml")
    peer.model = type(peer.model)("yolov8n.yaml", nc=class_count, verbose=False)
    Path("names.json").write_text(json.dumps(list(peer.model.state_dict())))
    if weights:
        peer.model.load_state_dict(torch.load(weights, weights_only=True), strict=False)
        peer.save("peer.pt")
        ultralytics.YOLO("peer.pt").export(format="openvino", imgsz=640)


def predict_images(
    ultralytics, source: str, confidence: float, model_file: str, draw: bool, threads: int, tile: int
) -> None:
    """Predict with `model_file` on the directory `source`; with SAHI if `tile` is not 0 pixels."""
    import torch

    peer = ultralytics.YOLO(model_file, task="detect")
    peer.add_callback("on_predict_batch_start", lambda _: torch.set_num_threads(threads))
    if not tile:
        settings = {"conf": confidence, "imgsz": 640, "device": "cpu", "project": Path("peer").absolute()}
        results = peer.predict(source, stream=True, save=draw, save_txt=True, verbose=False, **settings)
        print(f"Ultralytics: {sum(len(result.boxes) for result in results):,} detections.")
        return

    import numpy as np
    from sahi import AutoDetectionModel
    from sahi.predict import get_sliced_prediction
    from sahi.utils.cv import visualize_object_predictions

    model = AutoDetectionModel.from_pretrained(
        "ultralytics", model=peer, confidence_threshold=confidence, device="cpu", image_size=640
    )
    detection_count = 0
    for path in sorted(Path(source).iterdir()):
        result = get_sliced_prediction(str(path), model, tile, tile, perform_standard_pred=False, verbose=0)
        detection_count += len(result.to_coco_predictions())
        if draw:  # `result.export_visuals` would write a PNG, which is far slower
            output = {"output_dir": "peer", "file_name": path.stem, "export_format": "jpg"}
            visualize_object_predictions(np.array(result.image), result.object_prediction_list, **output)
    print(f"SAHI: {detection_count:,} detections.")


if __name__ == "__main__":
    function = {"create": create_model, "predict": predict_images}[sys.argv[1]]
    function(import_ultralytics(Path("settings").absolute()), **json.loads(sys.argv[2]))
