"""A model for Triton's Python backend, which gives back its input."""

import json

# Triton adds its classes to this only after it has imported the model.
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        self.output = json.loads(arguments["model_config"])["output"][0]["name"]

    def execute(self, requests: list) -> list:
        return [
            triton.InferenceResponse([triton.Tensor(self.output, request.inputs()[0].as_numpy())])
            for request in requests
        ]
