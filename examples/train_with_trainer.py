"""Trains a small random Llama with transformers' Trainer, compiled by our backend.

Trainer takes only the names of torch's own backends. So the model is compiled in place, and Trainer is not
told to compile.
"""

import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import autogemm

torch.manual_seed(0)
config = LlamaConfig(
    hidden_size=128, intermediate_size=128, num_hidden_layers=1, num_attention_heads=2, vocab_size=128
)
model = LlamaForCausalLM(config)
model.compile(backend="autogemm")

tokens = torch.arange(8)
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        max_steps=4,
        per_device_train_batch_size=2,
        learning_rate=1e-3,
        logging_steps=1,
        report_to="none",
    )
    trainer = Trainer(model, arguments, train_dataset=[{"input_ids": tokens, "labels": tokens}] * 8)
    trainer.train()
    trainer.save_model()
    saved = LlamaForCausalLM.from_pretrained(folder)
with torch.no_grad():
    first, last = trainer.state.log_history[0]["loss"], saved(tokens[None], labels=tokens[None]).loss
print(f"loss at the start: {first:.2f}; of the saved model: {last:.2f}")
print(autogemm.summary())
