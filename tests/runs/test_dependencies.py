import importlib
import shutil
import sys

import pytest

from pomona.runs.dependencies import find_changed_dependencies, record_dependencies
from pomona.runs.fingerprint import find_sources
from pomona.runs.run_directory import RunDirectory

HEADER = "import importlib.util, os, pathlib, runpy, sys, cv2, numpy\n"


@pytest.fixture
def run_user_code(tmp_path, monkeypatch):
    """A function that runs a user's module in `tmp_path`/project while recording, and returns the run."""
    project, run = tmp_path / "project", RunDirectory(tmp_path / "run")
    for name in ("site-packages/installed_helper.py", "lib/hidden_helper.py", "data/values.txt"):
        (project / name).parent.mkdir(parents=True)
        (project / name).write_text("1")
    monkeypatch.chdir(project)
    monkeypatch.setattr(sys, "path", [str(project), str(project / "site-packages"), *sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    run.path.mkdir()

    def run_code(code, **settings):
        (project / "user_module.py").write_text(HEADER + code)
        importlib.invalidate_caches()
        import_path = list(sys.path)
        with record_dependencies(run, find_sources({"_target_": "user_module.Block"}), settings):
            importlib.import_module("user_module")
        sys.modules.pop("installed_helper", None)
        sys.path[:] = import_path
        return run

    return run_code


@pytest.mark.parametrize(
    ("code", "changed_file"),
    [
        ("pathlib.Path('data', 'values.txt').read_text()", "data/values.txt"),
        ("numpy.loadtxt(pathlib.Path(__file__).parent / 'data' / 'values.txt')", "data/values.txt"),
        ("cv2.imread('data/values.txt')", "data/values.txt"),
        ("cv2.imread(os.path.join('data', 'values.txt'))", "data/values.txt"),
        (
            "import safetensors.numpy\ntry: safetensors.numpy.load_file(pathlib.Path('data', 'values.txt'))\n"
            "except safetensors.SafetensorError: pass",
            "data/values.txt",
        ),
        (
            "import concurrent.futures\nwith concurrent.futures.ThreadPoolExecutor() as pool:\n"
            "    pool.submit(numpy.loadtxt, pathlib.Path('data', 'values.txt')).result()",
            "data/values.txt",
        ),
        ("list(pathlib.Path('data').glob('*.npy'))", "data/new.npy"),
        ("try: open('optional.txt')\nexcept OSError: pass", "optional.txt"),
        ("import installed_helper", "site-packages/installed_helper.py"),
        ("importlib.import_module('installed' + '_helper')", "site-packages/installed_helper.py"),
        ("sys.path.append(os.path.abspath('lib')); import hidden_helper", "lib/hidden_helper.py"),
        ("runpy.run_path(os.path.join('lib', 'hidden_helper.py'))", "lib/hidden_helper.py"),
    ],
)
def test_change_to_a_used_file_is_detected(run_user_code, tmp_path, code, changed_file):
    for _ in range(2):  # the second import reads bytecode
        (tmp_path / "run/dependencies.jsonl").unlink(missing_ok=True)
        run = run_user_code(code)
    (tmp_path / "project/unrelated.txt").write_text("2")
    assert not find_changed_dependencies([run])
    (tmp_path / "project" / changed_file).write_text("2")
    names = {name.rpartition("/")[2] for name in find_changed_dependencies([run])}
    assert names == {changed_file.rpartition("/")[2].replace("new.npy", "data")}


def test_file_named_in_the_config_counts_without_an_audit_event(run_user_code, tmp_path):
    run = run_user_code("", callbacks=[{"templates": ["data/values.txt"]}], count=3, text="x" * 5000)
    (tmp_path / "project/data/values.txt").write_text("2")
    assert list(find_changed_dependencies([run])) == ["<sys.path>/data/values.txt"]
    assert not find_changed_dependencies([run], include_inferred=False)


@pytest.mark.parametrize(
    "code",
    [
        "import PIL.Image; PIL.Image.new('L', (2, 2)).save('plot.png')",
        "cv2.imwrite('plot.png', numpy.zeros((2, 2), 'uint8'))",
        "import torch; torch.save(1, 'plot.png')",
        "open('plot.png', 'w').close()",
        "import tempfile; tempfile.TemporaryDirectory().cleanup()",
    ],
)
def test_written_file_is_not_a_dependency(run_user_code, tmp_path, code):
    for _ in range(2):  # the file exists when the second run starts
        run = run_user_code(code)
    (tmp_path / "project/plot.png").write_text("from another run")
    assert not find_changed_dependencies([run])


def test_record_holds_in_another_working_directory(run_user_code, tmp_path, monkeypatch):
    run = run_user_code("(pathlib.Path(__file__).parent / 'data/values.txt').read_text()")
    monkeypatch.chdir(tmp_path)
    assert not find_changed_dependencies([run])


def test_absolute_path_in_the_config_does_not_move_with_the_project(run_user_code, tmp_path, monkeypatch):
    file = tmp_path / "project/data/values.txt"
    run = run_user_code("", template=str(file))
    monkeypatch.setattr(sys, "path", [str(shutil.copytree(tmp_path / "project", tmp_path / "copy"))])
    file.write_text("2")
    assert list(find_changed_dependencies([run])) == [file.as_posix()]


def test_outputs_and_library_code_are_not_dependencies(run_user_code, tmp_path):
    code = """
import colorsys, pomona.boxes, numpy.polynomial
os.listdir("data")
for text in "ab":
    with open("data/log.txt", "a") as stream: stream.write(text)
    pathlib.Path("data/log.txt").read_text()
"""
    run = run_user_code(code)
    (tmp_path / "project/data/log.txt").write_text("other")
    assert not find_changed_dependencies([run])
    assert ".py" not in run.dependencies_file.read_text()


def test_record_holds_in_a_copy_of_the_project(run_user_code, tmp_path, monkeypatch):
    run = run_user_code("import installed_helper; open(os.path.abspath('data/values.txt')).close()")
    copy = shutil.move(tmp_path / "project", tmp_path / "copy")
    monkeypatch.chdir(copy)
    monkeypatch.setattr(sys, "path", [str(copy), str(copy / "site-packages"), *sys.path[2:]])
    assert not find_changed_dependencies([run])
