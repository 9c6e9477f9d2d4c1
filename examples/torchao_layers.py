"""Repacks layers that torchao has quantized, and compiles them. On a GPU they run on our kernels."""

import torch
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import autogemm

device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Linear(1024, 1024), nn.GELU(), nn.Linear(1024, 1024)).to(device, torch.bfloat16)
quantize_(model, Int8WeightOnlyConfig(version=2, set_inductor_config=False))
x = torch.randn(16, 1024, device=device, dtype=torch.bfloat16)

with torch.no_grad():
    theirs = model(x)
    autogemm.accelerate(model)  # without this, the backend leaves torchao's weights to torchao
    difference = (torch.compile(model, backend="autogemm")(x) - theirs).abs().max()
print(f"largest difference from torchao's own: {difference:.4f}")
print(autogemm.summary())
