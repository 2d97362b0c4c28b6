"""`glassgpt.load(module)` gives that module's own numbers, whatever has been done to it."""

import copy
import math

import numpy as np
import pytest
import torch
import transformers
from starlette.testclient import TestClient
from support import TINY, character_tokenizer, random_module
from torch import nn

import glassgpt
from glassgpt import GlassGPTError
from glassgpt.errors import GlassGPTWarning
from glassgpt.evaluation import perplexity
from glassgpt.nn import LanguageModel, RMSNorm, TransformerBlock, generate_text_simple
from glassgpt.server.app import create_app
from glassgpt.server.settings import Settings

VOCABULARY, TEXT = TINY["vocab_size"], "The owl slept all day."


class PostNorm(TransformerBlock):
    def forward(self, x):
        x = self.norm1(x + self.attn(x))
        return self.norm2(x + self.ff(x))


class FromScratch(nn.Module):
    """As a reader of a book writes it: no config is kept, and only the table of positions tells the context."""

    def __init__(self, causal=True):
        super().__init__()
        self.words, self.places = nn.Embedding(VOCABULARY, 16), nn.Embedding(64, 16)
        self.block = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.5, batch_first=True)
        self.head, self.causal = nn.Linear(16, VOCABULARY), causal

    def forward(self, ids):
        length = ids.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length) if self.causal else None
        return self.head(self.block(self.words(ids) + self.places(torch.arange(length)), mask))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.cell, self.head = (
            nn.Embedding(VOCABULARY, 8),
            nn.GRU(8, 8, batch_first=True),
            nn.Linear(8, VOCABULARY),
        )

    def forward(self, ids):
        states, last = self.cell(self.words(ids))
        return self.head(states), last


def changed(how):
    module = random_module()
    block = module.trf_blocks[1]
    match how:
        case "activation":
            block.ff.layers[1] = nn.Tanh()
        case "post-norm":
            module.trf_blocks[1] = PostNorm(TINY)
        case "RMSNorm":
            block.norm2 = RMSNorm(TINY)
        case "hook":
            block.attn.register_forward_hook(lambda _, __, output: -output)
        case "removed block":
            del module.trf_blocks[0]
        case "from scratch":
            return FromScratch().eval()
    return module


def load(module, **options):
    return glassgpt.load(module, tokenizer=character_tokenizer(), **options)


@torch.no_grad()
def own_logits(module, ids):
    return module(torch.tensor([ids]))[0]


@pytest.mark.parametrize("how", ["activation", "post-norm", "RMSNorm", "hook", "removed block", "from scratch"])
def test_a_changed_module_predicts_generates_scores_and_serves_its_own_numbers(how, tmp_path):
    module = changed(how)
    lm = load(module)
    ids = lm.encode(TEXT)
    logits = own_logits(module, ids)
    assert not torch.allclose(logits, own_logits(random_module(), ids), atol=0.01)
    np.testing.assert_allclose(lm.logits(TEXT), logits, atol=1e-5)
    np.testing.assert_allclose(lm.predict(TEXT).probabilities, logits[-1].softmax(0), atol=1e-6)
    logprobs = logits.log_softmax(1)[range(len(ids) - 1), ids[1:]]
    np.testing.assert_allclose(lm.score(TEXT).logprobs[1:], logprobs, atol=1e-5)
    (tmp_path / "text.txt").write_text(TEXT)
    measured = perplexity(lm, tmp_path / "text.txt").metrics["perplexity"].value
    assert measured == pytest.approx(math.exp(-logprobs.mean()), rel=1e-4)

    prompts = [ids, ids[:9], [*ids[:9], 3]]
    greedy = [generate_text_simple(module, torch.tensor([prompt]), 6, 64)[0, -6:].tolist() for prompt in prompts]
    assert [one.ids for one in lm.generate_batch(prompts, 6, temperature=0, ignore_eos=True)] == greedy

    with TestClient(create_app({"mine": lm}, Settings()), base_url="http://127.0.0.1") as client:
        body = {"model": "mine", "prompt": TEXT, "max_tokens": 0, "echo": True, "logprobs": 0}
        served = client.post("/v1/completions", json=body).json()["choices"][0]["logprobs"]["token_logprobs"]
    np.testing.assert_allclose(served[1:], logprobs, atol=1e-5)


def test_a_hook_that_comes_after_loading_reaches_only_a_module_that_runs_itself():
    for module, follows in ((random_module(), False), (changed("activation"), True)):
        lm = load(module)
        module.register_forward_hook(lambda _, __, logits: 0 * logits)
        assert (not lm.logits(TEXT).any()) == follows


