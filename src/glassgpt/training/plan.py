"""Choosing every setting that the user left open, from the corpus, the budget and the device."""

import math
from dataclasses import asdict, dataclass, replace

import numpy as np
import torch

from glassgpt.config import ModelConfig
from glassgpt.errors import GlassGPTError
from glassgpt.summary.counts import count_costs
from glassgpt.training.batches import Dataset, Windows
from glassgpt.training.settings import FIXED, KEPT, SIZES, Size, TrainSettings, marked
from glassgpt.training.tokens import Tokens
from glassgpt.training.world import World

DEFAULT_MINUTES = 5.0
DEFAULT_EPOCHS = 20.0
FINE_TUNING_MINUTES = 15.0
FINE_TUNING_EPOCHS = 2.0
FINE_TUNING_CONTEXT = 1024  # longer rows of plain text cost more than they teach
LORA_RANK = 16
MOST_WEIGHTS = 10**10
COSTLY_FLOPS = 1e11  # about a second on a CPU
DECAY_SHARE = 0.9  # the learning rate falls to zero over this much of the budget


@dataclass(frozen=True)
class Plan:
    context: int
    lora_rank: int | None
    steps: int | None  # from --steps and --epochs
    seconds: float | None
    batch_size: int
    optimizer: str
    learning_rate: float
    momentum: float
    weight_decay: float
    dropout: float | None  # None leaves a user's module its own
    clip: float
    seed: int
    warmup: int
    precision: str
    compile: bool
    replay: bool  # whether steps are all alike, so that a CUDA graph of one serves for the rest
    micro_batch: int | None  # rows in a forward pass; None for as many as fit in pass_tokens
    pass_tokens: int
    probe_tokens: int  # how much held-out text is read at intervals
    probe_gap: int  # the fewest tokens to train on between two such readings, epochs aside

    def shares(self, step: int, seconds: float) -> tuple[float, float]:
        """How much of the steps, and of the time, is spent."""
        return step / (self.steps or math.inf), seconds / (self.seconds or math.inf)

    def rate_share(self, step: int, seconds: float) -> float:
        """The learning rate as a share of its peak: a short rise, a plateau, and a long fall."""
        left = 1 - max(self.shares(step, seconds))
        return min(1, (step + 1) / self.warmup) * min(1, left / DECAY_SHARE)

    def pinned(self, settings: TrainSettings) -> TrainSettings:
        """The settings with the choices that shape the learning filled in, so that a resumed run keeps them."""
        choices = {name: value for name, value in asdict(self).items() if name in marked(FIXED, KEPT)}
        return replace(settings, lora=bool(self.lora_rank), **choices)


def with_budget(settings: TrainSettings, tuning: bool) -> TrainSettings:
    if settings.steps or settings.epochs or settings.minutes:
        return settings
    if tuning:
        return replace(settings, epochs=FINE_TUNING_EPOCHS, minutes=FINE_TUNING_MINUTES)
    return replace(settings, epochs=DEFAULT_EPOCHS, minutes=DEFAULT_MINUTES)


