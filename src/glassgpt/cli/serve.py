"""glassgpt serve"""

from typing import Annotated, Any

from typer import Option

import glassgpt
from glassgpt.cli import options, terminal
from glassgpt.server.settings import Settings, require_server

_MODEL = "A hub id, a short name, a folder or a .pth or .pt file. Repeat it to serve several.  [default: gpt2]"
_KEY = "The key that clients must send. It is required if other machines can reach --host."


def command(
    model: Annotated[list[str] | None, Option("--model", "-m", help=_MODEL)] = None,
    *,
    serving: Annotated[dict[str, Any], options.FlagsOf(Settings)],
    api_key: Annotated[str | None, Option(envvar="GLASSGPT_API_KEY", help=_KEY)] = None,
    allow_host: Annotated[list[str] | None, Option(help="Also answer to this host name. May be repeated.")] = None,
    loading: options.Loading,
    json: options.Json = False,
) -> None:
    """Serve the OpenAI API and the explorer page.

    Example: glassgpt serve --model HuggingFaceTB/SmolLM2-135M-Instruct --port 8000
    """
    settings = Settings(api_key=api_key, allow_hosts=allow_host or (), **serving)
    require_server("glassgpt serve")
    from glassgpt.server.serving import Server, listen

    names = list(dict.fromkeys(model or [options.DEFAULT_MODEL]))

    def announce(url: str) -> None:
        if json:
            terminal.write_json({"url": url, "models": names})
        else:
            terminal.write(f"Serving {', '.join(names)}. The explorer is at {url}/ and the API at {url}/v1\n")

    with listen(settings) as listener:
        Server({name: glassgpt.load(name, **loading) for name in names}, settings, announce).run([listener])
