import json
import os
import signal
import socket
import subprocess
import sys

import httpx
import pytest

# As in an install without the torch extra.
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from glassgpt.cli import main; main()"


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM")
def test_it_serves_with_a_key_from_the_environment_and_drains_on_sigterm(tiny_folder):
    command = [sys.executable, "-c", WITHOUT_TORCH, "serve", "-m", tiny_folder, "--port=0", "--device=cpu", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | {"GLASSGPT_API_KEY": "sesame"}, **pipes) as process:
        try:
            ready = json.loads(process.stdout.readline())
            assert ready["url"].startswith("http://127.0.0.1:") and ready["models"] == [tiny_folder]
            with httpx.Client(base_url=ready["url"], timeout=300, trust_env=False) as http:
                assert http.get("/v1/models").status_code == 401
                body = {"prompt": ["a"] * 200, "max_tokens": 60, "ignore_eos": True, "stream": True}
                with http.stream("POST", "/v1/completions", json=body, headers={"Authorization": "Bearer sesame"}) as r:
                    process.send_signal(signal.SIGTERM)
                    text = r.read().decode()
            assert text.count('"finish_reason":"length"') == 200 and text.endswith("data: [DONE]\n\n")
            assert process.communicate() == ("", "") and process.returncode == 0
        finally:
            process.kill()


def test_a_busy_port_is_reported_before_the_model_is_looked_for(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = cli("serve", "--model", "./missing", "--port", taken.getsockname()[1])
    assert result.status == 1 and "choose another --host or --port" in result.err and result.err.count("\n") == 1


def test_a_missing_extra_gives_the_install_command(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "pip install '.[serve]'" in cli("serve", "--model", "./missing", "--port", 0).err