def choose_model(
    settings: TrainSettings, vocab_size: int, labels: tuple[str, ...], tokens: Tokens, world: World
) -> ModelConfig:
    """The largest preset that both the time and the corpus can feed, changed by any sizes that were given."""
    flops = 60 * (settings.minutes or DEFAULT_MINUTES) * _flops_per_second(settings, world)
    # Each preset has about four times the weights of the one before, so this gives 2.5 to 40 tokens for each weight.
    fitting = [size for size in SIZES.values() if size.weights <= min((flops / 15) ** 0.5, 10 * len(tokens.ids))]
    size: Size = SIZES[settings.size] if settings.size else (fitting or [SIZES["tiny"]])[-1]
    width = settings.width or size.width
    head_width = 32 if width <= 128 else 64
    heads = settings.heads or max(n for n in range(1, max(1, width // head_width) + 1) if width % n == 0)
    if width % heads:
        raise GlassGPTError(f"the width, {width}, is not a multiple of `heads={heads}`; change `width` or `heads`")
    context = settings.context or size.context
    if tokens.kind != "text" and not settings.context and not settings.size:
        context = min(max(context, _power_of_two(np.percentile(tokens.rows[:, 1] - tokens.rows[:, 0], 99), 1)), 1024)
    # Biases cost time and, in trials, learned no better. They are saved as zeros, so the result is a plain GPT-2.
    sizes = vocab_size, context, width, heads, settings.layers or size.layers
    config = ModelConfig(*sizes, ff_bias=False, norm_bias=False, tie_weights=not labels, labels=labels)
    if settings.family == "llama":
        if config.head_dim % 2:
            raise GlassGPTError(f"rotary positions need heads of even width, not {config.head_dim}; change `heads`")
        hidden = _multiple(8 * width // 3, 32)  # three matrices this wide cost about as much as GPT-2's two
        config = replace(config, norm="rms", positions="rotary", gated=True, activation="silu", hidden_dim=hidden)
    if (count := config.parameter_count) > MOST_WEIGHTS:
        raise GlassGPTError(f"that model has {count:,} parameters, and the limit is {MOST_WEIGHTS:,}; make it smaller")
    return config


def choose_context(settings: TrainSettings, config: ModelConfig, tokens: Tokens, tuning: bool) -> int:
    """How many tokens a row has. Fine-tuning on a short text uses shorter rows, to have more of them."""
    if settings.context and settings.context > config.context_length:
        raise GlassGPTError(f"`context={settings.context}` is more than the model's {config.context_length}; lower it")
    if settings.context or not tuning or tokens.kind != "text":
        return settings.context or config.context_length
    return min(config.context_length, FINE_TUNING_CONTEXT, max(16, _power_of_two(len(tokens.ids) / 32)))


def make_plan(
    settings: TrainSettings, config: ModelConfig, context: int, data: Dataset, world: World, tuning: bool
) -> Plan:
    on_gpu, borrowed = world.device.type == "cuda", settings.model is not None
    # Examples come in ever new shapes, and a user's module may do something else each time.
    repeats = on_gpu and isinstance(data, Windows) and not borrowed
    lora_rank = settings.lora_rank or (LORA_RANK if settings.lora else None)
    if lora_rank and not (tuning or borrowed):
        raise GlassGPTError("`lora` adapts a trained model; name one with `from_`")
    if settings.compile and (lacking := world.lacking_to_compile):
        raise GlassGPTError(f"`compile` needs {lacking} here; leave it out")

    # An estimate of how many tokens the run will read sets the batch size, the warm-up and the regularisation.
    row = data.mean_length
    speed = _flops_per_second(settings, world) / flops_per_token(config, round(row))  # tokens a second
    seconds = 60 * settings.minutes if settings.minutes else None
    epoch_rows = settings.epochs * data.count if settings.epochs else math.inf
    total = min(epoch_rows * row, (seconds or math.inf) * speed)
    # Longer runs bear larger batches. The floor keeps the optimiser's own work a small part of a step.
    floor = 512 if tuning else (32 if on_gpu else 8) * config.emb_dim
    batch_tokens = floor if settings.steps else min(max(floor, (1 if tuning else 2) * total**0.5), 2**19)
    batch_size = settings.batch_size or _multiple(min(_power_of_two(batch_tokens / row), data.count), world.size)
    if batch_size < world.size:
        raise GlassGPTError(f"`batch_size={batch_size}` is less than the {world.size} processes; raise it or use fewer")
    steps = min(settings.steps or math.inf, epoch_rows / batch_size)
    total = min(total, steps * batch_size * row)
    planned_steps = total / (batch_size * row)
    # A text is learned by heart only if it is read often, by a model with room for it.
    exposure = total / (data.count * row) * min(1, config.parameter_count / (2 * data.targets))
    by_heart = exposure > 8

    optimizer = settings.optimizer or ("adamw" if tuning else "muon")
    if optimizer == "muon":
        rate = 0.002 if tuning else 0.03 * min(1, 200 / planned_steps) ** 0.25
    else:
        answers = not (isinstance(data, Windows) or config.labels)  # few of their tokens count, so steps are noisy
        rate = 1e-3 if lora_rank else (0.4 if not tuning else 0.04 if answers else 0.08) / config.emb_dim
    momentum = 0.9 if optimizer == "adamw" else min(max(0.8, 1 - 3 / planned_steps**0.5), 0.95)
    chosen = {
        "learning_rate": float(f"{rate:.2g}"),
        "momentum": round(momentum, 2),
        "weight_decay": 0.01 if tuning else 0.3 if by_heart else 0.05,
        "dropout": None if borrowed else 0.0 if not by_heart else 0.1 if exposure <= 25 else 0.2,
        "clip": 1.0,
        "seed": 0,
        # Compiling takes about a minute, and saves about a third.
        "compile": repeats and total / speed > 180 and not world.lacking_to_compile,
    }
    probe_tokens = int(max(2048 * (4 if config.labels else 1), total / 200))  # a label is one target in a whole text
    costly = probe_tokens * flops_per_token(config, round(row)) / 3 > COSTLY_FLOPS
    return Plan(
        context=context,
        lora_rank=lora_rank,
        steps=math.ceil(steps) if steps < math.inf else None,
        seconds=seconds,
        batch_size=batch_size,
        optimizer=optimizer,
        warmup=math.ceil(min((0.02 if optimizer == "muon" else 0.1) * planned_steps, 500)),
        precision=_precision(settings, world),
        replay=repeats and world.size == 1,
        micro_batch=settings.micro_batch,
        pass_tokens=int(_tokens_per_pass(config, world, borrowed)),
        probe_tokens=probe_tokens,
        probe_gap=10 * probe_tokens if costly else 0,  # reading a token takes a third as long as learning it
        **{
            name: value if getattr(settings, name) is None else getattr(settings, name)
            for name, value in chosen.items()
        },  # type: ignore[arg-type]
    )


def flops_per_token(config: ModelConfig, context: int) -> int:
    """The forward pass, and twice that for the backward pass. Attention is counted as if it had no mask."""
    costs = count_costs(config, 1, context)
    return 3 * (costs.matrix_flops.count + costs.attention_flops.count)


def _precision(settings: TrainSettings, world: World) -> str:
    return settings.precision or ("bfloat16" if world.has_bfloat16 else "float32")


def _flops_per_second(settings: TrainSettings, world: World) -> float:
    """A rough guess, which only has to pick sizes."""
    each = 100e12 if world.device.type == "cuda" else 120e9 * min(torch.get_num_threads(), 16)
    return each * world.size / (1 if _precision(settings, world) == "bfloat16" else 2)


def _tokens_per_pass(config: ModelConfig, world: World, all_logits: bool) -> float:
    kept = 64 * config.emb_dim * config.n_layers  # about the bytes that a token leaves for the backward pass
    if all_logits:
        kept += 12 * config.vocab_size
    if world.device.type == "cuda":
        free = torch.cuda.get_device_properties(world.device).total_memory - 20 * config.parameter_count
        return min(0.6 * free / kept, 2**16)
    return min(640e6 / kept, 2048)  # more falls out of the caches


def _power_of_two(value: float, round_up: float = 0.5) -> int:
    return 2 ** int(math.log2(max(value, 1)) + round_up)


def _multiple(value: int, unit: int) -> int:
    return -(-value // unit) * unit
