"""A detector that follows Frigate's protocol, and waits for as long as a test may."""

import json
import re

import numpy as np
import zmq
from harness import PATIENCE


class Refused(Exception):
    pass


def endpoint_of(daemon):
    return re.search(r'frigate="(.*?)"', daemon.log.read_text())[1]


class Detector:
    def __init__(self, endpoint, content, model_type="yologeneric", name="yolo.onnx"):
        self.endpoint, self.content = endpoint, content
        self.model_type, self.name = model_type, name
        self.socket = None
        self.connect()

    def connect(self):
        self.close()
        self.socket = zmq.Context.instance().socket(zmq.REQ)
        self.socket.rcvtimeo = 1000 * PATIENCE
        self.socket.connect(self.endpoint)

    def close(self):
        if self.socket is not None:
            self.socket.close(linger=0)

    def send(self, header, *frames):
        header = header if isinstance(header, bytes) else json.dumps(header).encode()
        self.socket.send_multipart([header, *frames])

    def ask(self, header, *frames):
        self.send(header, *frames)
        return json.loads(self.socket.recv())

    def upload(self):
        return self.ask({"model_data": True, "model_name": self.name}, self.content)

    def shake_hands(self):
        reply = self.ask({"model_request": True, "model_name": self.name})
        if not reply["model_available"]:
            reply = self.upload()
            assert reply["model_saved"] == reply["model_loaded"]
        if not reply["model_loaded"]:
            raise Refused(reply["error"])

    def send_picture(self, picture):
        header = {"shape": picture.shape, "dtype": picture.dtype.name}
        self.send(header | {"model_type": self.model_type}, picture.tobytes())

    def read_boxes(self):
        reply = self.socket.recv()
        if len(reply) != 20 * 6 * 4:
            raise Refused(json.loads(reply)["error"])
        return np.frombuffer(reply, np.float32).reshape(20, 6)

    def detect(self, picture):
        """On a busy machine, a load can outlast its handshake."""
        while True:
            self.send_picture(picture)
            try:
                return self.read_boxes()
            except Refused as refusal:
                if "still loading" not in str(refusal):
                    raise

    def recover(self, picture):
        """What Frigate does about a detection that gets no reply, as this one must not."""
        self.send_picture(picture)
        assert not self.socket.poll(200)
        self.connect()
        self.shake_hands()
        return self.detect(picture)
