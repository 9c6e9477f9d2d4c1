"""`fuse_loss`, on transformers' own models, losses and Trainer."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from closeness import error
from tiny_models import build, gradients, logits, tokens

import autogemm
from autogemm.ops.head import chunks


@pytest.fixture(autouse=True)
def heads(monkeypatch):
    """A list that gains the rows of each head that runs in chunks, which are of 4 rows."""
    seen = []
    monkeypatch.setattr(chunks, "rows_at_once", lambda _: 4)
    monkeypatch.setattr(chunks, "_outputs", noting(seen, chunks._outputs))
    return seen


def noting(seen, outputs):
    return lambda x, *rest: (type(x) is torch.Tensor and seen.append(len(x)), outputs(x, *rest))[1]


def assert_same_gradients(model, twin):
    torch.testing.assert_close(gradients(model.train()), gradients(twin.train()), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("gpt2", {"attn_pdrop": 0}),
        ("gemma2", {"final_logit_softcapping": 2.0}),
        ("granite", {"logits_scaling": 3.0}),
        ("phi", {}),  # whose head has a bias
        ("mixtral", {"output_router_logits": True}),
    ],
)
def test_a_model_keeps_its_gradients(kind, changes, heads):
    assert_same_gradients(autogemm.fuse_loss(build(kind, **changes)), build(kind, **changes))
    assert heads == [16]


@pytest.mark.parametrize("is_mixed", [False, True])
def test_trainer_follows_stocks_losses(is_mixed, heads, tmp_path):
    def train(model):
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=12,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            learning_rate=1e-3,
            bf16=is_mixed,
            use_cpu=True,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        labels = (row.masked_fill(torch.arange(8) < index % 5, -100) for index, row in enumerate(ids))
        data = [
            {"input_ids": row, "labels": each, "unused": "text"}
            for row, each in zip(ids, labels, strict=True)
        ]
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history[:-1]], trainer.predict(data).predictions

    ids, model = tokens(rows=8), autogemm.fuse_loss(build())
    (ours, predictions), (theirs, expected) = train(model), train(build())
    assert autogemm.fuse_loss(model) is model  # as when a notebook's cell runs again
    assert heads == [16] * 24
    assert ours[-1] < ours[0] - 1
    assert ours == pytest.approx(theirs, rel=5e-3 if is_mixed else 1e-5)
    assert error(torch.tensor(predictions), torch.tensor(expected)) < 0.02


def test_only_a_training_step_goes_without_logits(heads, tmp_path):
    model, ids = autogemm.fuse_loss(autogemm.fuse_loss(build())), tokens()
    assert torch.equal(model(ids, labels=ids).logits, logits(build()))
    assert torch.equal(logits(model.train()), logits(build()))
    assert not heads
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), logits(model))
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert each(ids, labels=ids).logits is None
        assert each(ids, labels=ids, return_dict=False)[1] is None


@pytest.mark.parametrize("targets", [["q_proj"], ["q_proj", "lm_head"]])
def test_it_works_with_adapters_and_accelerate_but_leaves_an_adapted_head(targets, heads, caplog):
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, init_lora_weights=False)
    model, twin = (peft.get_peft_model(first(build()), config) for first in (autogemm.fuse_loss, copy.copy))
    autogemm.accelerate(model)
    assert_same_gradients(model, twin)
    assert ("fuse_loss does nothing" in caplog.text) == (not heads) == ("lm_head" in targets)
    autogemm.accelerate(twin)
    if "lm_head" in targets:
        with pytest.raises(autogemm.AutogemmError, match=r"a plain nn\.Linear, not peft"):
            autogemm.fuse_loss(twin)
    else:
        assert_same_gradients(autogemm.fuse_loss(twin), model)
        assert heads == [16] * 3


@pytest.mark.parametrize("is_whole", [True, False])
def test_it_compiles_once(is_whole, heads):
    model, twin = (build("gemma2", num_hidden_layers=1, final_logit_softcapping=2.0) for _ in range(2))
    if not is_whole:
        model.model.forward = torch.compiler.disable(model.model.forward)
    torch.compiler.reset()
    autogemm.fuse_loss(model).compile(backend="eager", fullgraph=is_whole)
    for stance in ("default", "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            assert_same_gradients(model, twin)
    assert heads == [16, 16]


@pytest.mark.parametrize(
    ("change", "use"),
    [
        (lambda z: z + 1, "a sum"),
        (lambda z: z * torch.ones(128), "a factor"),
        (lambda z: z[..., :100], "a slice of their classes"),
        (lambda z: z.view(-1, 64), "a new shape"),
        (lambda z: z.half(), "half"),
        (lambda z: torch.logsumexp(z, -1), "logsumexp"),
    ],
)
def test_a_model_that_needs_its_logits_is_refused_and_stays_whole(change, use):
    model = autogemm.fuse_loss(build())
    model.loss_function = lambda logits, **_: change(logits)
    with pytest.raises(autogemm.AutogemmError, match=f"needs its logits, for {use}"):
        gradients(model.train())
    assert torch.equal(logits(model), logits(build()))


def test_a_model_without_a_head_is_refused():
    for model in (build().model, "llama"):
        with pytest.raises(autogemm.AutogemmError, match="takes a language model"):
            autogemm.fuse_loss(model)
