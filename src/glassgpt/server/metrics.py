"""What /metrics reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()  # not the global one, so that a process can hold two apps
        ProcessCollector(registry=registry)
        model = ["model"]
        self.requests = Counter("glassgpt_requests", "HTTP requests ended.", ["route", "status"], registry=registry)
        self.prompt_tokens = Counter("glassgpt_prompt_tokens", "Prompt tokens begun.", model, registry=registry)
        self.generated_tokens = Counter("glassgpt_generated_tokens", "Tokens written.", model, registry=registry)
        self.slots = Gauge("glassgpt_slots", "Sequences that can run at once.", model, registry=registry)
        self.running = Gauge("glassgpt_running", "Sequences that hold a slot.", model, registry=registry)
        self.waiting = Gauge("glassgpt_waiting", "Sequences and explorer calls in the queue.", model, registry=registry)
        self.first_token = Histogram(
            "glassgpt_first_token_seconds",
            "From queueing to the first token.",
            model,
            buckets=_SECONDS,
            registry=registry,
        )
        self.duration = Histogram(
            "glassgpt_request_seconds", "From queueing to the last token.", model, buckets=_SECONDS, registry=registry
        )
