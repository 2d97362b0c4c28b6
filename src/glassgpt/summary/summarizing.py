"""`glassgpt.summarize`, and the tables of its result."""

from dataclasses import asdict, dataclass
from typing import Any

from rich.filesize import decimal

from glassgpt.config import ModelConfig
from glassgpt.errors import GlassGPTError, check_int
from glassgpt.summary.counts import Costs, Count, Parameters, count_costs, count_module, count_parameters
from glassgpt.summary.rendering import Table, as_html, as_text
from glassgpt.summary.sizes import OwnModule, find_model, resize
from glassgpt.summary.stages import AXES, Stage, axis_sizes, find_stages, product

MAX_BATCH_SIZE = 2**16


@dataclass(frozen=True, repr=False)
class Summary:
    """Prints as tables, in a terminal or a notebook. A module that no config describes has its parameters only."""

    config: ModelConfig | None
    batch_size: int
    tokens: int
    stages: dict[str, Stage]
    parameters: Parameters
    costs: Costs | None
    difference: str | None = None  # what sets such a module apart

    def __repr__(self) -> str:
        return as_text(self._tables(), self._note())

    def _repr_html_(self) -> str:
        return as_html(self._tables(), self._note())

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def _note(self) -> str | None:
        return self.difference and f"Only parameters are counted, because {self.difference}."

    def _tables(self) -> list[Table]:
        if self.config is None or self.costs is None:
            return parameter_tables(self.parameters)
        sizes = axis_sizes(self.config, self.batch_size, self.tokens)
        used = {axis for stage in self.stages.values() for axis in stage.axes.split()}
        axes = [(meaning, axis, f"{sizes[axis]:,}") for axis, meaning in AXES.items() if axis in used]
        stages = [(name, stage.axes, product(stage.shape)) for name, stage in self.stages.items()]
        return [
            Table([("Size", "Axis", "Value"), *axes], "<<>"),
            Table([("Stage", "Axes", "Shape"), *stages], "<<>"),
            *parameter_tables(self.parameters),
            *cost_tables(self.costs, self.tokens),
        ]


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
    batch_size = check_int("batch_size", batch_size, 1, MAX_BATCH_SIZE)
    model = find_model(source, heads)
    if heads is not None:
        changes["n_heads"] = heads
    if isinstance(model, OwnModule):
        if changes:
            raise GlassGPTError(f"only a model that a config describes can be resized, and {model.difference}")
        return Summary(None, batch_size, tokens or 0, {}, count_module(model.module), None, model.difference)
    config = resize(model, changes)
    tokens = config.context_length if tokens is None else check_int("tokens", tokens, 1, config.context_length)
    stages, costs = find_stages(config, batch_size, tokens), count_costs(config, batch_size, tokens)
    return Summary(config, batch_size, tokens, stages, count_parameters(config), costs)


def parameter_tables(parameters: Parameters) -> list[Table]:
    def shares(parts: dict[str, Count], whole: int) -> list[tuple[str, ...]]:
        return [(*_row(name, part), f"{part.count / max(1, whole):.1%}") for name, part in parts.items()]

    headings, tables = ("Arithmetic", "Count", "Share"), []
    if one_block := sum(part.count for part in parameters.block.values()):
        block = [*shares(parameters.block, one_block), ("one block", "", f"{one_block:,}", "")]
        tables.append(Table([("Parameters of a block", *headings), *block], "<<>>"))
    names = {parameters.tied: "total, tied head", parameters.untied: "total, untied head"}
    totals = [(names[parameters.total] if len(names) > 1 else "total", "this model", f"{parameters.total:,}", "")]
    totals += [(name, "for comparison", f"{count:,}", "") for count, name in names.items() if count != parameters.total]
    model = shares(parameters.components, parameters.total)
    return [*tables, Table([("Parameters of the model", *headings), *model, *totals], "<<>>")]


def cost_tables(costs: Costs, tokens: int) -> list[Table]:
    stored = {"weights": costs.weight_bytes, "key-value cache": costs.cache_bytes}
    memory = [(name, part.arithmetic, decimal(part.count)) for name, part in stored.items()]
    flops = [
        _row("blocks' matrices + head", costs.matrix_flops),
        _row(f"attention at token {tokens:,}", costs.attention_flops),
        ("total", "", f"{costs.matrix_flops.count + costs.attention_flops.count:,}"),
    ]
    return [
        Table([("Memory in float32", "Arithmetic", "Size"), *memory], "<<>"),
        Table([("FLOPs per token", "Arithmetic", "Count"), *flops], "<<>"),
    ]


def _row(name: str, part: Count) -> tuple[str, ...]:
    return name, part.arithmetic, f"{part.count:,}"
