"""Reads a picture with rapidocr over and over, and knows nothing of pillion.

Usage: worker.py PICTURE THREADS

It prints the text. Then for each line of input, which is a time in seconds, it reads for that long
and prints how many pictures it read.
"""

import json
import sys
import time

from rapidocr import RapidOCR

picture, threads = sys.argv[1], int(sys.argv[2])
reader = RapidOCR(
    params={"Global.log_level": "error", "EngineConfig.onnxruntime.intra_op_num_threads": threads}
)
print(json.dumps(reader(picture).txts), flush=True)
for line in sys.stdin:
    count, end = 0, time.monotonic() + float(line)
    while time.monotonic() < end:
        reader(picture)
        count += 1
    print(count, flush=True)
