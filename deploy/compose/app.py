"""Sends frames to the model `echo` for ever, and checks each answer."""

import itertools
import mmap
import os
import sys
import time

import numpy as np
import pillion

size = int(os.environ.get("FRAME_MIB", "1")) << 20
client = pillion.connect(name="python-app", timeout=60)
model = client.model("echo")
if name := os.environ.get("REGION_NAME"):
    file = os.open(f"/dev/shm/{name}", os.O_CREAT | os.O_RDWR, 0o600)
    # Without this, a full /dev/shm would show as SIGBUS at the first write.
    os.posix_fallocate(file, 0, 2 * size)
    frame, answer = client.register(mmap.mmap(file, 2 * size)).reshape(2, 1, size)
else:
    frame, answer = client.empty((2, 1, size), "uint8")

answered = interrupted = 0
last_report = 0.0
for number in itertools.count():
    frame[...] = number % 256
    try:
        model.infer({"input": frame}, out={"output": answer})
    except pillion.Unavailable:
        # The daemon is restarting, and the next call waits for it.
        interrupted += 1
        continue
    if not np.array_equal(answer, frame):
        sys.exit("a wrong answer")
    answered += 1
    if time.monotonic() > last_report + 1:
        print(f"{answered} frames of {size} bytes answered, {interrupted} interrupted")
        last_report = time.monotonic()
