"""glassgpt serve"""

import signal
from typing import Annotated

from typer import Option

import glassgpt
from glassgpt.cli import options, terminal
from glassgpt.errors import require
from glassgpt.server.settings import KEY_VARIABLE, Settings

_MODEL = "A hub id, a short name, a folder or a .pth or .pt file. Repeat it to serve several.  [default: gpt2]"
_KEY = "Clients must send this key. Needed with any --host but loopback."


def command(
    model: Annotated[list[str] | None, Option("--model", "-m", help=_MODEL)] = None,
    host: Annotated[str, Option(help="The address to listen on.")] = Settings.host,
    port: Annotated[int, Option(help="0 takes any free port.")] = Settings.port,
    api_key: Annotated[str | None, Option(envvar=KEY_VARIABLE, help=_KEY)] = None,
    allow_host: Annotated[list[str] | None, Option(help="A name that clients call this server by. Repeatable.")] = None,
    max_queue: Annotated[int, Option(help="Answer 429 while this many sequences wait.")] = Settings.max_queue,
    drain_seconds: Annotated[float, Option(help="How long requests may go on after SIGTERM.")] = Settings.drain_seconds,
    precision: options.Precision = "exact",
    device: options.Device = "auto",
    threads: options.Threads = None,
    tokenizer: options.Tokenizer = None,
    heads: options.Heads = None,
    json: options.Json = False,
) -> None:
    """Serve the OpenAI completions API and the explorer page.

    Example: glassgpt serve --model gpt2 --port 8000
    """
    settings = Settings(host, port, api_key, allow_host or (), max_queue, drain_seconds=drain_seconds)
    for module in ("fastapi", "uvicorn", "prometheus_client"):
        require(module, "serve", "glassgpt serve")
    from glassgpt.server.serving import Server, listen

    names = list(dict.fromkeys(model or [options.DEFAULT_MODEL]))

    def announce(url: str) -> None:
        if json:
            terminal.write_json({"url": url, "models": names})
        else:
            terminal.write(f"Serving {', '.join(names)}. The explorer is at {url}/ and the API at {url}/v1\n")

    with listen(settings) as listener:
        models = {
            name: glassgpt.load(name, precision, device, threads, tokenizer=tokenizer, heads=heads) for name in names
        }
        server = Server(models, settings, announce)
        signal.signal(signal.SIGTERM, server.handle_exit)  # uvicorn raises it again after draining; exit with 0
        server.run([listener])
