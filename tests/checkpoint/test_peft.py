"""LoRA adapters, against the PEFT library."""

import shutil
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
from support import character_tokenizer
from transformers import AutoModelForCausalLM

from glassgpt import GlassGPTError
from glassgpt.checkpoint import Tensor, hf
from glassgpt.checkpoint.peft import write
from glassgpt.config import in_block
from glassgpt.nn import GPTModel
from glassgpt.sources import open_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture
def adapted(their_model, tmp_path):
    """Saves a model in base/ and a trained adapter for it in adapter/, and returns the two running together."""

    def make(family="llama", keys=None, load=AutoModelForCausalLM, resize=None, **settings):
        their_model(family, **keys or {}).save_pretrained(tmp_path / "base")
        character_tokenizer().inner.save(str(tmp_path / "base/tokenizer.json"))
        base = load.from_pretrained(str(tmp_path / "base"))
        if resize:
            base.resize_token_embeddings(resize, mean_resizing=False)
        config = peft.LoraConfig(**{"r": 2, "lora_alpha": 3, "target_modules": "all-linear"} | settings)
        model = peft.get_peft_model(base, config).eval()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_(0.2 * parameter.requires_grad * torch.randn_like(parameter))
        model.save_pretrained(tmp_path / "adapter")
        return model

    return make


def test_an_adapter_alone_or_beside_its_base(family, adapted, same_logits, tmp_path):
    model = adapted(family)
    same_logits(tmp_path / "adapter", model)
    same_logits(tmp_path / "adapter/adapter_model.safetensors", model)
    plain, alone = open_checkpoint(tmp_path / "base"), open_checkpoint(tmp_path / "adapter")
    assert (alone.tokenizer.encode("ba"), len(alone.files)) == ([1, 0], 2)
    shutil.copytree(tmp_path / "adapter", tmp_path / "base", dirs_exist_ok=True)
    same_logits(tmp_path / "base", model)
    assert open_checkpoint(tmp_path / "base").stamp != plain.stamp

    hf.write(open_checkpoint(tmp_path / "base"), tmp_path / "base")  # and it is not merged a second time
    same_logits(tmp_path / "base", model)


TIED = {"tie_word_embeddings": True}


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True},
        {"use_dora": True},
        {"use_dora": True, "family": "gpt2"},
        {"rank_pattern": {"q_proj": 3}, "alpha_pattern": {r"^model\.layers\.1\.mlp\.up_proj": 7, "v_proj": 5}},
        {"bias": "all", "family": "gpt_neox"},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"target_modules": ["embed_tokens"], "keys": TIED},
        {"target_modules": ["lm_head"], "family": "gpt2"},
        {"target_modules": ["lm_head"], "family": "gpt_neox"},
        {"modules_to_save": ["embed_tokens", "norm"], "keys": TIED},
        {"modules_to_save": ["lm_head"], "keys": TIED},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True, "keys": TIED},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True, "keys": TIED},
        {"resize": 75, "keys": TIED},
    ],
    ids=str,
)
def test_each_setting_that_changes_the_weights(settings, adapted, same_logits, tmp_path):
    model = adapted(**settings)
    assert same_logits(tmp_path / "adapter", model).vocab_size == model.config.vocab_size


def test_an_adapter_that_makes_a_classifier(adapted, same_logits, tmp_path):
    from transformers import AutoModelForSequenceClassification

    model = adapted("gpt2", load=AutoModelForSequenceClassification, task_type="SEQ_CLS")
    assert same_logits(tmp_path / "adapter", model).labels == ("LABEL_0", "LABEL_1")


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"peft_type": "PREFIX_TUNING"}, "PREFIX_TUNING"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"use_dora": True}, "lacks tensor .*lora_magnitude_vector"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
        ({"lora_alpha": "16"}, "lora_alpha"),
        ({"base_model_name_or_path": None}, "does not name"),
        ({"base_model_name_or_path": "/no/such/base"}, "adapter, whose base does not open: .*/no/such/base"),
        ({"base_model_name_or_path": "./adapter"}, "a whole model and no adapter"),
        ({"base_model_name_or_path": "./other"}, "which its base lacks"),
    ],
)
def test_what_cannot_be_merged_is_named(keys, reason, adapted, their_model, edit_json, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    adapted()
    their_model().save_pretrained("other")
    edit_json(tmp_path / "adapter/adapter_config.json", **keys)
    with pytest.raises(GlassGPTError, match=reason):
        open_checkpoint(tmp_path / "adapter")


def test_converting_an_adapter_spares_its_base(adapted, cli, tmp_path):
    adapted()
    assert "would replace the source" in cli("convert", tmp_path / "adapter", tmp_path / "base", "--overwrite").err


@pytest.mark.parametrize("classifier", [False, True])
def test_peft_opens_a_written_adapter(family, classifier, their_model, same_logits, tmp_path):
    their_model(family).save_pretrained(tmp_path / "base")
    base, random = open_checkpoint(tmp_path / "base"), np.random.default_rng(0)
    config, tensors, changes = base.config, dict(base.tensors), {}
    for layer in range(config.n_layers):
        for matrix in config.matrices.values():
            for part, outputs in matrix.parts.items():
                if (layer, part) != (1, "attn.W_key"):
                    down, up = (random.normal(0, 0.3, s).astype(np.float32) for s in ((2, matrix.inputs), (outputs, 2)))
                    changes[name := in_block(layer, part)] = down, up
                    tensors[f"{name}.weight"] = Tensor.of(base.array(f"{name}.weight") + up @ down)
    if classifier:
        config = replace(config, labels=("ham", "spam"), tie_weights=False)
        tensors["out_head.weight"] = Tensor.of(random.normal(size=(2, config.emb_dim)).astype(np.float32))
    tuned = replace(base, config=config, tensors=tensors, own_tokenizer=character_tokenizer(), chat_template="{{ 1 }}")
    write(tuned, tmp_path / "adapter", changes, tmp_path / "base")

    kind = peft.AutoPeftModelForSequenceClassification if classifier else peft.AutoPeftModelForCausalLM
    same_logits(tmp_path / "adapter", kind.from_pretrained(tmp_path / "adapter"))
    assert same_logits(tmp_path / "adapter", GPTModel.from_checkpoint(tuned)) == config
    reopened = open_checkpoint(tmp_path / "adapter")
    assert (reopened.chat_template, reopened.tokenizer.eos_ids) == ("{{ 1 }}", (70,))
    with pytest.raises(GlassGPTError, match="a folder of its own"):
        write(tuned, tmp_path / "base", changes, "gpt2")
