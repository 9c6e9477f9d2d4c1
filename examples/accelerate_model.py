"""Puts tuned kernels under a model of transformers', with no torch.compile, and generates text.

python examples/accelerate_model.py HuggingFaceTB/SmolLM2-135M-Instruct [int4]
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import autogemm

name, weights = sys.argv[1], sys.argv[2] if len(sys.argv) > 2 else None
device = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(device)
tokenizer = AutoTokenizer.from_pretrained(name)

print(autogemm.accelerate(model, weights=weights))

prompt = tokenizer("The capital of France is", return_tensors="pt").to(device)
model.generate(**prompt, max_new_tokens=2)  # runs at once, on torch
autogemm.wait()  # a long run needs none: it is tuned as it goes
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=8, do_sample=False)[0]))
print(autogemm.summary())
