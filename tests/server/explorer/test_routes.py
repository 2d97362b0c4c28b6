"""The explorer's routes, without a browser."""

import json
import re
import subprocess
import sys
from base64 import b64decode

import numpy as np
import pytest
from support import ALPHABET, tiny_model

from glassgpt.server.explorer.routes import FILES
from glassgpt.tokenizer import Tokenizer

DATA_ROUTES = ["inspect", "attention", "next", "continue", "attribution", "patch"]


@pytest.fixture(scope="module")
def models(tiny):
    return {
        "tiny": tiny,
        "odd": tiny_model(1, n_layers=3, head_dim=5, hidden_dim=21, head_bias=True, tie_weights=True),
        "modern": tiny_model(
            n_layers=3,
            hidden_dim=21,
            positions="rotary",
            n_kv_heads=1,
            qk_norm=True,
            gated=True,
            parallel_residual=True,
        ),
        "reversed": tiny_model(tokenizer=Tokenizer.from_characters(ALPHABET[::-1])),
        "ids": tiny_model(tokenizer=None),
    }


@pytest.fixture(scope="module")
def http(serve, models):
    return serve(models).http


def post(http, route, **body):
    return http.post(f"/explorer/{route}", json=body).raise_for_status().json()


def test_every_head_is_inspects(http, models):
    heads = post(http, "inspect", model="odd", text="a cat")["attention"]
    assert len(heads) == 6
    for head in heads:
        expected = models["odd"].inspect("a cat").attention[head["layer"], head["head"]][np.tril_indices(5)]
        np.testing.assert_allclose(np.frombuffer(b64decode(head["weights"]), "<u2") / 65535, expected, atol=1e-5)


@pytest.mark.parametrize("name", ["odd", "modern"])
def test_the_pipeline_adds_up_to_the_model(http, models, name):
    steps = post(http, "inspect", model=name, text="a cat")["pipeline"]
    outside = sum(step["parameters"] for step in steps["before"] + steps["after"])
    total = sum(models[name].checkpoint.array(tensor).size for tensor in models[name].checkpoint.tensors)
    assert outside + 3 * steps["block_parameters"] == total
    shapes = [steps["before"][0]["shape"], steps["block"][1]["shape"], steps["after"][-1]["shape"]]
    assert shapes == [[5, 32], [5, 21], [len(ALPHABET)]]
    assert steps["parallel"] == (name == "modern")


def test_nothing_is_left_for_other_tokens_when_all_are_cut(http):
    for top_k in range(1, 11):  # one minus the bars' sum would sometimes leave a rounding error
        answer = post(http, "next", text="a cat", top_k=top_k)
        assert answer["others"] == {"count": 0, "probability": 0}


def test_a_token_clicked_in_another_vocabulary_is_read_as_text(http, models):
    clicked = [{"id": ALPHABET.index("b"), "bytes": list(b"b")}]
    for name in ("tiny", "reversed"):
        tokens = post(http, "inspect", model=name, text="a", appended=clicked)["tokens"]
        assert [token["id"] for token in tokens] == models[name].encode("ab")


def test_an_empty_prompt_keeps_its_start_when_a_token_is_appended(http):
    tokens = post(http, "inspect", appended=[{"id": 0, "bytes": list(b"a")}])["tokens"]
    assert [token["text"] for token in tokens] == ["<|endoftext|>", "a"]


def test_a_model_without_a_tokenizer_reads_ids(http):
    assert [token["id"] for token in post(http, "inspect", model="ids", text="3 14 15")["tokens"]] == [3, 14, 15]
    assert [len(model["examples"]) for model in http.get("/explorer/models").json()] == [4, 4, 4, 4, 0]


def test_a_continuation_goes_past_the_context(http, tiny):
    text = "The cat sat. " * 6
    lines = http.post("/explorer/continue", json={"text": text, "temperature": 0}).text.split("\n\n")
    assert lines[-2:] == ["data: [DONE]", ""]
    ids = [json.loads(line.removeprefix("data: "))["id"] for line in lines[:-2]]
    assert (
        len(ids) > 1 and [i for i in ids if i not in tiny.tokenizer.eos_ids] == tiny.generate(text, temperature=0).ids
    )


def test_past_the_limit_no_attention_is_sent(http, monkeypatch):
    monkeypatch.setattr("glassgpt.server.explorer.views.MAX_ATTENTION_TOKENS", 4)
    answer = post(http, "inspect", text="a cat")
    assert answer["attention"] == [] and len(answer["tokens"]) == 5


