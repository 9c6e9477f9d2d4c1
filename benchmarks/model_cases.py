"""The models of models.py: transformers' own code, built from a config with random weights."""

import copy
import functools
import inspect
from collections.abc import Callable

import torch
import transformers
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, BertConfig, BertModel, GPT2Config, GPT2LMHeadModel, LlamaConfig

from autogemm import QuantizedWeight, accelerate

DECODE_CONTEXT = 128


class Case(nn.Module):
    """`forward` takes nothing and gives one tensor: the output, or for training the loss."""

    is_training = False

    def to_reference(self) -> "Case":
        return self.float()

    def for_autogemm(self) -> "Case":
        return self

    def shuffle(self) -> None:
        """Gives it another batch, in place: its tokens and labels in another order."""
        for name, each in self.named_buffers():
            if not name.startswith("model.") and each.dtype == torch.int64:
                each.copy_(each.flatten()[torch.randperm(each.numel(), device=each.device)].view_as(each))


def tokens(vocabulary: int, batch: int, length: int) -> Tensor:
    return torch.randint(vocabulary, (batch, length))


def llama(layers: int, tiny: bool) -> nn.Module:
    """Llama 3.1 8B."""
    hidden, inner, heads, key_heads, vocabulary = (16, 24, 2, 1, 40) if tiny else (4096, 14336, 32, 8, 128256)
    config = LlamaConfig(
        hidden_size=hidden,
        intermediate_size=inner,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        vocab_size=vocabulary,
        num_hidden_layers=layers,
        rms_norm_eps=1e-5,
        rope_theta=500000.0,
    )
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


class LastSlotCache(nn.Module):
    """A static key-value cache that is always at its last position, so that a step can be replayed."""

    def __init__(self, layers: int, shape: tuple[int, ...]) -> None:
        super().__init__()
        for name in (f"{kind}{layer}" for kind in ("keys", "values") for layer in range(layers)):
            self.register_buffer(name, torch.randn(shape, dtype=torch.bfloat16))
        self.position = nn.Buffer(torch.tensor([DECODE_CONTEXT - 1]))

    def get_seq_length(self, *_: object) -> int:
        return DECODE_CONTEXT - 1

    def update(
        self, key: Tensor, value: Tensor, layer: int, *_: object, **__: object
    ) -> tuple[Tensor, Tensor]:
        keys, values = getattr(self, f"keys{layer}"), getattr(self, f"values{layer}")
        return keys.index_copy_(2, self.position, key), values.index_copy_(2, self.position, value)


class LlamaDecode(Case):
    def __init__(self, layers: int, tiny: bool, batch: int) -> None:
        super().__init__()
        self.model = llama(layers, tiny)
        config = self.model.config
        self.cache = LastSlotCache(
            layers, (batch, config.num_key_value_heads, DECODE_CONTEXT, config.head_dim)
        )
        self.ids = nn.Buffer(tokens(config.vocab_size, batch, 1))
        has_new_name = "cache" in inspect.signature(self.model.forward).parameters
        self.keyword = "cache" if has_new_name else "past_key_values"
        self.mask = nn.Buffer(torch.zeros(batch, 1, 1, DECODE_CONTEXT, dtype=torch.bfloat16))

    def forward(self) -> Tensor:
        position = self.cache.position[None]
        return self.model(self.ids, self.mask, position, **{self.keyword: self.cache}).logits


class LlamaDecodeInt4(LlamaDecode):
    """With torchao's int4 weights in all but the output projection."""

    def __init__(self, layers: int, tiny: bool) -> None:
        from torchao.quantization import Int4WeightOnlyConfig, quantize_

        super().__init__(layers, tiny, batch=1)
        quantize_(self.model.model, Int4WeightOnlyConfig(int4_packing_format="tile_packed_to_4d"))

    def for_autogemm(self) -> Case:
        """Our kernels need those weights repacked."""
        accelerate((twin := copy.deepcopy(self)).model.model)
        return twin

    def to_reference(self) -> Case:
        for layer in self.model.model.modules():
            if isinstance(layer, nn.Linear):
                layer.weight = nn.Parameter(QuantizedWeight.from_torchao(layer.weight).dequantize())
        return self.float()


class LlamaPrefill(Case):
    """Only the last token's logits are computed, as in generation."""

    def __init__(self, layers: int, tiny: bool) -> None:
        super().__init__()
        self.model = llama(layers, tiny)
        self.ids = nn.Buffer(tokens(self.model.config.vocab_size, 1, 8 if tiny else 2048))

    def forward(self) -> Tensor:
        return self.model(self.ids, use_cache=False, logits_to_keep=1).logits


class Bert(Case):
    """BERT-base, on 32 sequences of 512 tokens."""

    def __init__(self, layers: int, tiny: bool) -> None:
        super().__init__()
        config = BertConfig(**encoder_sizes(layers, tiny))
        self.model = BertModel(config, add_pooling_layer=False).bfloat16().eval()
        self.ids = nn.Buffer(tokens(config.vocab_size, *((2, 4) if tiny else (32, 512))))
        # The mask that transformers makes while it is compiled sends attention down torch's unfused path.
        self.mask = nn.Buffer(torch.zeros(len(self.ids), 1, 1, self.ids.shape[1], dtype=torch.bfloat16))

    def forward(self) -> Tensor:
        return self.model(self.ids, self.mask).last_hidden_state


