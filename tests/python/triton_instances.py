"""Starts the Python models of a Triton repository, as the daemon does."""

import json
import os
import re
import subprocess
import sys

import pillion
from harness import PATIENCE, eventually

REPEATED = {"input", "output", "model_warmup"}


def parse(tokens):
    """As much of protobuf's text format as the fixtures use."""
    message = {}
    while (key := next(tokens, "}")) != "}":
        token = next(tokens)
        if token == "{":
            value = parse(tokens)
        else:
            value = token if token.startswith("TYPE_") else json.loads(token)
        if key in REPEATED:
            message.setdefault(key, []).append(value)
        elif key in ("inputs", "parameters"):
            message.setdefault(key, {})[value["key"]] = value["value"]
        else:
            message[key] = value
    return message


class Instances:
    def __init__(self, daemon):
        self.daemon, self.processes = daemon, []
        self.log = daemon.folder / "instances.log"
        self.client = pillion.connect(daemon.socket)

    def launch(self, folder, offer=None):
        """Gives the process, and what it reports."""
        tokens = re.findall(r'".*?"|\[.*?\]|[{}]|\w+', (folder / "config.pbtxt").read_text())
        config = {"name": folder.name, "max_batch_size": 0, "input": [], "output": []}
        task = {"offer": offer or folder.name, "name": folder.name, "version": 1}
        task |= {"folder": str(folder), "file": str(folder / "1/model.py")}
        task |= {"config": config | parse(iter(tokens)), "kind": "CPU", "device_id": 0}
        environment = self.daemon.environment | {
            "PILLION_TRITON_MODEL": json.dumps(task | {"instance": 0})
        }
        reader, writer = os.pipe()
        with self.log.open("a") as log, open(reader) as report:
            command = [sys.executable, "-m", "pillion._triton"]
            self.processes.append(
                subprocess.Popen(command, stdin=writer, stderr=log, env=environment)
            )
            os.close(writer)
            return self.processes[-1], json.loads(report.read())

    def model(self, folder, offer=None):
        process, report = self.launch(folder, offer)
        assert "config" in report, report
        name = offer or folder.name

        def is_offered():
            assert process.poll() is None, self.log.read_text()
            return any(model["name"] == name for model in self.client.status()["models"])

        eventually(is_offered)
        return self.client.model(name)

    def stop(self):
        self.client.close()
        for process in self.processes:
            process.kill()
            process.wait(PATIENCE)
