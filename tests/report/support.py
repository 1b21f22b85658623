"""Helpers shared by the report's tests."""

import json
import shutil
import subprocess

import pytest

from pomona.report.document import Report
from tests.simulated import write_score_sweep

BASE = [0.40, 0.43, 0.41]  # the baseline's score, by seed

requires_tex = pytest.mark.skipif(
    not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="requires pdflatex and pdftotext"
)


def offset_base(*offsets):
    return [score + offset for score, offset in zip(BASE, offsets, strict=True)]


def build_report(output_directory, scores, **options):
    return Report(write_score_sweep(output_directory, scores, **options), "map50_95")


def read_report_json(sweep):
    return json.loads(sweep.report_file.read_bytes())


def extract_pdf_text(path):
    return subprocess.check_output(["pdftotext", "-layout", path, "-"], text=True, encoding="utf-8")
