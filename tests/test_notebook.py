"""In a real Jupyter kernel, whose event loop is already running."""

import re
import sys
from urllib.error import URLError
from urllib.request import ProxyHandler, build_opener

import pytest
from jupyter_client.manager import KernelManager

fetch = build_opener(ProxyHandler({})).open


@pytest.fixture(scope="module")
def cell(tiny_folder):
    """Runs a cell, and returns what it displays, by media type."""
    manager = KernelManager()
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel()
    client = manager.client()
    client.start_channels()

    def run(code):
        messages = []
        reply = client.execute_interactive(code, output_hook=messages.append, timeout=600)["content"]
        assert reply["status"] == "ok", reply
        assert [message["content"] for message in messages if message["msg_type"] in ("stream", "error")] == []
        return next((message["content"]["data"] for message in messages if "data" in message["content"]), {})

    try:
        client.wait_for_ready(600)
        run(f"import glassgpt; lm = glassgpt.load({tiny_folder!r})")
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.parametrize(
    "call",
    [
        "predict('Hello')",
        "predict('Hello', choices=['a', ' you'])",
        "score('Hello <|endoftext|> you')",
        "inspect('Hello')",
        "inspect('Hello').attribution('a')",
        "patch('Hello', 'Jello', 'a', minus='b')",
        "patch('Hello', 'Jello', 'a', site='heads')",
    ],
)
def test_results_display_as_html(cell, tiny, call):
    html = cell(f"lm.{call}")["text/html"]
    assert html == eval(f"tiny.{call}")._repr_html_()
    assert "background:rgb" in html
    assert "<|" not in html


def test_explore_serves_while_other_cells_run(cell, tiny):
    url = re.search('<iframe src="(.*?)"', cell("explorer = lm.explore(); explorer")["text/html"])[1]
    assert url.startswith("http://127.0.0.1:")
    assert cell("lm.generate('Hi', seed=1).ids == " + repr(tiny.generate("Hi", seed=1).ids))["text/plain"] == "True"
    with fetch(url) as page, fetch(url + "v1/models") as models:
        assert b"<html" in page.read()
        assert b'"model"' in models.read()
    cell("explorer.stop()")
    with pytest.raises(URLError):
        fetch(url)
    assert cell("len(lm.generate('Hi', 3, ignore_eos=True).ids)")["text/plain"] == "3"
