"""Finds the speech in several WAV files at once, with Silero VAD.

Each file is one sequence: the daemon keeps its state, and batches its chunks with the others'.
"""

import argparse
import asyncio
import wave
from pathlib import Path

import numpy as np
import pillion
from numpy.typing import NDArray

RATE = 16_000
CHUNK = 512
# The model also wants the end of the chunk before.
CONTEXT = 64
STARTS_AT, ENDS_AT = 0.5, 0.35


def read(path: Path) -> NDArray[np.float32]:
    """Its samples from -1 to 1, in mono at 16 kHz."""
    try:
        with wave.open(str(path)) as file:
            channels, width, rate, frames = file.getparams()[:4]
            data = file.readframes(frames)
    except (OSError, EOFError, wave.Error) as error:
        raise SystemExit(f"{path}: cannot read it as a WAV file of PCM: {error}") from None
    if width != 2:
        raise SystemExit(f"{path}: expected 16-bit samples, got {8 * width}-bit")
    whole = np.frombuffer(data, "<i2", len(data) // (2 * channels) * channels)
    samples = whole.reshape(-1, channels).mean(axis=1) / 32768
    length = len(samples) * RATE // rate
    if rate != RATE and length > 0:
        samples = np.fft.irfft(np.fft.rfft(samples), length) * length / len(samples)
    return np.asarray(samples, np.float32)


async def find_speech(vad: pillion.Model, samples: NDArray[np.float32]) -> list[list[float]]:
    """The start and end of each stretch, in seconds."""
    padded, rate = np.pad(samples, (CONTEXT, CHUNK)), np.array(RATE)
    stretches: list[list[float]] = []
    is_speaking = False
    with vad.sequence() as voice:
        for start in range(0, len(samples), CHUNK):
            chunk = padded[None, start : start + CONTEXT + CHUNK]
            result = await voice.infer_async({"input": chunk, "sr": rate})
            was_speaking = is_speaking
            is_speaking = result["output"].item() >= (ENDS_AT if was_speaking else STARTS_AT)
            if is_speaking and not was_speaking:
                stretches.append([start / RATE, 0])
            if is_speaking:
                stretches[-1][1] = min(start + CHUNK, len(samples)) / RATE
    return stretches


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="silero_vad.onnx")
    parser.add_argument("files", type=Path, nargs="+")
    arguments = parser.parse_args()
    recordings = [read(path) for path in arguments.files]
    with pillion.connect() as client:
        vad = client.load(arguments.model, state={"state": "stateN"})
        found = await asyncio.gather(*(find_speech(vad, samples) for samples in recordings))
    for path, stretches in zip(arguments.files, found, strict=True):
        times = ", ".join(f"{start:.2f}-{end:.2f} s" for start, end in stretches)
        print(f"{path}: {times or 'no speech'}")


if __name__ == "__main__":
    asyncio.run(main())
