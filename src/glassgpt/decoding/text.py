"""Turning a stream of tokens' bytes into text that is safe to show."""

import codecs
from collections.abc import Sequence


class TextStream:
    """Releases whole characters only, and holds back whatever may turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str] = ()) -> None:
        self.stops = stops
        self.stopped = False
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def add(self, data: bytes, final: bool = False) -> str:
        text = self._held + self._decoder.decode(data, final)
        if found := [at for stop in self.stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        safe = len(text) if final or not self.stops else self._first_doubt(text)
        self._held = text[safe:]
        return text[:safe]

    def _first_doubt(self, text: str) -> int:
        doubts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self.stops))
        return next(doubts, len(text))
