"""The steps around PaddleOCR's three models, with rapidocr's geometry and its default settings."""

import math
from collections.abc import Iterator
from typing import Any

import cv2
import numpy as np
import pillion
from numpy.typing import NDArray
from rapidocr.ch_ppocr_det import TextDetector
from rapidocr.ch_ppocr_det.utils import DBPostProcess, DetPreProcess
from rapidocr.utils import process_img

Array = NDArray[Any]
Outputs = dict[str, Any]

PICTURE = ("uint8", (-1, -1, 3))
FLAGS = ("bool", (-1,))
CODES = ("int64", (-1, -1))
LINE_HEIGHT, CLASSIFIER_WIDTH, WIDTH_STEP = 48, 192, 320

client = pillion.connect()
# Code 0 stands for no character.
alphabet = ["", *client.model("PP-OCRv6_rec_small").metadata["character"].splitlines(), " "]
find_boxes = DBPostProcess(box_thresh=0.5, unclip_ratio=1.6, use_dilation=True)


def scaled_width(line: Array) -> int:
    return math.ceil(LINE_HEIGHT * int(line.shape[1]) / int(line.shape[0]))


def as_row(line: Array, width: int) -> Array:
    """A batch of one line from -1 to 1, squeezed or padded to the width."""
    scaled = cv2.resize(line, (min(width, scaled_width(line)), LINE_HEIGHT))
    row = np.zeros((1, 3, LINE_HEIGHT, width), np.float32)
    row[0, :, :, : scaled.shape[1]] = scaled.transpose(2, 0, 1) / 127.5 - 1
    return row


@client.provide(
    "prepare",
    inputs={"file": ("bytes", (1,))},
    outputs={"picture": PICTURE, "pixels": ("float32", (1, 3, -1, -1))},
)
def prepare(file: Array) -> Outputs:
    picture = cv2.imdecode(np.frombuffer(file[0], np.uint8), cv2.IMREAD_COLOR)
    if picture is None:
        raise pillion.InvalidRequest("the file is not a picture")
    picture, _, _ = process_img.resize_image_within_bounds(picture, 30, 2000)
    picture, _ = process_img.apply_vertical_padding(picture, {}, 8, 30)
    return {"picture": picture, "pixels": DetPreProcess()(picture)}


@client.provide(
    "crop",
    inputs={"picture": PICTURE, "heat": ("float32", (1, 1, -1, -1))},
    outputs={"line": PICTURE, "pixels": ("float32", (1, 3, LINE_HEIGHT, CLASSIFIER_WIDTH))},
)
def crop(picture: Array, heat: Array) -> Iterator[Outputs]:
    boxes, _ = find_boxes(heat, picture.shape[:2])
    for box in TextDetector.sorted_boxes(boxes):
        line = process_img.get_rotate_crop_image(picture, box)
        yield {"line": line, "pixels": as_row(line, CLASSIFIER_WIDTH)}


@client.provide(
    "judge", inputs={"chances": ("float32", (-1, 2))}, outputs={"upside_down": FLAGS}, max_batch=32
)
def judge(chances: Array) -> Outputs:
    return {"upside_down": chances[:, 1] > 0.9}


@client.provide("turn", inputs={"line": PICTURE}, outputs={"line": PICTURE})
def turn(line: Array) -> Outputs:
    return {"line": line[::-1, ::-1]}


@client.provide(
    "fit", inputs={"line": PICTURE}, outputs={"pixels": ("float32", (1, 3, LINE_HEIGHT, -1))}
)
def fit(line: Array) -> Outputs:
    # Only equal shapes share a batch, so there are few widths.
    return {"pixels": as_row(line, WIDTH_STEP * math.ceil(scaled_width(line) / WIDTH_STEP))}


@client.provide(
    "pick",
    inputs={"chances": ("float32", (-1, -1, len(alphabet)))},
    outputs={"codes": CODES, "legible": FLAGS},
    max_batch=32,
)
def pick(chances: Array) -> Outputs:
    """The likeliest code at each place along a line, with repeats blanked."""
    codes = chances.argmax(axis=2)
    codes[np.diff(codes, axis=1, prepend=0) == 0] = 0
    is_character = codes != 0
    has_ink = (is_character & (codes != len(alphabet) - 1)).any(axis=1)
    is_sure = chances.max(axis=2).sum(axis=1, where=is_character) >= is_character.sum(axis=1) / 2
    return {"codes": codes, "legible": has_ink & is_sure}


@client.provide("spell", inputs={"codes": CODES}, outputs={"text": ("bytes", (-1,))}, max_batch=32)
def spell(codes: Array) -> Outputs:
    return {"text": ["".join(alphabet[code] for code in row) for row in codes]}


client.run_providers()
