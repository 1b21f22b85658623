"""Executes a page's steps in the working directory. Commands run in this process, which has the imports."""

import argparse
import re
import runpy
import shlex
import subprocess
import sys
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from unittest.mock import patch

import pytest

from pomona.cli.main import COMMANDS, main
from pomona.sweeps.definition import list_sweep_files
from tests.manual.input_files import create_input_file
from tests.manual.pages import Command, File, Python
from tests.tiny import DATASET_OVERRIDES, REPOSITORY_ROOT

RECIPE_OVERRIDES = [
    "recipe.image_size=64",
    "recipe.epochs=1",
    "recipe.batch_size=4",
    "trainer.threads=1",
    "seed=0",
]
OTHER_PROGRAMS = [
    ("source",),
    ("pip", "install"),
    ("wandb", "login"),
    ("hf", "download"),
    ("uv",),
    ("tensorboard",),
]
CLUSTER_PROGRAMS = ("torchrun", "srun")
COMPOSE_ONLY = re.compile(
    "|".join(
        [
            r"hydra/launcher=(?!basic|joblib)",  # SLURM
            r"logger=wandb",  # a server
            r"pretrained=true|experiment=orchard",  # a download
            r"trainer.accelerator=(gpu|cuda)",
            *(
                rf"sweep={file.stem}\b" for file in list_sweep_files([])
            ),  # tests/slow/test_sweeps.py trains these
        ]
    )
)


class StepRunner:
    """Without `execute`, and for an inline command, nothing is trained: commands are parsed and composed."""

    def __init__(self, execute):
        self.execute = execute

    def run_step(self, step):
        match step:
            case File(name, content):
                Path(name).parent.mkdir(parents=True, exist_ok=True)
                Path(name).write_text(content, encoding="utf-8")
            case Python(code):
                bytecode = compile(substitute_placeholders(code), "the manual", "exec")
                if self.execute:
                    create_input_file(Path.cwd(), "tree.jpg")
                    exec(bytecode, {})
            case Command(argv, is_inline):
                print("$", shlex.join(argv))
                self.run_command(list(argv), self.execute and not is_inline)

    def run_command(self, argv, execute):
        match argv:
            case ["pomona", *arguments] | ["python", "-m", "pomona", *arguments]:
                run_pomona(arguments, execute)
            case ["python", "-m", "src.train", *arguments]:
                run_pomona(["train", *arguments], execute)
            case [program, *arguments] if program in CLUSTER_PROGRAMS:
                run_pomona(arguments[arguments.index("pomona") + 1 :], execute=False)
            case ["python", "-m", module, *arguments]:
                parse_script_arguments(REPOSITORY_ROOT / f"{module.replace('.', '/')}.py", arguments)
            case ["python", path, *arguments]:
                parse_script_arguments(REPOSITORY_ROOT / path, arguments)
            case ["make", *arguments]:
                lines = subprocess.check_output(
                    ["make", "--dry-run", *arguments], cwd=REPOSITORY_ROOT, text=True
                )
                for line in re.findall(r"python (?:-m src\.train|benchmarks/).*", lines):
                    self.run_command(shlex.split(line), execute=False)
            case _:
                is_known = any(tuple(argv[: len(prefix)]) == prefix for prefix in OTHER_PROGRAMS)
                assert is_known, f"Nothing tests this command: {shlex.join(argv)}"


def run_pomona(argv, execute):
    if not argv[1:] and not execute:  # a command's name, as a sentence uses it
        assert argv[0] in (*COMMANDS, "--help")
        return
    argv = [substitute_placeholders(argument) for argument in argv]
    if argv[0] in ("train", "describe") or execute:
        for argument in argv:
            create_input_file(Path.cwd(), argument)
    if argv[0] == "train":
        with redirect_stdout(StringIO()):
            assert main([*argv, "--dry-run"]) == 0
        if execute and not COMPOSE_ONLY.search(" ".join(argv)):
            assert main(add_tiny_overrides(argv)) == 0
    elif execute and argv[0] != "wandb":
        assert main(argv) == 0
    else:
        assert_arguments_parse(lambda: main(argv))


def add_tiny_overrides(argv):
    overrides = RECIPE_OVERRIDES if "dataset=folder" in argv else [*RECIPE_OVERRIDES, *DATASET_OVERRIDES]
    keys = tuple(argument.partition("=")[0] + "=" for argument in overrides)
    return [*(argument for argument in argv if not argument.startswith(keys)), *overrides]


def substitute_placeholders(text):
    """Replaces the manual's placeholders for a run or a sweep with the latest one."""
    sweeps = sorted(Path("runs/sweeps").glob("*/sweep.json"), key=lambda file: file.stat().st_mtime_ns)
    if not sweeps:
        return text
    sweep = sweeps[-1].parent
    runs = re.findall(r"arms/\w+/seed0", sweeps[-1].read_text(encoding="utf-8"))
    names = {"runs/sweeps/NAME-HASH": sweep.as_posix(), "BASELINE_RUN": f"runs/{runs[0]}"}
    pattern = r"runs/sweeps/NAME-HASH|runs/arms/FINGERPRINT/seed0|\b\w*RUN\b"
    return re.sub(pattern, lambda match: names.get(match[0], f"runs/{runs[-1]}"), text)


def parse_script_arguments(path, arguments):
    if not re.search(r"\.parse_(intermixed_)?args\(", path.read_text(encoding="utf-8")):
        return run_pomona(["train", *arguments], execute=False)  # one with no options may take settings
    with patch.multiple(sys, argv=[str(path), *arguments], path=[str(path.parent), *sys.path]):
        return assert_arguments_parse(lambda: runpy.run_path(str(path), run_name="__main__"))


class ArgumentsParsed(BaseException):
    pass


def assert_arguments_parse(program):
    """Stops a program as soon as argparse has accepted its arguments."""

    def patch_parser(name):
        def parse_and_stop(*arguments):
            original(*arguments)
            raise ArgumentsParsed

        original = getattr(argparse.ArgumentParser, name)
        return patch.object(argparse.ArgumentParser, name, parse_and_stop)

    with patch_parser("parse_args"), patch_parser("parse_intermixed_args"), pytest.raises(ArgumentsParsed):
        program()
