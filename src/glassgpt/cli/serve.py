"""glassgpt serve"""

from typing import Annotated, Any

from typer import Option

import glassgpt
from glassgpt.cli import options, terminal
from glassgpt.errors import require
from glassgpt.server.settings import Settings

_MODEL = "A hub id, a short name, a folder or a .pth or .pt file. Repeat it to serve several.  [default: gpt2]"
_KEY = "Clients must send this key. Needed with any --host but loopback."


def command(
    model: Annotated[list[str] | None, Option("--model", "-m", help=_MODEL)] = None,
    *,
    serving: Annotated[dict[str, Any], options.FlagsOf(Settings)],
    api_key: Annotated[str | None, Option(envvar="GLASSGPT_API_KEY", help=_KEY)] = None,
    allow_host: Annotated[list[str] | None, Option(help="A name that clients call this server by. Repeatable.")] = None,
    loading: options.Loading,
    json: options.Json = False,
) -> None:
    """Serve the OpenAI API and the explorer page.

    Example: glassgpt serve --model HuggingFaceTB/SmolLM2-135M-Instruct --port 8000
    """
    settings = Settings(api_key=api_key, allow_hosts=allow_host or (), **serving)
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
        Server({name: glassgpt.load(name, **loading) for name in names}, settings, announce).run([listener])
