import json

import pytest

from tests.data.builders import make_image, scan_directory, write_file


@pytest.fixture
def scan_labels(tmp_path):
    """Scans a dataset of the 64 × 48 image a.png and the label file `name`."""

    def scan_file(name, content, **options):
        write_file(tmp_path / "a.png", make_image("a"))
        write_file(tmp_path / name, json.dumps(content) if isinstance(content, list) else content)
        return scan_directory(tmp_path, **options)

    return scan_file
