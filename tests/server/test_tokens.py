"""The tokenizer routes, and lm-eval's own client, which is what they are for."""

import pytest
from lm_eval.api.instance import Instance
from lm_eval.models.openai_completions import LocalCompletionsAPI

from glassgpt.evaluation.harness import HarnessModel


@pytest.fixture(scope="module")
def live(serve, bytewise, tiny):
    return serve({"bytewise": bytewise, "tiny": tiny})


def test_tokens_go_there_and_back(live):
    answer = live.http.post("/tokenize", json={"model": "tiny", "prompt": "ab<|endoftext|>"}).json()
    assert answer == {"tokens": [0, 1, 70], "count": 3, "max_model_len": 64}
    text = live.http.post("/detokenize", json={"model": "tiny", "tokens": [0, 1, 70]}).json()["prompt"]
    assert text == "ab<|endoftext|>"
    assert live.http.post("/detokenize", json={"model": "tiny", "tokens": [71]}).status_code == 400
    assert live.http.post("/tokenize?model=tiny", json={"prompt": "ab"}).status_code == 400
    info = live.http.get("/tokenizer_info", params={"model": "tiny"}).json()
    assert (info["eos_token"], info["vocab_size"]) == ("<|endoftext|>", 71)


def test_a_text_far_longer_than_the_context_is_tokenised_up_to_a_limit(live, bytewise):
    text = "A café, " * 10_000
    assert live.http.post("/tokenize", json={"prompt": text}).json()["tokens"] == bytewise.encode(text)
    assert "1048576 characters" in live.http.post("/tokenize", json={"prompt": "a" * (2**20 + 1)}).text


@pytest.mark.parametrize("options", [{}, {"batch_size": 3, "num_concurrent": 2}], ids=str)
def test_lm_eval_gives_the_scores_that_it_gives_in_process(live, bytewise, monkeypatch, options):
    import tenacity  # noqa: F401  # lm-eval needs it for an API, and does not install it

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    remote = LocalCompletionsAPI(base_url=f"{live.url}/v1/completions", model="bytewise", max_length=64, **options)
    local = HarnessModel(bytewise)
    assert remote.tokenizer_backend == "remote"

    def both(kind, arguments):
        requests = [Instance(kind, {}, one, 0) for one in arguments]
        return getattr(remote, kind)(requests), getattr(local, kind)(requests)

    contexts = [f"Text {i}" for i in range(20)]
    likeliest = [(text, bytewise.generate(text, 1, temperature=0).text) for text in contexts]
    pairs = [("The cat", " sat"), ("The cat ", "“ran”"), ("", "Start"), ("a", "<|endoftext|>"), *likeliest]
    got, expected = both("loglikelihood", pairs)
    assert [value for value, _ in got] == pytest.approx([value for value, _ in expected], abs=1e-4)
    assert [greedy for _, greedy in got] == [greedy for _, greedy in expected]
    assert {greedy for _, greedy in got} == {True, False}

    got, expected = both("loglikelihood_rolling", [("A whole text, with a café in it.",)])
    assert got == pytest.approx(expected, abs=1e-4)

    settings = {"until": [*"\n.,!?;"], "max_gen_toks": 20, "do_sample": False}
    got, expected = both("generate_until", [(text, settings) for text in contexts[:4]])
    assert got == expected and any(got)
