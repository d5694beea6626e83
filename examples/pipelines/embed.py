"""Serves `embed`, from text to vectors: a tokeniser, all-MiniLM-L6-v2 and pooling.

Usage: embed.py MODEL.onnx tokenizer.json
"""

import argparse
from typing import Any

import numpy as np
import pillion
from numpy.typing import NDArray
from tokenizers import Padding, Tokenizer, Truncation

# Padding to the longest text of a batch would make a row depend on other callers' texts.
TOKENS = 128
WIDTH = 384
IDS = ("int64", (-1, TOKENS))

parser = argparse.ArgumentParser(description="Serves `embed` until it is interrupted.")
parser.add_argument("model")
parser.add_argument("tokenizer")
arguments = parser.parse_args()
tokenizer = Tokenizer.from_file(arguments.tokenizer).compile()
client = pillion.connect()


@client.provide(
    "tokenize",
    inputs={"text": ("bytes", (-1,))},
    outputs={"ids": IDS, "mask": IDS, "types": IDS},
    max_batch=32,
)
def tokenize(text: NDArray[Any]) -> dict[str, Any]:
    encodings = tokenizer.encode_batch(
        [row.decode() for row in text],
        padding=Padding(length=TOKENS),
        truncation=Truncation(TOKENS),
    )
    return {
        "ids": [encoding.ids for encoding in encodings],
        "mask": [encoding.attention_mask for encoding in encodings],
        "types": [encoding.type_ids for encoding in encodings],
    }


@client.provide(
    "pool",
    inputs={"states": ("float32", (-1, TOKENS, WIDTH)), "mask": IDS},
    outputs={"vector": ("float32", (-1, WIDTH))},
    max_batch=32,
)
def pool(states: NDArray[np.float32], mask: NDArray[np.int64]) -> dict[str, Any]:
    sums = states.sum(axis=1, where=mask[:, :, None] == 1)
    return {"vector": sums / np.linalg.norm(sums, axis=1, keepdims=True)}


minilm = client.load(arguments.model, name="minilm")

# Calling a model on placeholders runs nothing: it adds a step.
pipeline = pillion.Pipeline("embed")
tokens = pipeline.model("tokenize")(text=pipeline.input("text"))
encoded = pipeline.model(minilm)(
    input_ids=tokens["ids"], attention_mask=tokens["mask"], token_type_ids=tokens["types"]
)
pooled = pipeline.model("pool")(states=encoded["last_hidden_state"], mask=tokens["mask"])
pipeline.outputs(vector=pooled["vector"])
client.load(pipeline)

print("serving embed", flush=True)
client.run_providers()