class Gpt2Training(Case):
    """GPT-2's forward and backward passes on 8 sequences of 1024 tokens: fp32 weights under bf16 autocast.

    Dropout is off, so that gradients can be compared.
    """

    is_training = True

    def __init__(self, layers: int, tiny: bool) -> None:
        super().__init__()
        sizes = (
            {"n_embd": 16, "n_head": 2, "vocab_size": 40, "bos_token_id": 0, "eos_token_id": 0}
            if tiny
            else {}
        )
        config = GPT2Config(n_layer=layers, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, **sizes)
        self.model = GPT2LMHeadModel(config).train()
        self.ids = nn.Buffer(tokens(config.vocab_size, *((2, 4) if tiny else (8, 1024))))
        self.is_mixed = True

    def to_reference(self) -> Case:
        self.is_mixed = False
        return self

    def forward(self) -> Tensor:
        with torch.autocast(self.ids.device.type, torch.bfloat16, self.is_mixed, cache_enabled=False):
            logits = self.model(self.ids, use_cache=False).logits
            return nn.functional.cross_entropy(logits.flatten(0, 1).float(), self.ids.roll(-1, 1).flatten())


class Training(Case):
    """The forward and backward passes of a model in bf16, on the keywords `inputs`."""

    is_training = True

    def __init__(self, model: nn.Module, **inputs: Tensor) -> None:
        super().__init__()
        self.model, self.inputs = model.train(), nn.Module()
        for name, tensor in inputs.items():
            self.inputs.register_buffer(name, tensor)
        self.bfloat16()

    def forward(self) -> Tensor:
        return self.model(**dict(self.inputs.named_buffers(remove_duplicate=False))).loss


# The config, the width, the MLP's width, and the heads of queries and of keys.
DECODERS = {
    "llama": (LlamaConfig, 2048, 8192, 32, 8),  # 3.2 1B
    "qwen2": (transformers.Qwen2Config, 2048, 11008, 16, 2),  # 2.5 3B, with biases
    "qwen3": (transformers.Qwen3Config, 2048, 6144, 16, 8),  # 1.7B, with a norm over each head
    "phi3": (transformers.Phi3Config, 3072, 8192, 32, 32),  # mini, whose projections are merged
}


def decoder_training(layers: int, tiny: bool, name: str, has_adapters: bool = False) -> Case:
    """On 12 sequences of 512 tokens. The head is small, since it would outweigh so few layers."""
    kind, *sizes = DECODERS[name]
    keys = "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
    given = dict(zip(keys, (16, 24, 2, 1) if tiny else sizes, strict=True))
    given |= {"head_dim": given["hidden_size"] // given["num_attention_heads"], "num_hidden_layers": layers}
    config = kind(vocab_size=4096, pad_token_id=0, bos_token_id=0, eos_token_id=0, use_cache=False, **given)
    model, ids = AutoModelForCausalLM.from_config(config), tokens(4096, *((2, 4) if tiny else (12, 512)))
    if has_adapters:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False))
    return Training(model, input_ids=ids, labels=ids)


def encoder_sizes(layers: int, tiny: bool) -> dict[str, float]:
    """Those of the base models, with no dropout."""
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2} if tiny else {}
    return {
        "num_hidden_layers": layers,
        "hidden_dropout_prob": 0.0,
        "attention_probs_dropout_prob": 0.0,
        **sizes,
    }


def vit_training(layers: int, tiny: bool) -> Case:
    """Under another name, torch's attention gets no mask. Some transformers would make one, as for `Bert`."""
    transformers.AttentionInterface.register("unmasked", transformers.AttentionInterface()["sdpa"])
    batch, side = (2, 32) if tiny else (128, 224)
    config = transformers.ViTConfig(
        image_size=side, num_labels=1000, attn_implementation="unmasked", **encoder_sizes(layers, tiny)
    )
    images, labels = torch.randn(batch, 3, side, side), torch.randint(1000, (batch,))
    return Training(transformers.ViTForImageClassification(config), pixel_values=images, labels=labels)


def bert_training(layers: int, tiny: bool) -> Case:
    """A classifier of 32 sequences of 512 tokens, with a mask as `Bert` has."""
    model = transformers.BertForSequenceClassification(BertConfig(**encoder_sizes(layers, tiny)))
    batch, length = (2, 4) if tiny else (32, 512)
    ids, mask = tokens(model.config.vocab_size, batch, length), torch.zeros(batch, 1, 1, length)
    return Training(model, input_ids=ids, attention_mask=mask, labels=torch.randint(2, (batch,)))


CASES: dict[str, Callable[[int, bool], Case]] = {
    "llama-decode-1": functools.partial(LlamaDecode, batch=1),
    "llama-decode-16": functools.partial(LlamaDecode, batch=16),
    "llama-decode-int4": LlamaDecodeInt4,
    "llama-prefill": LlamaPrefill,
    "bert": Bert,
    "gpt2-train": Gpt2Training,
    **{f"{name}-train": functools.partial(decoder_training, name=name) for name in DECODERS},
    "llama-lora": functools.partial(decoder_training, name="llama", has_adapters=True),
    "qwen2-lora": functools.partial(decoder_training, name="qwen2", has_adapters=True),
    "vit-train": vit_training,
    "bert-train": bert_training,
}
