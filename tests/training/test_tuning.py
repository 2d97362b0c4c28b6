"""Fine-tuning every family, chats and classifiers, each checked in transformers."""

import json
import random

import numpy as np
import pytest
import torch
from support import ALPHABET

import glassgpt
from glassgpt import GlassGPTError
from glassgpt.nn import GPTModel
from glassgpt.tokenizer import Tokenizer
from glassgpt.training.folder import RunFolder

transformers = pytest.importorskip("transformers")

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
IDS = torch.tensor([[3, 1, 4, 1, 5, 9, 2, 6]])


def save_base(folder, family="llama", chat_template=None):
    """A random model that transformers wrote, with a character tokenizer."""
    inner = Tokenizer.from_characters([*ALPHABET, "#", ":"]).inner
    inner.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 128}
    sizes |= {"vocab_size": inner.get_vocab_size(), "eos_token_id": len(ALPHABET) - 1, "bos_token_id": None}
    if family != "gpt2":
        sizes |= {"intermediate_size": 48} | (
            {} if family == "gpt_neox" else {"num_key_value_heads": 1, "head_dim": 16}
        )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes)).save_pretrained(
        folder
    )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token=ALPHABET[-1])
    tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen2", "qwen3", "gpt_neox"])
@pytest.mark.parametrize("lora", [False, True])
def test_every_family_is_fine_tuned_and_opens_in_transformers(train, tmp_path, log, family, lora):
    base = save_base(tmp_path / "base", family)
    result = train(from_=base, lora=lora, context=16, learning_rate=0.01, eval_every=6)
    assert result.loss < log(result, "held_out_loss")[0]["held_out_loss"] - 0.02
    theirs, expected = (
        transformers.AutoModelForCausalLM.from_pretrained(result.out),
        GPTModel.from_pretrained(result.out)(IDS),
    )
    assert theirs.config.model_type == family
    torch.testing.assert_close(theirs(IDS).logits, expected, atol=1e-4, rtol=0)
    if lora:
        plain = transformers.AutoModelForCausalLM.from_pretrained(base)
        assert not torch.allclose(plain(IDS).logits, expected, atol=1e-2)
        adapted = pytest.importorskip("peft").PeftModel.from_pretrained(plain, result.out / "adapter")
        torch.testing.assert_close(adapted(IDS).logits, expected, atol=1e-4, rtol=0)
        assert json.loads((result.out / "adapter/adapter_config.json").read_text())["base_model_name_or_path"] == str(
            base
        )


@pytest.mark.parametrize("kind", ["base", "chat", "chat with instructions", "new"])
def test_a_model_tuned_on_chats_answers_and_stops_in_transformers(train, tmp_path, kind):
    asked = [[{"role": "user", "content": f"Say {number}"}] for number in range(30)]
    rows = [{"messages": [*messages, {"role": "assistant", "content": "ok"}]} for messages in asked]
    if "instructions" in kind:
        rows = [{"instruction": messages[0]["content"], "output": "ok"} for messages in asked]
    options = {"context": 64, "steps": 25, "eval_every": 25}
    if kind != "new":
        options |= {"from_": save_base(tmp_path / "base", chat_template=CHATML if "chat" in kind else None)}
        options |= {"learning_rate": 0.02}
    out = train(files=rows, pause_at=5, **options).out
    glassgpt.train(out=out, resume=True, device="cpu")
    reply = glassgpt.load(out, device="torch-cpu").generate(asked[-1], temperature=0)
    assert (reply.text, reply.finish_reason) == ("ok", "stop")
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    prompt = tokenizer.apply_chat_template(asked[-1], add_generation_prompt=True, return_tensors="pt")
    ids = transformers.AutoModelForCausalLM.from_pretrained(out).generate(**prompt, max_new_tokens=9, do_sample=False)
    end = "<|im_end|>" if "chat" in kind else "<|endoftext|>"
    assert tokenizer.decode(ids[0, prompt.input_ids.shape[1] :]) == "ok" + end


