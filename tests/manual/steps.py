"""The providers that the manual's samples assume."""

import pillion

PICTURE, PIXELS = ("uint8", (-1, -1, 3)), ("float32", (-1, -1))
TEXT, NUMBERS = ("bytes", (-1,)), ("int64", (-1,))

client = pillion.connect()


@client.provide("resize", inputs={"picture": PICTURE}, outputs={"pixels": PIXELS})
def resize(picture):
    return picture[:, :, 0]


@client.provide("crop", inputs={"picture": PICTURE, "map": PIXELS}, outputs={"pixels": PIXELS})
def crop(picture, map):
    """A part for each row of the picture that is not black."""
    for row in picture[map.any(axis=1), :, 0]:
        yield row[None]


@client.provide("decode", inputs={"scores": PIXELS}, outputs={"text": TEXT})
def decode(scores):
    return [bytes(row) for row in scores.astype("uint8")]


@client.provide("tokenize", inputs={"text": TEXT}, outputs={"ids": NUMBERS})
def tokenize(text):
    return list(text[0])


@client.provide("pool", inputs={"ids": NUMBERS}, outputs={"sum": NUMBERS})
def pool(ids):
    return ids.sum(keepdims=True)


client.run_providers()
