"""The picture that the test and the benchmark read."""

from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

LINES = ["Eight workers share one model", "Invoice 20417", "The ferry leaves at nine"]


def draw(path: Path) -> Path:
    """Writes `LINES` in black on white, in the font that Pillow carries."""
    picture = Image.new("RGB", (640, 480), "white")
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(36)
    for number, line in enumerate(LINES):
        pen.text((40, 80 + 120 * number), line, fill="black", font=font)
    picture.save(path)
    return path
