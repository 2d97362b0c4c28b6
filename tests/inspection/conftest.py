"""transformers with PyTorch hooks, as the independent answer."""

from contextlib import ExitStack

import pytest
from support import ALPHABET, character_tokenizer

import glassgpt

SIZES = {"vocab_size": len(ALPHABET), "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
MODERN = {"intermediate_size": 40, "max_position_embeddings": 64}
FAMILIES = {
    "gpt2": {"n_positions": 64},
    "llama": MODERN | {"num_key_value_heads": 2},
    "qwen2": MODERN | {"num_key_value_heads": 1, "tie_word_embeddings": True},
    "qwen3": MODERN | {"num_key_value_heads": 2, "head_dim": 12},
    "gpt_neox": MODERN,
}
# The blocks, the final norm, and a block's layers: those that make queries, keys and values, and the two that write.
LLAMA = (
    "layers",
    "norm",
    ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "self_attn.o_proj",
    "mlp.down_proj",
)
NAMES = {
    "gpt2": ("h", "ln_f", ["attn.c_attn"] * 3, "attn.c_proj", "mlp.c_proj"),
    "gpt_neox": (
        "layers",
        "final_layer_norm",
        ["attention.query_key_value"] * 3,
        "attention.dense",
        "mlp.dense_4h_to_h",
    ),
}


class Peer:
    def __init__(self, model):
        self.model, self.family = model.eval(), model.config.model_type
        self.heads = model.config.num_attention_heads
        self.head_dim = getattr(model.config, "head_dim", None) or model.config.hidden_size // self.heads

    def run(self, ids, hooks=(), **options):
        """Each hook is (site, layer, function), and its function may change the activations [T, ...] in place."""
        import torch

        with torch.no_grad(), ExitStack() as stack:
            for hook in hooks:
                stack.enter_context(self._register(*hook))
            return self.model(torch.tensor([ids]), use_cache=False, **options)

    def logits(self, ids, hooks=()):
        return self.run(ids, hooks).logits[0].numpy()

    def read(self, ids, places, hooks=()):
        """The activations at each (site, layer)."""
        found = {}
        self.run(ids, [*hooks, *((*at, lambda x, at=at: found.update({at: x.clone()})) for at in places)])
        return found

    def _register(self, site, layer, function):
        blocks, norm, qkv, out, down = NAMES.get(self.family, LLAMA)
        blocks = self.model.base_model.get_submodule(blocks)

        def changed(x):
            x = x.clone()
            function(self._view(site, x[0]))
            return x

        if site == "residual":
            module = blocks[layer] if layer < len(blocks) else self.model.base_model.get_submodule(norm)
        else:
            names = dict(zip(["queries", "keys", "values"], qkv, strict=True))
            names |= {"heads": out, "attention_output": out, "neurons": down, "feed_forward_output": down}
            module = blocks[layer].get_submodule(names[site])
        if site in ("residual", "heads", "neurons"):
            return module.register_forward_pre_hook(lambda _, inputs: (changed(inputs[0]), *inputs[1:]))
        return module.register_forward_hook(lambda _, inputs, output: changed(output))

    def _view(self, site, x):
        if site not in ("queries", "keys", "values", "heads"):
            return x
        x = x.view(len(x), -1, self.head_dim)
        if site == "heads" or self.family not in NAMES:
            return x
        part = ["queries", "keys", "values"].index(site)
        return x[:, part::3] if self.family == "gpt_neox" else x[:, part * self.heads : (part + 1) * self.heads]


@pytest.fixture(scope="session", params=FAMILIES)
def family(request, tmp_path_factory):
    """A tiny random model that transformers built and saved: the model, and its folder."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    settings = SIZES | FAMILIES[request.param] | {"bos_token_id": None, "eos_token_id": len(ALPHABET) - 1}
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(request.param, **settings), attn_implementation="eager"
    )
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    folder = tmp_path_factory.mktemp(request.param)
    model.save_pretrained(folder)
    return Peer(model), folder


@pytest.fixture(scope="session", params=["cpu", "torch-cpu"])
def pair(request, family):
    """The same tiny model in glassgpt and in transformers."""
    peer, folder = family
    return glassgpt.load(folder, device=request.param, tokenizer=character_tokenizer(), drafts=False), peer


@pytest.fixture(scope="session")
def gpt2_peer():
    pytest.importorskip("torch")  # transformers imports without it
    from transformers import AutoModelForCausalLM

    return Peer(AutoModelForCausalLM.from_pretrained("openai-community/gpt2", attn_implementation="eager"))


@pytest.fixture(scope="module", params=["cpu", "torch-cpu"])
def gpt2_pair(request, gpt2, gpt2_peer):
    return gpt2 if request.param == "cpu" else glassgpt.load("gpt2", device=request.param), gpt2_peer
