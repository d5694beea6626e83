"""Fetches the speech models of alone.py.

Usage: fetch.py FOLDER
"""

import shutil
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download

MODELS = {
    "piper.onnx": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    "kokoro.onnx": ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
}

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for name, source in MODELS.items():
        shutil.copyfile(hf_hub_download(*source), folder / name)
