"""Semantic search: the lines of a file that are nearest in meaning to a question.

Usage: search.py MODEL.onnx tokenizer.json FILE QUESTION
"""

import argparse
from pathlib import Path

import numpy as np
from embeddings import Embedder

LINES_AT_ONCE = 32

parser = argparse.ArgumentParser(description="Prints the best lines, with their scores.")
parser.add_argument("model")
parser.add_argument("tokenizer")
parser.add_argument("file", type=Path)
parser.add_argument("question")
parser.add_argument("--top", type=int, default=3)
arguments = parser.parse_args()

lines = [line for line in arguments.file.read_text("utf-8").splitlines() if line.strip()]
if not lines:
    parser.error(f"{arguments.file} has no text")
embedder = Embedder(arguments.model, arguments.tokenizer)
starts = range(0, len(lines), LINES_AT_ONCE)
index = np.concatenate([embedder.embed(lines[at : at + LINES_AT_ONCE]) for at in starts])
scores = index @ embedder.embed([arguments.question])[0]
for best in np.argsort(-scores)[: arguments.top]:
    print(f"{scores[best]:.3f}  {lines[best]}")
