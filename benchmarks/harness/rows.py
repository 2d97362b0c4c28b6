"""What is timed, and the target for each: how many times the speed of which peer."""

from dataclasses import dataclass

from harness.engines import ANY, DEFAULT, FAITHFUL, GREEDY, PLAIN, UNFILTERED, Sampling, windows


@dataclass(frozen=True)
class Task:
    """How many tokens some work is worth, and the work: the name of an engine's method, then its arguments."""

    tokens: float
    call: tuple


@dataclass(frozen=True)
class Row:
    title: str
    exact: float
    int8: float

    turns = 1  # in each round

    @property
    def family(self):
        """Rows of a family rank the peers alike, so they share one heat."""
        return self

    def target(self, engine):
        return (self.exact, FAITHFUL) if engine == "exact" else (self.int8, ANY)

    def task(self, corpus, heat):
        """New work. A heat's is shorter, but has the same share of prompt."""
        raise NotImplementedError


@dataclass(frozen=True)
class Decode(Row):
    sampling: Sampling
    family = "decode"
    turns = 2  # the speed of drafting varies from prompt to prompt

    def task(self, corpus, heat):
        prompt, count = (4, 32) if heat else (16, 128)
        return Task(count, ("generate", [corpus.passage(prompt)], count, self.sampling))


@dataclass(frozen=True)
class LateDecode(Row):
    sampling: Sampling
    family = "late"

    def task(self, corpus, heat):
        count = 12 if heat else 100
        return Task(count, ("generate_late", corpus.passage(900), count, self.sampling))


class Batch(Row):
    def task(self, corpus, heat):
        prompt, count = (3, 12) if heat else (16, 64)
        return Task(16 * count, ("generate", [corpus.passage(prompt) for _ in range(16)], count, DEFAULT))


class Prefill(Row):
    turns = 2

    def task(self, corpus, heat):
        return Task(512, ("generate", [corpus.passage(512)], 1, GREEDY))


class Score(Row):
    def task(self, corpus, heat):
        ids = corpus.passage(1024 if heat else 2048)
        return Task(sum(len(tokens) for tokens, _ in windows(ids)), ("score", ids))


class Sentences(Row):
    BATCH = 32

    def target(self, engine):
        return super().target(engine)[0], PLAIN

    def tasks(self, corpus, count):
        """Ours, the peer's, and the share of padding in the peer's batches.

        The peer runs one batch, of the middle width. Its time goes by padded size, so that batch is worth its padded
        tokens times the share of real tokens in all the batches.
        """
        sentences = corpus.sentences(count)
        lengths = {sentence: len(corpus.tokenizer.encode(sentence)) - 1 for sentence in sentences}

        def padded(batch):
            return len(batch) * max(lengths[sentence] for sentence in batch)

        batches = sorted((sentences[at : at + self.BATCH] for at in range(0, count, self.BATCH)), key=padded)
        real, middle = sum(lengths.values()), batches[len(batches) // 2]
        share = real / sum(map(padded, batches))
        ours = Task(real, ("score_sentences", sentences))
        return ours, Task(padded(middle) * share, ("score_sentences", middle)), 1 - share


ROWS = {
    "decode": Decode("decode, default sampling", 2, 2, DEFAULT),
    "decode-greedy": Decode("decode, greedy", 2, 2, GREEDY),
    "decode-unfiltered": Decode("decode, unfiltered", 2, 2, UNFILTERED),
    "late": LateDecode("at 900, default sampling", 2, 2, DEFAULT),
    "late-greedy": LateDecode("at 900, greedy", 2, 2, GREEDY),
    "late-unfiltered": LateDecode("at 900, unfiltered", 2, 2, UNFILTERED),
    "batch": Batch("16 at once", 1.5, 4),
    "prefill": Prefill("prefill 512", 1.4, 2),
    "score": Score("score a long text", 1.6, 2.5),
    "sentences": Sentences("score sentences", 2, 6),
}
