"""Compiles a small gated MLP with autogemm, and logs what won for each of its GEMMs.

Without a GPU it still runs: one log line then says that stock Inductor compiled it.
"""

import logging

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class GatedMLP(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.gate = nn.Linear(width, inner, bias=False)
        self.up = nn.Linear(width, inner, bias=False)
        self.down = nn.Linear(inner, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(F.silu(self.gate(x)) * self.up(x))


logging.basicConfig(format="%(name)s: %(message)s")
logging.getLogger("autogemm").setLevel(logging.INFO)

device = "cuda" if torch.cuda.is_available() else "cpu"
model = GatedMLP(1024, 4096).to(device, torch.bfloat16)
x = torch.randn(16, 1024, device=device, dtype=torch.bfloat16)

compiled = torch.compile(model, backend="autogemm")
with torch.no_grad():
    difference = (compiled(x) - model(x)).abs().max()
print(f"largest difference from eager torch: {difference:.4f}")