@pytest.mark.parametrize(
    ("route", "body", "status", "message"),
    [
        *((route, {"text": "☃"}, 400, "never seen the character '☃'") for route in DATA_ROUTES),
        *((route, {"model": "../gpt2"}, 404, "not served here") for route in DATA_ROUTES),
        *((route, {"stamp": "earlier"}, 409, "no longer the model") for route in DATA_ROUTES),
        *((route, {"off": [[2, 0]]}, 400, "layer must be") for route in DATA_ROUTES[:-1]),
        ("inspect", {"off": [[0]]}, 400, "off"),
        ("attribution", {"answer": "ab"}, 400, "one token"),
        ("patch", {"text": "a", "source": "ab"}, 400, "as many tokens"),
        ("patch", {"text": "a", "source": "a"}, 400, "the same"),
        ("patch", {"text": "a", "source": "b", "site": "x"}, 400, "site must be"),
        ("patch", {"text": "a", "source": "b", "first_layer": 2}, 400, "first_layer"),
        ("patch", {"text": "a" * 65, "source": "b" * 65}, 400, "longer than the context"),
        ("inspect", {"layer": 2}, 400, "layer must be"),
        ("attention", {"head": -1}, 400, "head must be"),
        ("next", {"temperature": float("nan")}, 400, "temperature"),
        ("continue", {"top_p": 2}, 400, "top_p"),
        ("inspect", {"text": "a" * 200_001}, 400, "200000"),
        ("inspect", {"text": "\ud800"}, 400, "text"),
        ("inspect", {"appended": [{"id": 2**70, "bytes": [255]}]}, 400, "never seen"),
        ("inspect", {"appended": [{"id": 0, "bytes": [256]}]}, 400, "255"),
        ("inspect", {"model": "ids", "text": "999"}, 400, "token id"),
        ("inspect", {"model": "ids", "text": "cat"}, 400, "without a tokenizer"),
    ],
)
def test_bad_requests(http, route, body, status, message):
    response = http.post(f"/explorer/{route}", content=json.dumps(body), headers={"Content-Type": "application/json"})
    assert response.status_code == status and message in response.json()["error"]["message"]


def test_the_stamp_follows_the_weights_and_the_tokenizer(http, start):
    stamps = [model["stamp"] for model in http.get("/explorer/models").json()]
    again = start({"copy": tiny_model(), "retrained": tiny_model(1)}).http.get("/explorer/models").json()
    assert again[0]["stamp"] == stamps[0] and len({*stamps, again[1]["stamp"]}) == len(stamps) + 1


def test_the_key_covers_the_data_and_not_the_page(serve, tiny):
    http = serve({"tiny": tiny}, api_key="sesame").http
    assert {http.post(f"/explorer/{route}", json={}).status_code for route in DATA_ROUTES} == {401}
    assert http.get("/explorer/models").status_code == 401
    assert {http.get(path).status_code for path in ["/", *(f"/static/{name}" for name in FILES)]} == {200}


def test_only_the_pages_own_files_are_served(http):
    assert "default-src 'self'" in http.get("/").headers["content-security-policy"]
    assert http.get("/static/main.js").headers["content-type"] == "text/javascript; charset=utf-8"
    assert {http.get(f"/static/{name}").status_code for name in ("..%2Froutes.py", "%2e%2e", "none.js")} == {404}


def test_the_explorer_needs_no_torch(tiny_folder):
    code = """
import sys
sys.modules["torch"] = None
import glassgpt
from starlette.testclient import TestClient
from glassgpt.server.app import Settings, create_app
app = create_app({"tiny": glassgpt.load(sys.argv[1], device="cpu")}, Settings())
with TestClient(app, base_url="http://127.0.0.1") as http:
    bodies = {route: {"text": "cat"} | ({"source": "dog"} if route == "patch" else {}) for route in sys.argv[2:]}
    print(*(http.post(f"/explorer/{route}", json=body).status_code for route, body in bodies.items()))
"""
    result = subprocess.run([sys.executable, "-c", code, tiny_folder, *DATA_ROUTES], capture_output=True, text=True)
    assert result.stdout == "200 200 200 200 200 200\n", result.stderr


def test_no_script_parses_markup():
    scripts = "".join(file.read_text("utf-8") for name, file in FILES.items() if name.endswith(".js"))
    assert scripts and not re.search(r"innerHTML|outerHTML|insertAdjacentHTML|document\.write", scripts)
