"""Puts all-MiniLM-L6-v2 and its tokenizer in a folder, from Hugging Face."""

import shutil
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
FILES = {"onnx/model.onnx": "minilm.onnx", "tokenizer.json": "tokenizer.json"}


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for remote, local in FILES.items():
        shutil.copyfile(hf_hub_download(REPOSITORY, remote), folder / local)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