def labelled(counts):
    """Rows in the order of their labels, whose letters give the label away."""
    letters = random.Random(0)
    return [
        {"Kind": label, "body": "".join(letters.choices("abcdefghi"[3 * i : 3 * i + 3], k=letters.randint(8, 14)))}
        for i, (label, count) in enumerate(counts.items())
        for _ in range(count)
    ]


@pytest.mark.parametrize("options", [{"family": "gpt2"}, {"family": "llama", "lora": True}], ids=str)
def test_a_classifier_reports_what_transformers_finds(cli, tmp_path, options):
    path, out = tmp_path / "a.csv", tmp_path / "run"
    rows = labelled({"10": 60, "9": 30, "2": 10})
    path.write_text("Kind,body\n" + "".join(f"{row['Kind']},{row['body']}\n" for row in rows))
    flags = [
        "--steps=20",
        "--learning-rate=0.01",
        "--precision=float32",
        "--eval-every=20",
        *["--lora"] * ("lora" in options),
    ]
    base = save_base(tmp_path / "base", options["family"])
    assert cli("train", path, "--label=kind", "--from", base, "--out", out, "--pause-at=5", *flags).status == 0
    result = json.loads(cli("train", "--out", out, "--resume", "--json").out)
    assert [(label, sum(row.values())) for label, row in result["confusion"].items()] == [("2", 1), ("9", 3), ("10", 6)]

    theirs, held_out = (
        transformers.AutoModelForSequenceClassification.from_pretrained(out),
        RunFolder(out).read_state().held_out,
    )
    confusion, losses = {true: dict.fromkeys(result["confusion"], 0) for true in result["confusion"]}, []
    for start, end, label in held_out.rows.tolist():
        logits = theirs(torch.tensor(held_out.ids[None, start:end].astype(int))).logits[0]
        confusion[theirs.config.id2label[label]][theirs.config.id2label[logits.argmax().item()]] += 1
        losses.append(-logits.log_softmax(0)[label].item())
    assert (result["confusion"], result["loss"]) == (confusion, pytest.approx(np.mean(losses), abs=1e-4))
    assert result["accuracy"] == sum(confusion[label][label] for label in confusion) / 10 >= 0.8
    table = cli("train", "--out", out, "--resume").out.splitlines()
    assert "held-out accuracy" in table[0] and table[-1].split() == ['"10"', *map(str, confusion["10"].values())]


def test_a_classifier_keeps_its_head_only_for_its_own_labels(train, log, text):
    first = train("first", labelled({"a": 20, "b": 20}), label="kind", steps=12)
    for counts, known in ({"a": 20, "b": 20}, True), ({"a": 20, "c": 20}, False):
        result = train(files=labelled(counts), label="kind", from_=first.out, steps=1, overwrite=True)
        assert log(result, "held_out_loss")[0]["held_out_loss"] == pytest.approx(first.loss if known else np.log(2))
    with pytest.raises(GlassGPTError, match="that model is a classifier"):
        train("text", from_=first.out)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (labelled({"a": 20}), {}, "two labels or more, and 'kind' has 1"),
        (labelled({"spam": 9, "Spam": 9}), {}, "line 10: the labels 'spam' and 'Spam' differ only in case"),
        (labelled({"1": 9, "\uff11": 9}), {}, "line 10: .* Unicode spelling"),
        (labelled({"\u00e9": 9, "e\u0301": 9}), {}, "line 10: .* Unicode spelling"),
        (labelled({"a": 9, "": 1}), {}, "line 10: the label 'kind' must be a word or a whole number"),
        (labelled({"a": 9, 0.5: 1}), {}, "must be a word or a whole number, not 0.5"),
        (labelled({"a": 1, "b": 1}), {}, "0 to hold out"),
        (labelled({"a": 9, "b": 9}), {"val": labelled({"c": 2})}, "'c' is not one of the labels"),
        (labelled({"a": 9, "b": 9}), {"label": "topic"}, "no field 'topic', only 'Kind', 'body'"),
        ([{"kind": "a", "title": "b", "body": "c"}], {}, "say which field holds the text with `field`"),
    ],
)
def test_bad_labels_are_named(train, rows, options, message):
    with pytest.raises(GlassGPTError, match=message):
        train(files=rows, **{"label": "kind"} | options)
