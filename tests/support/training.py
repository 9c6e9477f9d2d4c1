"""Trains a small Llama on the bytes of Python's language reference."""

from pydoc_data.topics import topics

import torch
from transformers import LlamaConfig, LlamaForCausalLM

STEPS, WINDOW = 200, 20


def llama(width, layers, where):
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    config = LlamaConfig(
        vocab_size=256, num_attention_heads=4, num_key_value_heads=2, use_cache=False, **sizes
    )
    return LlamaForCausalLM(config).to(where)


def losses(model, batch, length, rate, is_mixed=False):
    """The mean of each window of steps. Every model gets the same batches."""
    text = torch.tensor(list("".join(topics.values()).encode()), device=model.device)
    starts = torch.randint(len(text) - length, (STEPS, batch), generator=torch.Generator().manual_seed(0))
    optimizer, found = torch.optim.AdamW(model.parameters(), rate), []
    for each in starts:
        tokens = text.unfold(0, length, 1)[each]
        with torch.autocast(model.device.type, torch.bfloat16, is_mixed):
            loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.detach())
    return torch.stack(found).view(-1, WINDOW).mean(1)
