"""A model's shapes, parameters, memory and arithmetic, found without allocating its weights."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from glassgpt.config import ModelConfig
from glassgpt.errors import check_int, require
from glassgpt.summary import rendering
from glassgpt.summary.counts import Costs, Parameters, count_costs, count_parameters
from glassgpt.summary.sizes import find_config, resize
from glassgpt.summary.stages import STAGES, Stage

MAX_BATCH_SIZE = 2**16


@dataclass(frozen=True, repr=False)
class Summary:
    """Prints as tables, in a terminal or a notebook."""

    config: ModelConfig
    batch_size: int
    tokens: int
    stages: dict[str, Stage]
    parameters: Parameters
    costs: Costs

    def __repr__(self) -> str:
        return rendering.as_text(self)

    def _repr_html_(self) -> str:
        return rendering.as_html(self)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def summarize(
    source: Any = "gpt2",
    batch_size: int = 1,
    tokens: int | None = None,
    *,
    heads: int | None = None,
    **changes: Any,
) -> Summary:
    """Describe a model as it reads `batch_size` sequences of `tokens` tokens (by default, a full context).

    source: anything that `glassgpt.load` takes or returns, a config, a dict such as GPT_CONFIG_124M, or a preset:
        "124M", "355M", "774M" or "1558M".
    heads: the number of attention heads, to change it or because the checkpoint does not record it.
    changes: other fields of the config to replace, such as n_layers=6 or tie_weights=True.
    """
    require("torch", "torch", "tracing a model's shapes")
    config = ModelConfig.of(source) if isinstance(source, Mapping | ModelConfig) else find_config(source, heads)
    config = resize(config, changes if heads is None else changes | {"n_heads": heads})
    batch_size = check_int("batch_size", batch_size, 1, MAX_BATCH_SIZE)
    tokens = config.context_length if tokens is None else check_int("tokens", tokens, 1, config.context_length)

    from glassgpt.summary.tracing import trace_shapes

    stages = {name: Stage(STAGES[name], shape) for name, shape in trace_shapes(config, batch_size, tokens).items()}
    costs = count_costs(config, batch_size, tokens)
    return Summary(config, batch_size, tokens, stages, count_parameters(config), costs)
