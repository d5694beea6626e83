"""Sentence embeddings from a BERT-style model with three inputs, such as all-MiniLM-L6-v2.

Usage: embeddings.py MODEL.onnx tokenizer.json TEXT...
"""

import argparse
from collections.abc import Sequence

import numpy as np
import pillion
from numpy.typing import NDArray
from tokenizers import Padding, Tokenizer, Truncation

# Texts of about the same length share batches, whichever process they come from.
BUCKETS = [16, 32, 64, 128, 256]


class Embedder:
    """Turns texts into vectors of length one."""

    def __init__(self, model_path: str, tokenizer_path: str) -> None:
        self.model = pillion.connect().load(model_path, pad={"axis": 1, "buckets": BUCKETS})
        self.tokenizer = Tokenizer.from_file(tokenizer_path).compile()

    def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """One row for each text: the mean of its tokens' vectors."""
        encodings = self.tokenizer.encode_batch(
            texts, padding=Padding(), truncation=Truncation(BUCKETS[-1])
        )
        mask = np.array([encoding.attention_mask for encoding in encodings])
        result = self.model.infer(
            {
                "input_ids": [encoding.ids for encoding in encodings],
                "attention_mask": mask,
                "token_type_ids": [encoding.type_ids for encoding in encodings],
            }
        )
        tokens = result[self.model.outputs[0].name]
        sums = (tokens * mask[:, :, None]).sum(axis=1)
        return np.asarray(sums / np.linalg.norm(sums, axis=1, keepdims=True), np.float32)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Prints one line of numbers for each text.")
    parser.add_argument("model")
    parser.add_argument("tokenizer")
    parser.add_argument("texts", nargs="+")
    arguments = parser.parse_args()
    for vector in Embedder(arguments.model, arguments.tokenizer).embed(arguments.texts):
        print(*(f"{value:.6f}" for value in vector))
