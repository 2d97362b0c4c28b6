"""A back end for lm-evaluation-harness."""

import math
import random
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import redirect_stdout
from itertools import islice, pairwise, tee
from numbers import Real
from pathlib import Path
from typing import Any, TypeVar

from glassgpt.api import Model
from glassgpt.decoding.sampling import Sampling
from glassgpt.errors import GlassGPTError, check_int, require
from glassgpt.evaluation.estimates import Estimate, Result
from glassgpt.evaluation.questions import move_space
from glassgpt.evaluation.tasks import OnItem
from glassgpt.progress import progress
from glassgpt.results import Stream

require("lm_eval", "lm-eval", "running lm-evaluation-harness")

from lm_eval import simple_evaluate  # noqa: E402
from lm_eval.api.instance import Instance  # noqa: E402
from lm_eval.api.model import LM  # noqa: E402
from lm_eval.models.utils import normalize_gen_kwargs  # noqa: E402
from lm_eval.tasks import TaskManager  # noqa: E402

T = TypeVar("T")
SETTINGS = {"temperature", "top_k", "top_p", "min_p", "repetition_penalty"}


class HarnessModel(LM):
    """Pass `HarnessModel(glassgpt.load(...))` as the model of `lm_eval.simple_evaluate`."""

    def __init__(self, lm: Model) -> None:
        super().__init__()
        self.lm = lm
        self.max_length = lm.context

    def loglikelihood(self, requests: list[Instance], **_: Any) -> list[tuple[float, bool]]:
        # Sorting puts requests with a common context side by side, where it is read once.
        order = sorted(range(len(requests)), key=lambda i: requests[i].args)
        pairs = [requests[i].args for i in order]
        ratings = ((one.logprob, one.greedy) for one in self.lm.rate(self._pair(*pair) for pair in pairs))
        results = dict(zip(order, self._keep("loglikelihood", pairs, ratings), strict=True))
        return [results[i] for i in range(len(requests))]

    def loglikelihood_rolling(self, requests: list[Instance], **_: Any) -> list[float]:
        ahead, texts = tee(self._rolling_pairs(*request.args) for request in requests)
        ratings = self.lm.rate(pair for pairs in ahead for pair in pairs)
        logprobs = (sum((one.logprob for one in islice(ratings, len(pairs))), 0.0) for pairs in texts)
        return list(self._keep("loglikelihood_rolling", [request.args for request in requests], logprobs))

    def generate_until(self, requests: list[Instance], **_: Any) -> list[str]:
        texts = (one.text for one in self.lm.run(self._stream(*request.args) for request in requests))
        return list(self._keep("generate_until", [request.args for request in requests], texts))

    @property
    def _start(self) -> int:
        """The harness starts from the token that a tokenizer's files call its beginning, else its end."""
        tokenizer = self.lm.tokenizer
        named = tokenizer.inner.token_to_id(tokenizer.named.get("bos_token") or tokenizer.named.get("eos_token") or "")
        return tokenizer.start_id if named is None else named

    def _pair(self, context: str, continuation: str) -> tuple[str | list[int], str | list[int]]:
        context, continuation = move_space(context, continuation)
        if context:
            return context, continuation
        ids = self.lm.encode(continuation)
        return [self._start], ids[1:] if ids[:1] == [self._start] else ids

    def _rolling_pairs(self, text: str) -> list[tuple[list[int], list[int]]]:
        """Windows that do not overlap. Unlike `Model.score`, the harness reaches back to fill the last."""
        ids = [self._start, *self.lm.encode(text)]
        kept = ids[: self.lm.tokenizer.kept(ids)]
        step = self.max_length - len(kept)
        edges = [1, *range(1 + self.max_length, len(ids), step), len(ids)]
        return [
            (kept + ids[max(len(kept), stop - step - 1) : start], ids[start:stop])
            for start, stop in pairwise(edges)
            if start < stop
        ]

    def _stream(self, context: str, arguments: dict[str, Any]) -> Stream:
        settings = dict(normalize_gen_kwargs(arguments))
        max_tokens, stops = settings.pop("max_gen_toks"), [stop for stop in settings.pop("until") if stop]
        settings.setdefault("temperature", 1.0 if settings.pop("do_sample") else 0.0)
        if settings.pop("num_beams", 1) != 1:
            raise GlassGPTError("this task asks for beam search, which glassgpt lacks; set num_beams to 1")
        ids = self.lm.tokenizer.begin(self.lm.encode(context))
        if max_tokens < self.max_length:  # as the harness's other back ends do, leave room for the answer
            ids = self.lm.tokenizer.fit(ids, self.max_length - max_tokens)
        if "max_length" in settings:  # of prompt and answer together
            max_tokens = max(0, settings.pop("max_length") - len(ids))
        if unknown := settings.keys() - SETTINGS:
            raise GlassGPTError(f"this task sets {', '.join(sorted(unknown))}, which glassgpt lacks; remove it")
        return self.lm.prepare(ids, Sampling(max_tokens, stop=stops, seed=random.getrandbits(63), **settings))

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

    def run(self, lm: Model, on_item: OnItem | None = None) -> Result:
        options = {"num_fewshot": self.shots, "limit": self.limit, "task_manager": self.manager}
        try:
            with redirect_stdout(sys.stderr):  # it prints as it works
                report = simple_evaluate(HarnessModel(lm), tasks=self.tasks, log_samples=bool(on_item), **options)
        except ValueError as error:  # how it refuses a task, such as one that would run generated code
            raise GlassGPTError(f"lm-evaluation-harness: {error}") from error
        if on_item:
            for row in _item_rows(report["samples"]):
                on_item(None, row)
        metrics = {}
        for task, values in report["results"].items():
            for key, value in values.items():
                metric, comma, answer_filter = key.partition(",")
                if comma and not metric.endswith("_stderr") and isinstance(value, Real):
                    stderr = values.get(f"{metric}_stderr,{answer_filter}")  # "N/A" where it has none
                    estimate = Estimate(float(value), float(stderr) if isinstance(stderr, Real) else math.nan)
                    metrics[f"{task}/{key.removesuffix(',none')}"] = estimate
        return Result({f"{task}/items": count["effective"] for task, count in report["n-samples"].items()}, metrics)


def _item_rows(samples: dict[str, list[dict[str, Any]]]) -> Iterator[dict[str, Any]]:
    """Tasks have different metrics, so those share one column."""
    for task, items in samples.items():
        for item in items:
            found = {"responses": item["filtered_resps"], "metrics": {name: item[name] for name in item["metrics"]}}
            yield {"task": task, "doc_id": item["doc_id"], "filter": item["filter"], "target": item["target"], **found}
