"""Every sweep file runs to its table, with its paper's recipe reduced to one epoch of four small images."""

import shutil

import pytest

from pomona.data.synthetic import load_synthetic_dataset
from pomona.sweeps.definition import list_sweep_files
from tests.tiny import run_train_command

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sweeps")
    dataset = load_synthetic_dataset(
        0, train_images=4, val_images=2, test_images=2, image_size=64, fruit=[2, 4]
    )
    shutil.copytree(dataset.root, directory / "photos")
    rows = [
        f"{image.name},{('Morris', 'Red Fuji')[index % 2]}\n" for index, image in enumerate(dataset.images)
    ]
    (directory / "photos/tags.csv").write_text("file,variety\n" + "".join(rows))
    yield directory
    shutil.rmtree(directory)  # gigabytes of weights


@pytest.mark.parametrize("name", [path.stem for path in list_sweep_files([])])
def test_sweep_file_prints_its_table(workspace, name):
    data = ["dataset=folder", f"dataset.root={workspace}/photos", f"output={workspace}/runs"]
    process = run_train_command(
        "-m", f"sweep={name}", "seed=0", "recipe.epochs=1", "recipe.image_size=64", *data
    )
    print(process.stdout)
    assert process.returncode == 0, process.stderr
    assert "baseline" in process.stdout
