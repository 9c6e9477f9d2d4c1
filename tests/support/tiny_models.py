"""Small models of transformers' with random weights, and ways to compare two."""

import tokenizers
import torch
import transformers

SIZES = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 32,
    "vocab_size": 128,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    "initializer_range": 0.1,
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_OWN = {
    "mixtral": _EXPERTS,
    "gpt_oss": _EXPERTS,
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
}


def build(kind="llama", dtype=torch.float32, device="cpu", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | _OWN.get(kind, {}) | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.normal_(0, 0.1)
    return model.to(device).eval()


def save_with_tokenizer(model, folder):
    """Its words are w0, w1 and so on."""
    model.save_pretrained(folder)
    words = tokenizers.models.WordLevel(
        {f"w{index}": index for index in range(model.config.vocab_size)}, "w2"
    )
    transformers.TokenizersBackend(tokenizer_object=tokenizers.Tokenizer(words)).save_pretrained(folder)


def tokens(device="cpu", rows=2, length=8):
    return torch.randint(2, 128, (rows, length), generator=torch.Generator().manual_seed(1)).to(device)


@torch.no_grad()
def logits(model):
    return model(tokens(model.device), use_cache=False).logits


def gradients(model):
    model.zero_grad()
    ids = tokens(model.device)
    model(ids, labels=ids, use_cache=False).loss.backward()
    return {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


@torch.no_grad()
def dequantize_into(twin, model):
    """Gives a plain twin the values of a model's quantized weights."""
    from autogemm import PackedTensor

    for name, weight in model.named_parameters():
        if isinstance(weight, PackedTensor):
            twin.get_parameter(name).copy_(weight.dequantize())
    return twin
