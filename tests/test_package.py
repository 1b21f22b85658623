import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.tiny import REPOSITORY_ROOT, TINY_OVERRIDES


def test_wheel_finds_its_configs_and_sweeps_from_any_directory(tmp_path):
    build = [
        sys.executable,
        "-m",
        "build",
        "--wheel",
        "--no-isolation",
        "--outdir",
        tmp_path,
        REPOSITORY_ROOT,
    ]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    program = "import pomona.cli.main as m, sys; print(m.__file__); sys.exit(m.main())"
    arguments = [sys.executable, "-c", program, "train", "sweep=apple_public", "--cfg"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    stdout = subprocess.check_output(arguments, cwd=tmp_path, env=environment, text=True)
    assert stdout.startswith(str(tmp_path / "site"))
    assert "RepGFPN" in stdout


def test_help_and_planning_do_not_import_torch():
    program = f"""
import sys
from pomona.cli.main import main
assert main(["--help"]) == 0 and "numpy" not in sys.modules
assert main(["train", "--cfg", *{TINY_OVERRIDES}]) == 0 and "torch" not in sys.modules
"""
    assert (
        subprocess.run([sys.executable, "-c", program], cwd=REPOSITORY_ROOT / "src", check=False).returncode
        == 0
    )


@pytest.mark.parametrize("has_interpreter", [True, False])
def test_create_venv_finds_the_required_python_or_names_one_command(tmp_path, has_interpreter):
    for name in ("cat", "dirname"):
        (tmp_path / name).symlink_to(shutil.which(name))
    (tmp_path / "python3").write_text("#!/bin/sh\necho 3.15")
    (tmp_path / "python3").chmod(0o755)
    if has_interpreter:
        (tmp_path / "python3.14").symlink_to(Path(sys.executable).resolve())
    arguments = [REPOSITORY_ROOT / "scripts/create_venv.sh", tmp_path / "venv"]
    environment = {"PATH": str(tmp_path), "HOME": str(tmp_path)}
    process = subprocess.run(arguments, env=environment, capture_output=True, text=True)
    assert (process.returncode == 0) == (tmp_path / "venv/bin/pip").exists() == has_interpreter
    assert ("uv/install.sh" in process.stderr) != has_interpreter


def test_import_disables_telemetry():
    program = "import pomona, huggingface_hub.constants as c; assert c.HF_HUB_DISABLE_TELEMETRY"
    environment = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name}
    assert subprocess.run([sys.executable, "-c", program], env=environment).returncode == 0


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        (r"hydra\._internal", ["config/compose.py"]),
        (r"os\.environ(\[.*\] =|\.(setdefault|pop|update))|os\.putenv", ["runtime.py"]),
        (r"__class__ =|ContextVar|^\s*global ", []),
    ],
)
def test_private_api_and_process_state_are_confined(pattern, expected):
    package = REPOSITORY_ROOT / "src/pomona"
    files = [path for path in package.rglob("*.py") if re.search(pattern, path.read_text("utf-8"), re.M)]
    assert [path.relative_to(package).as_posix() for path in files] == expected
