"""The explorer for models in memory, served beside a notebook or a prompt without blocking it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from glassgpt import display
from glassgpt.server.settings import Settings, require_server

if TYPE_CHECKING:
    from glassgpt.api import Model


class Explorer:
    """A running server, which only this machine can reach. It ends with `stop`, a `with` block, or the process."""

    def __init__(self, models: Mapping[str, "Model"], port: int) -> None:
        require_server("the explorer")
        from glassgpt.server.serving import Server

        self._server = Server(models, Settings(port=port))
        self._server.start()
        self.url = f"{self._server.url}/"

    def stop(self) -> None:
        self._server.stop()

    def __enter__(self) -> "Explorer":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"Explorer({self.url})"

    def _repr_html_(self) -> str:
        return display.page(self.url)


def explore(models: Mapping[str, "Model"], port: int = 0) -> Explorer:
    """Open the explorer on a dict of names and loaded models, to compare them. Port 0 is any free one."""
    return Explorer(models, port)
