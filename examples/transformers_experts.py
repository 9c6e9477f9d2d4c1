"""Runs a small random Mixtral's experts on our kernels. `from_pretrained` takes the same argument."""

import torch
from transformers import AutoModelForCausalLM, MixtralConfig

import autogemm  # registers the name

device = "cuda" if torch.cuda.is_available() else "cpu"
config = MixtralConfig(hidden_size=256, intermediate_size=512, num_hidden_layers=1, vocab_size=1024)
model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, experts_implementation="autogemm")
tokens = torch.randint(config.vocab_size, (1, 16), device=device)

with torch.no_grad():
    ours = model.to(device)(tokens).logits
    model.set_experts_implementation("eager")
    print(f"largest difference from transformers' own: {(ours - model(tokens).logits).abs().max():.4f}")
print(autogemm.summary())
