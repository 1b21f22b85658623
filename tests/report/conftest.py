import json
import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest

from pomona.data.images import compute_image_digest
from pomona.report.writer import write_report
from pomona.runs.sweep_directory import SweepDirectory
from tests.simulated import SPECIAL_NAMES, create_dataset, write_simulated_sweep


@pytest.fixture(scope="session")
def report_dataset(tmp_path_factory):
    """A dataset with image files, and with special characters in its classes and tags."""
    root = tmp_path_factory.mktemp("report")
    dataset = create_dataset(24, SPECIAL_NAMES[:3], images_per_group=2)
    jpeg = cv2.imencode(".jpg", np.full((640, 640, 3), 90, np.uint8))[1].tobytes()
    for image in dataset.images:
        (root / image.name).parent.mkdir(exist_ok=True)
        (root / image.name).write_bytes(jpeg)
        image.digest = compute_image_digest(jpeg)
        image.tags[SPECIAL_NAMES[0]] = SPECIAL_NAMES[len(image.boxes) % 2 + 1]
    return replace(dataset, root=root)


@pytest.fixture(scope="session")
def reported_sweep(report_dataset):
    """A 2 x 2 grid with a complete report. Tests that modify it use `sweep_copy`."""
    _, first_axis, second_axis, _ = SPECIAL_NAMES
    options = [
        {first_axis: first_axis * has_first, second_axis: second_axis * has_second}
        for has_second in (0, 1)
        for has_first in (0, 1)
    ]
    qualities = dict(zip(SPECIAL_NAMES, [0.5, 0.5, 0.9, 0.3], strict=True))
    sweep = write_simulated_sweep(report_dataset.root / "runs", report_dataset, qualities, options=options)
    arms = {name: {"milliseconds": float(ms), "fps": 1000 / ms} for ms, name in enumerate(SPECIAL_NAMES, 2)}
    latency = {"format": 1, "device": "H100", "precision": "bf16-mixed", "batch_size": 1, "arms": arms}
    sweep.latency_file.write_text(json.dumps(latency))
    write_report(sweep, [report_dataset])
    return sweep


@pytest.fixture
def sweep_copy(reported_sweep, tmp_path):
    output_directory = shutil.copytree(reported_sweep.path.parents[1], tmp_path / "moved")
    return SweepDirectory(output_directory / "sweeps" / reported_sweep.path.name)
