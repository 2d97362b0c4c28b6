"""What /metrics reports."""

from collections.abc import Callable, Iterator
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from glassgpt.api import Model

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()  # not the global one, so that a process can hold two apps
        ProcessCollector(registry=registry)
        registry.register(self)
        self._models: dict[str, tuple[Model, Callable[[], int]]] = {}
        model = ["model"]
        self.requests = Counter("glassgpt_requests", "HTTP requests ended.", ["route", "status"], registry=registry)
        self.prompt_tokens = Counter("glassgpt_prompt_tokens", "Prompt tokens begun.", model, registry=registry)
        self.generated_tokens = Counter("glassgpt_generated_tokens", "Tokens written.", model, registry=registry)
        self.reserved = Gauge("glassgpt_response_bytes", "Memory set aside for open responses.", registry=registry)
        seconds = partial(Histogram, labelnames=model, buckets=_SECONDS, registry=registry)
        self.first_token = seconds("glassgpt_first_token_seconds", "From queueing to the first token.")
        self.duration = seconds("glassgpt_request_seconds", "From queueing to the last token.")

    def watch(self, name: str, model: Model, waiting: Callable[[], int]) -> None:
        self._models[name] = model, waiting

    def collect(self) -> Iterator[Metric]:
        """The figures that the models keep themselves."""
        model = ["model"]
        families: list[GaugeMetricFamily | CounterMetricFamily] = [
            GaugeMetricFamily("glassgpt_slots", "Sequences that can run at once.", labels=model),
            GaugeMetricFamily("glassgpt_running", "Sequences that hold a slot.", labels=model),
            GaugeMetricFamily("glassgpt_waiting", "Sequences and explorer calls in the queue.", labels=model),
            CounterMetricFamily("glassgpt_drafts", "Tokens guessed by speculative decoding.", labels=model),
            CounterMetricFamily("glassgpt_drafts_kept", "Guesses that were right.", labels=model),
            GaugeMetricFamily("glassgpt_drafts_kept_ratio", "Their share since the start.", labels=model),
        ]
        for name, (lm, waiting) in self._models.items():
            now = lm.activity
            share = now.drafts_kept / now.drafted if now.drafted else float("nan")
            values = now.capacity, now.running, waiting(), now.drafted, now.drafts_kept, share
            for family, value in zip(families, values, strict=True):
                family.add_metric([name], value)
        yield from families
