"""Serves `edges`, a PyTorch module, on the first GPU if there is one and else on the CPU.

Usage: torch_module.py
"""

from typing import Any

import pillion
import torch


class Edges(torch.nn.Module):  # type: ignore[misc, unused-ignore]
    """The strength of Sobel's gradient at each pixel of grey pictures."""

    def __init__(self) -> None:
        super().__init__()
        across = torch.outer(torch.tensor([1.0, 2.0, 1.0]), torch.tensor([-1.0, 0.0, 1.0]))
        self.slopes = torch.nn.Conv2d(1, 2, 3, padding=1, padding_mode="replicate", bias=False)
        self.slopes.weight = torch.nn.Parameter(torch.stack([across, across.T])[:, None])

    def forward(self, pictures: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        across, down = self.slopes(pictures[:, None].float()).unbind(1)
        return torch.hypot(across, down, out=out)


# PyTorch calls an AMD GPU "cuda" too.
device = ("hip:0" if torch.version.hip else "cuda:0") if torch.cuda.is_available() else None
module = Edges().to("cuda:0" if device else "cpu").eval()
client = pillion.connect()


@client.provide(
    "edges",
    inputs={"pictures": ("uint8", (-1, -1, -1))},
    outputs={"edges": ("float32", (-1, -1, -1))},
    max_batch=16,
    device=device,
)
def edges(pictures: Any, out: Any) -> dict[str, Any]:
    # Both are views of the daemon's memory, on the GPU or the host.
    strengths = out("edges", pictures.shape)
    with torch.inference_mode():
        module(torch.from_dlpack(pictures), out=torch.from_dlpack(strengths))
    return {"edges": strengths}


print(f"serving edges on {device or 'the CPU'}", flush=True)
client.run_providers()
