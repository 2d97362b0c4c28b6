"""Free drafts: when the last few tokens have occurred before, guess that what followed will follow again."""

KEY = 3  # tokens that must match
LONGEST = 12  # a match is no more telling beyond this


class Lookup:
    def __init__(self) -> None:
        self._after: dict[tuple[int, ...], int] = {}  # where each run of KEY tokens last ended
        self._indexed = KEY

    def match(self, tokens: list[int]) -> tuple[int, int]:
        """Where the latest earlier occurrence of the text's end stops, and how long it is: (0, 0) if there is none."""
        for end in range(self._indexed, len(tokens)):
            self._after[tuple(tokens[end - KEY : end])] = end
        self._indexed = max(self._indexed, len(tokens))
        end = self._after.get(tuple(tokens[-KEY:]), 0)
        length = 0
        while length < min(end, LONGEST) and tokens[end - 1 - length] == tokens[-1 - length]:
            length += 1
        return end, length


def continuation(tokens: list[int], end: int, count: int) -> list[int]:
    """`count` tokens from `end` on, going round again if the text is in a loop shorter than that."""
    return [tokens[end + i % (len(tokens) - end)] for i in range(count)]
