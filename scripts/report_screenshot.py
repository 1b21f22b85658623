"""Saves the top of a sweep's report as the README's screenshot: the conclusion, scores and intervals."""

import argparse
import io
import shutil
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

MAX_BYTES = 150_000
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def capture_screenshot(report: Path, width: int) -> bytes:
    """Return a PNG of `report` down to its first forest plot, which precedes any dataset image."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        page = browser.new_page(viewport={"width": width, "height": 800}, device_scale_factor=1.25)
        page.goto(report.resolve().as_uri())
        plot = page.locator("figure.forest").first.bounding_box()
        clip = {"x": 0, "y": 0, "width": width, "height": plot["y"] + plot["height"] + 16}
        image = Image.open(io.BytesIO(page.screenshot(clip=clip, full_page=True)))
    stream = io.BytesIO()
    image.convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE).save(stream, "PNG", optimize=True)
    return stream.getvalue()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path, help="the report.html of a sweep with two or more arms")
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs" / "report.png")
    parser.add_argument("--width", type=int, default=1100, help="page width in pixels")
    options = parser.parse_args()
    content = capture_screenshot(options.report, options.width)
    if len(content) > MAX_BYTES:
        raise SystemExit(f"The PNG has {len(content):,} bytes; the limit is {MAX_BYTES:,}. Use fewer arms.")
    options.out.write_bytes(content)
    print(f"{options.out}: {len(content):,} bytes")


if __name__ == "__main__":
    main()
