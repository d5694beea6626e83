"""Made-up speech, and what Silero VAD says of it in ONNX Runtime.

As a program, it streams voices through the daemon: voices.py FIRST COUNT CHUNKS OUTPUT
"""

import sys
from pathlib import Path

import numpy as np
import pillion

SILERO = Path(__file__).resolve().parents[2] / ".cache/vad/silero_vad/data/silero_vad.onnx"
RATE, CHUNK, CONTEXT = 16_000, 512, 64
FORMANTS = [(730, 1090, 2440), (270, 2290, 3010), (530, 1840, 2480), (570, 840, 2410)]


def syllable(random, rate):
    time = np.arange(rate // 4) / rate
    pitch = random.uniform(100, 180) * (1 - time * random.uniform(0.2, 0.9))
    harmonics = np.arange(1, 30)[:, None]
    start, end = (np.array(FORMANTS[at])[:, None, None] for at in random.choice(4, 2, False))
    formants = start + (end - start) * time * 4
    gain = (1 / (1 + ((harmonics * pitch - formants) / 80) ** 2)).sum(axis=0) / harmonics**0.5
    sound = (gain * np.sin(harmonics * 2 * np.pi * np.cumsum(pitch) / rate)).sum(axis=0)
    return 0.3 * sound / np.abs(sound).max() * np.sin(4 * np.pi * time) ** 0.5


def speak(seed, seconds, rate=RATE):
    random = np.random.default_rng(seed)
    return np.concatenate([syllable(random, rate) for _ in range(4 * seconds)])


def chunks(seed, count):
    """Of a voice that speaks and pauses in turn, each with its context."""
    random, spoken = np.random.default_rng(seed), speak(seed, 1)
    turn = np.concatenate([np.zeros(random.integers(RATE // 2, RATE)), spoken])
    samples = np.resize(turn, count * CHUNK + CONTEXT)
    samples = np.float32(samples + random.normal(0, 0.002, len(samples)))
    return np.lib.stride_tricks.sliding_window_view(samples, CHUNK + CONTEXT)[::CHUNK, None]


def alone(all_chunks):
    """Each stream by itself, in a session of this process."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session, rate = onnxruntime.InferenceSession(SILERO, options), np.array(RATE)
    for own in all_chunks:
        state, speech = np.zeros((2, 1, 128), np.float32), []
        for chunk in own:
            output, state = session.run(None, {"input": chunk, "state": state, "sr": rate})
            speech.append(output.item())
        yield speech


def main(first, count, length, output):
    vad = pillion.connect().load(SILERO, state={"state": "stateN"})
    streams = [(vad.sequence(), chunks(seed, length)) for seed in range(first, first + count)]
    rate, speech, batches = np.array(RATE), [], []
    for at in range(length):
        pending = [voice.submit({"input": own[at], "sr": rate}) for voice, own in streams]
        results = [it.result() for it in pending]
        speech.append([result["output"].item() for result in results])
        batches += [result.stats.batch_size for result in results]
        if at == 0:
            print("streaming", flush=True)
    np.savez(output, speech=np.transpose(speech), batches=batches)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:4]), sys.argv[4])
