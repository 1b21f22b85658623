"""Generated video frames and altered copies."""

from PIL import Image, ImageDraw, ImageEnhance, ImageOps

from tests.data.builders import make_image

FRAME_SIZE = 160

ALTERATIONS = {
    "brightness": lambda image: ImageEnhance.Brightness(image).enhance(1.3),
    "grayscale": lambda image: image.convert("L").convert("RGB"),
    "small crop": lambda image: ImageOps.crop(image, 3),
    "large crop": lambda image: ImageOps.crop(image, image.width // 6),
    "rotation": lambda image: image.rotate(137, Image.Resampling.BILINEAR),
    "mirror and rotation": lambda image: ImageOps.mirror(image).rotate(20, Image.Resampling.BILINEAR),
    "letterbox": lambda image: ImageOps.pad(image, (image.width, image.width * 3 // 2), color="white"),
}


def make_texture(key, width=FRAME_SIZE):
    """Return an image with detail at two scales, seeded by `key`."""
    layers = [
        make_image((key, cell), (width, FRAME_SIZE), (width // cell, FRAME_SIZE // cell)) for cell in (5, 16)
    ]
    return Image.blend(*layers, 0.5)


def make_pan(key, frame_count, step=8):
    """Return the frames of a camera that moves `step` px per frame."""
    scene = make_texture(key, FRAME_SIZE + step * frame_count)
    return [
        scene.crop((left, 0, left + FRAME_SIZE, FRAME_SIZE)) for left in range(0, step * frame_count, step)
    ]


def add_overlays(image, watermark="Orchard"):
    """Return `image` with black bars, a central `watermark` and a timestamp."""
    draw = ImageDraw.Draw(result := image.copy())
    for top in (0, image.height - 14):
        draw.rectangle((0, top, image.width, top + 14), "black")
    draw.text((20, 60), watermark, "white", font_size=28)
    draw.text((10, image.height - 34), "2024-08-17 10:15", "white", font_size=16)
    return result
