"""Who is answered, and what a bad body gets. Other hosts appear only in headers; every call goes to loopback."""

import logging
import re

import openai
import pytest

from glassgpt.errors import GlassGPTError
from glassgpt.server.guards import MAX_BODY_BYTES
from glassgpt.server.settings import Settings

JSON = {"Content-Type": "application/json"}


@pytest.fixture(scope="module")
def live(serve, bytewise):
    return serve({"tiny": bytewise}, allow_hosts=["GPT.example"])


@pytest.fixture(scope="module")
def locked(serve, bytewise):
    return serve({"tiny": bytewise}, api_key="sesame")


def refusal(response):
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"} and "\n" not in error["message"]
    return response.status_code, error["message"]


@pytest.mark.parametrize("host", ["localhost", "LocalHost:8000", "127.0.0.1:1", "[::1]:8000", "gpt.example:443"])
def test_its_own_names_are_answered(live, host):
    assert live.http.get("/health", headers={"Host": host}).json() == {"status": "ok"}


@pytest.mark.parametrize(
    "host",
    ["other.example", "localhost.other.example", "127.0.0.1.other.example", "localhost:1@x", "192.0.2.1", "[", ""],
)
def test_other_names_are_refused(live, host):
    status, message = refusal(live.http.get("/health", headers={"Host": host}))
    assert status == 403 and "allowed hosts" in message


def test_only_its_own_pages_may_call(live):
    assert live.http.post("/tokenize", json={"prompt": ""}, headers={"Origin": live.url}).status_code == 200
    for origin in ("http://other.example", "null", "http://127.0.0.1:1", f"{live.url}.other.example"):
        for method in ("POST", "OPTIONS"):
            response = live.http.request(method, "/tokenize", json={"prompt": ""}, headers={"Origin": origin})
            assert refusal(response)[0] == 403 and "access-control-allow-origin" not in response.headers


def test_every_route_but_the_page_and_health_needs_the_key(locked):
    paths = locked.server.app.openapi()["paths"]
    routes = [(method, re.sub("{.*}", "x", path)) for path, methods in paths.items() for method in methods]
    routes += [("GET", "/openapi.json"), ("GET", "/none"), ("GET", "/health/x")]
    answered = {path for method, path in routes if locked.http.request(method, path).status_code != 401}
    assert len(routes) > 10 and {"/health"} <= answered <= {"/health", "/", "/static/x"}
    assert locked.http.request("GET", "/health", json={}).status_code == 401
    assert locked.http.get("/health", headers={"Content-Length": "0"}).status_code == 200  # as some probes send it


def test_the_key_must_match(locked):
    assert locked.openai("sesame").models.list().data[0].id == "tiny"
    for key in ("sesam", "sesame2", "SESAME"):
        with pytest.raises(openai.AuthenticationError):
            locked.openai(key).models.list()
    for header in (b"sesame", b"Basic sesame", b"Bearer", b"Bearer s\xe9same"):
        assert refusal(locked.http.get("/v1/models", headers={"Authorization": header}))[0] == 401


def test_a_large_body_is_refused_before_it_is_read(live):
    with live.connect() as connection:
        connection.sendall(b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9000000\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_the_limit_holds_for_a_body_of_unstated_length(live):
    body = b'{"prompt": "a"}'.ljust(MAX_BODY_BYTES)
    assert live.http.post("/tokenize", content=iter([body]), headers=JSON).status_code == 200
    assert refusal(live.http.post("/tokenize", content=iter([body, b" "]), headers=JSON))[0] == 413


def test_a_body_that_is_not_labelled_json_names_the_header(live):
    status, message = refusal(live.http.post("/v1/completions", data={"prompt": "a"}))
    assert status == 415 and "Content-Type: application/json" in message


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_saved_by_an_editor_reads_the_same(live, bytewise, encoding):
    response = live.http.post("/tokenize", content='{\r\n"prompt": "café"\r\n}\r\n'.encode(encoding), headers=JSON)
    assert response.json()["tokens"] == bytewise.encode("café")


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "JSON object"),
        (b"{", "not JSON"),
        (b"[]", "JSON object"),
        (b"null", "JSON object"),
        (b'{"prompt": "caf\xe9"}', "UTF-8"),
        (rb'{"prompt": "\ud800"}', "valid Unicode"),
        (rb'{"\ud800": 1}', "valid Unicode"),
        (rb'{"logit_bias": {"\ud800": 1}}', "logit_bias"),
        (b'{"temperature": NaN}', "temperature"),
        (b'{"temperature": 1e999}', "temperature"),
        (b'{"temperature": 1%b}' % (b"0" * 400), "temperature"),
        (b'{"max_tokens": 1%b}' % (b"0" * 400), "max_tokens"),
        (b'{"seed": 1%b}' % (b"0" * 5000), "digits"),
        (b'{"prompt": %b}' % (b"[" * 500_000 + b"]" * 500_000), "nested"),
        (b"{%b}" % b",".join(b'"%d": 1' % i for i in range(1000)), "over 100 names"),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_a_bad_body_gets_a_short_400(live, body, words):
    status, message = refusal(live.http.post("/v1/completions", content=body, headers=JSON))
    assert status == 400 and words in message and len(message) < 250


def test_unknown_routes_and_methods_use_the_same_format(live):
    assert refusal(live.http.get("/v1/embeddings"))[0] == 404
    assert refusal(live.http.get("/v1/completions"))[0] == 405


def test_prompts_are_not_logged(live, caplog, capfd):
    caplog.set_level(logging.DEBUG, "glassgpt")
    assert live.complete(prompt="private words").status_code == 200
    assert live.complete(prompt="private words", n=0).status_code == 400
    assert "private" not in caplog.text + "".join(capfd.readouterr()) + live.http.get("/metrics").text


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"host": "0.0.0.0"}, "`api_key`"),
        ({"host": "::"}, "`api_key`"),
        ({"host": "gpt.example"}, "`api_key`"),
        ({"host": ""}, "not a host name"),
        ({"host": "localhost:8000"}, "not a host name"),
        ({"allow_hosts": ["https://gpt.example"]}, "not a host name"),
        ({"allow_hosts": "myhost"}, "list of names"),
        ({"host": None}, "not a host name"),
        ({"api_key": ""}, "API key"),
        ({"api_key": 1234}, "API key"),
        ({"port": 65536}, "port"),
        ({"max_queue": 0}, "max_queue"),
    ],
)
def test_unsafe_or_wrong_settings_are_refused(settings, words):
    with pytest.raises(GlassGPTError, match=words):
        Settings(**settings)


def test_a_public_server_answers_to_addresses_but_not_to_unknown_names():
    settings = Settings(host="0.0.0.0", api_key="sesame")
    assert settings.answers_to("192.0.2.1") and not settings.answers_to("other.example")
    assert "sesame" not in repr(settings) and Settings().host == "127.0.0.1"
