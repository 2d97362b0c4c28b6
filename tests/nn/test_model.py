import copy

import pytest
import torch
from support import TINY, random_module

import glassgpt
from glassgpt import GlassGPTError, ModelConfig
from glassgpt.nn import GPT_CONFIG_124M, GPTModel, LanguageModel, generate_text_simple


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


def test_parameter_counts():
    with torch.device("meta"):
        model = GPTModel(GPT_CONFIG_124M)
        assert count(model) == 163_000_320
        model.out_head.weight = model.tok_emb.weight
        assert count(model) == count(GPTModel(GPT_CONFIG_124M | {"tie_weights": True})) == 124_402_944
        assert count(model.trf_blocks[0]) == 7_084_800
        openai = GPT_CONFIG_124M | {"tie_weights": True, "qkv_bias": True, "out_bias": True}
        assert count(GPTModel(openai)) == 124_439_808


def test_untrained_is_the_seed_123_model():
    state = torch.get_rng_state()
    text = glassgpt.load("untrained").generate("Polish my unrevealed", 6, temperature=0).text
    assert text == "itters Aminreally pocket cumbers reprodu"
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("extra", "prompt", "expected"),
    [
        ({}, "Polish my unrevealed", "itters Aminreally pocket cumbers reprodu"),
        ({"out_bias": True}, "Hello, I am", [27018, 24086, 47843, 30961, 42348, 7267]),
    ],
)
def test_seed_123(gpt2, extra, prompt, expected):
    torch.manual_seed(123)
    model = GPTModel(GPT_CONFIG_124M | extra).eval()
    new = generate_text_simple(model, torch.tensor([gpt2.encode(prompt)]), 6, 1024)[0, -6:].tolist()
    assert expected in (new, gpt2.tokenizer.decode(new))


def test_names_are_the_configs():
    module = random_module(qkv_bias=True, head_bias=True)
    assert {name: tuple(value.shape) for name, value in module.state_dict().items()} == module.cfg.tensor_shapes()
    assert {"drop", "trf_blocks.1.attn.dropout", "trf_blocks.1.drop_shortcut"} < dict(module.named_modules()).keys()


def test_it_is_an_ordinary_module():
    module, ids, seen = random_module(tie_weights=True), torch.tensor([[1, 2, 3]]), []
    expected = module(ids)
    twin = copy.deepcopy(module).to(torch.float64)
    assert twin.out_head.weight is twin.tok_emb.weight
    twin.trf_blocks[0].ff.layers[0].register_forward_hook(lambda _, __, output: seen.append(output.shape))
    torch.testing.assert_close(twin(ids).float(), expected, atol=1e-5, rtol=0)
    assert seen == [(1, 3, 128)]
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(ids), expected)
    torch.testing.assert_close(torch.tensor(glassgpt.load(compiled).logits([1, 2, 3])), expected[0], atol=1e-4, rtol=0)


def test_it_learns_and_drops_out_only_in_training():
    module, ids = random_module(drop_rate=0.1), torch.arange(20)[None]
    assert torch.equal(module(ids), module(ids))
    assert not torch.equal(module.train()(ids), module(ids))
    optimizer = torch.optim.AdamW(module.parameters(), 0.01)
    for _ in range(40):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(module(ids)[0], ids[0] + 1).backward()
        optimizer.step()
    assert generate_text_simple(module.eval(), ids[:, :1], 19, 64).tolist() == ids.tolist()


def test_from_pretrained_copies_a_stock_model_and_refuses_a_changed_one():
    module, ids = random_module(), torch.tensor([[1, 2, 3]])
    module.out_head.weight = module.tok_emb.weight
    twin = GPTModel.from_pretrained(module)
    assert torch.equal(twin(ids), module(ids)) and twin.cfg.tie_weights
    assert twin.tok_emb.weight.data_ptr() != module.tok_emb.weight.data_ptr()
    module.final_norm.eps = 1
    with pytest.raises(GlassGPTError, match="final_norm has eps"):
        GPTModel.from_pretrained(module)


def test_language_model():
    model = LanguageModel(50, 9, model_dim=10, head_dim=3, num_heads=2, hidden_dim=7, num_layers=2)
    logits = model(torch.tensor([4, 8, 15]))
    assert logits.shape == model.vocabulary_projection.bias.shape == (50,)
    assert model.vocabulary_projection.weight is not model.token_embedding.weight
    assert len(model.transformer_blocks) == 2
    torch.testing.assert_close(torch.tensor(glassgpt.load(model).logits([4, 8, 15])[-1]), logits, atol=1e-5, rtol=0)
    with pytest.raises(GlassGPTError, match="context of 9"):
        model(list(range(10)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"n_layers": 10**9}, "n_layers"),
        ({"emb_dim": 33}, "not a multiple"),
        ({"n_heads": 0}, "n_heads"),
        ({"activation": "swish"}, "activation"),
        ({"qkv_bias": "no"}, "true or false"),
        ({"n_layer": 2}, "unknown config key 'n_layer'"),
    ],
)
def test_bad_configs(change, message):
    with pytest.raises(GlassGPTError, match=message):
        ModelConfig.of(TINY | change)