def test_texts_longer_than_the_context():
    lm = load(changed("activation"))
    assert len(lm.generate(TEXT, 100, ignore_eos=True).ids) == 100
    assert math.isfinite(lm.score(TEXT * 10).perplexity)


def test_modes_and_weights_are_left_as_they_were():
    module = FromScratch().train()
    module.head.eval()
    before, modes = copy.deepcopy(module).eval(), [part.training for part in module.modules()]
    lm = load(module)
    np.testing.assert_allclose(lm.logits([5, 6, 7]), own_logits(before, [5, 6, 7]), atol=1e-5)
    lm.score(TEXT)
    assert [part.training for part in module.modules()] == modes
    for now, then in zip(module.parameters(), before.parameters(), strict=True):
        assert torch.equal(now, then) and now.requires_grad and now.grad is None
    assert not module.words._forward_pre_hooks


def test_the_context_is_found_or_asked_for():
    assert load(FromScratch()).context == 64
    assert load(FromScratch(), context=10).context == 10
    with pytest.raises(GlassGPTError, match="only 64 tokens"):
        load(FromScratch(), context=65)
    module = Recurrent()
    with pytest.raises(GlassGPTError, match="give `context`"):
        load(module)
    np.testing.assert_allclose(load(module, context=500).logits([1, 2]), own_logits(module, [1, 2])[0], atol=1e-6)


def test_a_model_of_transformers():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.MistralConfig(vocab_size=VOCABULARY, num_hidden_layers=1, max_position_embeddings=40, **sizes)
    module = transformers.MistralForCausalLM(config)
    lm = load(module)
    assert (lm.context, lm.config.vocab_size) == (40, VOCABULARY)
    np.testing.assert_allclose(lm.logits([4, 5, 6]), own_logits(module, [4, 5, 6])[0], atol=1e-6)


def test_pythias_vocabulary_is_not_taken_for_gpt2s():
    module = random_module(vocab_size=50304, emb_dim=4, positions="rotary")
    del module.trf_blocks[0]
    with pytest.raises(GlassGPTError, match="tokenizer"):
        glassgpt.load(module).predict("Hello")


def test_a_changed_language_model():
    module = LanguageModel(VOCABULARY, 9, 8, 3, 2, 5, 1)
    module.transformer_blocks[0].ff.layers[1] = nn.ReLU()
    np.testing.assert_allclose(load(module).logits([4, 8, 15])[-1], module([4, 8, 15]).detach(), atol=1e-6)


def test_a_banned_token_leaves_the_entropy_finite():
    module = random_module()
    module.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, torch.tensor(0), -torch.inf))
    expected = torch.distributions.Categorical(logits=own_logits(module, [4, 5])[0]).entropy() / math.log(2)
    assert load(module).score([4, 5]).entropies[1] == pytest.approx(float(expected), abs=1e-5)


def test_a_module_that_looks_ahead_is_pointed_out():
    with pytest.warns(GlassGPTWarning, match="tokens after it"):
        load(FromScratch(causal=False))


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (lambda logits: logits[:, -1:], r"every position.*\[1, 1, 71\]"),
        (lambda logits: logits.argmax(-1), "every position"),
        (lambda logits: {"scores": logits}, "not dict"),
        (lambda logits: logits[..., :2], "reads 71 tokens and gives 2 logits"),
        (lambda logits: logits[9], "failed on ids of shape .* IndexError"),
    ],
)
def test_a_module_that_gives_no_logits_is_refused(output, message):
    module = FromScratch()
    module.register_forward_hook(lambda _, __, logits: output(logits))
    with pytest.raises(GlassGPTError, match=message):
        load(module)


def test_what_cannot_work_names_the_part(tmp_path):
    module = changed("activation")
    lm = load(module)
    torch.save(module.state_dict(), tmp_path / "changed.pth")
    attempts = [
        lambda: lm.save(tmp_path / "saved"),
        lambda: lm.inspect(TEXT).hidden_states,
        lambda: lm.predict(TEXT, edits=[glassgpt.Edit("residual", layer=0, set=0)]),
        lambda: load(module, precision="int8"),
        lambda: glassgpt.load(tmp_path / "changed.pth", heads=2),
    ]
    for attempt in attempts:
        with pytest.raises(GlassGPTError, match=r"trf_blocks\.1\.ff\.layers\.1 is of class Tanh"):
            attempt()
    assert [path.name for path in tmp_path.iterdir()] == ["changed.pth"]


def test_a_stock_module_runs_on_the_cpu_engine():
    assert type(load(random_module()).backend).__name__ == "CpuBackend"
