"""What is timed. Every engine gets the same work."""

from dataclasses import dataclass

from harness.engines import DEFAULT, GREEDY, PENALTY, TOP_P, UNFILTERED, WINDOW, Sampling


@dataclass(frozen=True)
class Task:
    """How many tokens some work is worth, and the work: the name of an engine's method, then its arguments."""

    tokens: float
    call: tuple


@dataclass(frozen=True, kw_only=True)
class Row:
    title: str
    follows: str | None = None  # a row so like it that a peer far behind there need not run this one's heat
    context = WINDOW  # that the model must have

    def task(self, corpus, heat):
        """New work. A heat's is shorter, but has the same share of prompt."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Decode(Row):
    sampling: Sampling

    def task(self, corpus, heat):
        prompt, count = (2, 16) if heat else (16, 128)
        return Task(count, ("generate", [corpus.passage(prompt)], count, self.sampling))


@dataclass(frozen=True, kw_only=True)
class LateDecode(Row):
    position: int
    shared: int = 0  # first tokens that are the same in every round, as reading them is slow and is not timed

    @property
    def context(self):
        return self.position + 101

    def task(self, corpus, heat):
        count = 12 if heat else 100
        prompt = corpus.opening(self.shared) + corpus.passage(self.position - self.shared)
        return Task(count, ("generate_late", prompt, count, DEFAULT))


class Batch(Row):
    def task(self, corpus, heat):
        prompt, count = (2, 8) if heat else (16, 64)
        return Task(16 * count, ("generate", [corpus.passage(prompt) for _ in range(16)], count, DEFAULT))


class Prefill(Row):
    def task(self, corpus, heat):
        return Task(512, ("generate", [corpus.passage(512)], 1, GREEDY))


class Score(Row):
    """One full window, with every position scored: no peer can then be made to score more than glassgpt does."""

    def task(self, corpus, heat):
        return Task(WINDOW - 1, ("score", corpus.passage(WINDOW)))


class Sentences(Row):
    def task(self, corpus, heat):
        sentences = corpus.sentences(4 if heat else 256)
        return Task(sum(len(corpus.tokenizer.encode(text)) - 1 for text in sentences), ("score_sentences", sentences))


ROWS = {
    "decode": Decode(title="decode, default sampling", sampling=DEFAULT),
    "unfiltered": Decode(title="decode, unfiltered", follows="decode", sampling=UNFILTERED),
    "top-p": Decode(title="decode, top-p", follows="decode", sampling=TOP_P),
    "penalty": Decode(title="decode, with a penalty", follows="decode", sampling=PENALTY),
    "at-900": LateDecode(title="decode at 900", follows="decode", position=900),
    "at-4000": LateDecode(title="decode at 4,000", follows="at-900", position=4000, shared=3872),
    "batch": Batch(title="16 at once"),
    "prefill": Prefill(title="prefill 512"),
    "score": Score(title="score a long text", follows="prefill"),
    "sentences": Sentences(title="score sentences"),
}
