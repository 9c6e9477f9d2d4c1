"""Trains a small Llama on the bytes of Python's language reference."""

from pydoc_data.topics import topics

import torch
from tiny_models import build

STEPS, WINDOW = 200, 20


def llama(width, layers, where):
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "head_dim": width // 4, "vocab_size": 256}
    usual = {"initializer_range": 0.02, "pad_token_id": None, "use_cache": False}
    return build(device=where, num_hidden_layers=layers, num_key_value_heads=2, **sizes, **usual).train()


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
