"""Compiles a model ahead with AOTInductor, and serves it with no compiler.

python examples/export_model.py build model.pt2 && autogemm export tuned.zip
autogemm import tuned.zip && AUTOGEMM_MODE=frozen python examples/export_model.py serve model.pt2
"""

import sys

import torch
from torch import nn

import autogemm  # a package needs the operators that this defines

step, package = sys.argv[1:]
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
x = torch.randn(16, 1024, dtype=torch.bfloat16).to(device)

if step == "build":
    model = nn.Sequential(nn.Linear(1024, 1024), nn.GELU(), nn.Linear(1024, 1024)).to(device, x.dtype)
    autogemm.accelerate(model)
    with torch.no_grad():
        y = model(x)
    autogemm.wait()  # tunes what that has met; exporting does not
    torch._inductor.aoti_compile_and_package(torch.export.export(model, (x,)), package_path=package)
else:
    y = torch._inductor.aoti_load_package(package)(x)
print(f"norm of the output: {y.float().norm():.1f}")
print(autogemm.summary())
