"""schemathesis makes up valid and invalid calls to every route in the OpenAPI description."""

import pytest
import schemathesis
from hypothesis import given, settings
from schemathesis import GenerationMode


@pytest.mark.parametrize("mode", GenerationMode)
def test_no_call_is_a_server_error(start, tuned, monkeypatch, mode):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    live = start({"tuned": tuned})
    schema = schemathesis.openapi.from_dict(live.http.get("/openapi.json").json())

    @settings(max_examples=60)
    @given(schema.as_strategy(generation_mode=mode))
    def call(case):
        assert case.call(base_url=live.url, timeout=300).status_code < 500

    call()
    assert live.metric("glassgpt_requests_total", route="/v1/completions") > 0
