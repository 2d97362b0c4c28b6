"""A back end for lm-evaluation-harness."""

import math
import random
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import redirect_stdout
from numbers import Real
from pathlib import Path
from typing import Any, TypeVar

from glassgpt.api import Generation, Model
from glassgpt.decoding.request import Request
from glassgpt.decoding.sampling import Sampling
from glassgpt.errors import GlassGPTError, check_int, require
from glassgpt.evaluation.estimates import Estimate, Result
from glassgpt.progress import progress
from glassgpt.scoring.scorer import Window

require("lm_eval", "lm-eval", "running lm-evaluation-harness")

from lm_eval import simple_evaluate  # noqa: E402
from lm_eval.api.instance import Instance  # noqa: E402
from lm_eval.api.model import TemplateLM  # noqa: E402
from lm_eval.models.utils import normalize_gen_kwargs  # noqa: E402
from lm_eval.tasks import TaskManager  # noqa: E402

T = TypeVar("T")
SETTINGS = {"temperature", "top_k", "top_p", "min_p", "repetition_penalty"}


class HarnessModel(TemplateLM):
    """Pass `HarnessModel(glassgpt.load(...))` as the model of `lm_eval.simple_evaluate`."""

    def __init__(self, lm: Model) -> None:
        super().__init__()
        self.lm = lm
        self.max_length = lm.config.context_length

    @property
    def eot_token_id(self) -> int:
        return self.lm.tokenizer.start_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return self.lm.encode(string)

    def _loglikelihood_tokens(
        self, requests: list[tuple[tuple[str, str], list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        # Sorting puts requests with a common context side by side, where it is read once.
        order = sorted(range(len(requests)), key=lambda i: requests[i][1])
        ratings = ((one.logprob, one.greedy) for one in self.lm.scorer.continuations(requests[i][1:] for i in order))
        results = dict(zip(order, self._keep("loglikelihood", [requests[i][0] for i in order], ratings), strict=True))
        return [results[i] for i in range(len(requests))]

    def loglikelihood_rolling(self, requests: list[Instance], **_: Any) -> list[float]:
        windows = (window for request in requests for window in self._rolling_windows(*request.args))
        logprobs = (rating.logprob for rating in self.lm.scorer.rate(windows))
        return list(self._keep("loglikelihood_rolling", [request.args for request in requests], logprobs))

    def generate_until(self, requests: list[Instance], **_: Any) -> list[str]:
        finished = self.lm.scheduler.run(self._request(*request.args) for request in requests)
        texts = (Generation.of(request).text for request in finished)
        return list(self._keep("generate_until", [request.args for request in requests], texts))

    def _rolling_windows(self, text: str) -> list[Window]:
        """The harness differs from `Model.score` in one thing: it reaches back to fill the last window."""
        ids = [self.eot_token_id, *self.lm.encode(text)]
        *windows, last = self.lm.scorer.windows([ids], stride=self.max_length)
        filled = ids[-self.max_length - 1 :]
        return [*windows, Window(filled, len(filled) - len(last.targets), True)]

    def _request(self, context: str, arguments: dict[str, Any]) -> Request:
        settings = dict(normalize_gen_kwargs(arguments))
        max_tokens, stops = settings.pop("max_gen_toks"), [stop for stop in settings.pop("until") if stop]
        settings.setdefault("temperature", 1.0 if settings.pop("do_sample") else 0.0)
        if settings.pop("num_beams", 1) != 1:
            raise GlassGPTError("this task asks for beam search, which glassgpt lacks; set num_beams to 1")
        ids = self.lm.encode(context)
        if max_tokens < self.max_length:  # as the harness's other back ends do, leave room for the answer
            ids = ids[max_tokens - self.max_length :]
        if "max_length" in settings:  # of prompt and answer together
            max_tokens = max(0, settings.pop("max_length") - len(ids))
        if unknown := settings.keys() - SETTINGS:
            raise GlassGPTError(f"this task sets {', '.join(sorted(unknown))}, which glassgpt lacks; remove it")
        return self.lm.request(ids, Sampling(max_tokens, stop=stops, seed=random.getrandbits(63), **settings))

    def _keep(self, kind: str, keys: list[Any], results: Iterable[T]) -> Iterator[T]:
        """Hand each result to the harness's cache as it comes, so that an interrupted run can go on."""
        with progress(kind, len(keys)) as advance:
            for key, result in zip(keys, results, strict=True):
                self.cache_hook.add_partial(kind, key, result)
                advance(1)
                yield result


class Harness:
    """Some of the harness's tasks, checked once and then run on any number of models."""

    def __init__(
        self, tasks: Sequence[str], include_path: str | None = None, shots: int | None = None, limit: int | None = None
    ) -> None:
        self.shots = None if shots is None else check_int("num_fewshot", shots, 0)
        self.limit = None if limit is None else check_int("limit", limit, 1)
        self.tasks, self.manager = list(tasks), TaskManager(include_path=include_path)
        for name in tasks:
            if name not in self.manager.all_tasks and not (name.endswith(".yaml") and Path(name).is_file()):
                raise GlassGPTError(f"{name!r} is neither a task nor a .yaml file; `lm-eval ls tasks` lists the tasks")

    def run(self, lm: Model) -> Result:
        options = {"num_fewshot": self.shots, "limit": self.limit, "task_manager": self.manager, "log_samples": False}
        try:
            with redirect_stdout(sys.stderr):  # it prints as it works
                report = simple_evaluate(HarnessModel(lm), tasks=self.tasks, **options)
        except ValueError as error:  # how it refuses a task, such as one that would run generated code
            raise GlassGPTError(f"lm-evaluation-harness: {error}") from error
        metrics = {}
        for task, values in report["results"].items():
            for key, value in values.items():
                metric, comma, answer_filter = key.partition(",")
                if comma and not metric.endswith("_stderr") and isinstance(value, Real):
                    stderr = values.get(f"{metric}_stderr,{answer_filter}")  # "N/A" where it has none
                    estimate = Estimate(float(value), float(stderr) if isinstance(stderr, Real) else math.nan)
                    metrics[f"{task}/{key.removesuffix(',none')}"] = estimate
        return Result({f"{task}/items": count["effective"] for task, count in report["n-samples"].items()}, metrics)
