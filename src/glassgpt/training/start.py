"""Everything before the first step. All input is checked here, before any earlier result is replaced."""

from dataclasses import dataclass, replace
from pathlib import Path

from glassgpt.errors import GlassGPTError, require, warn
from glassgpt.template import default_source
from glassgpt.text.folders import find_files
from glassgpt.text.inputs import Reading
from glassgpt.text.reading import read_json_object
from glassgpt.training import origins
from glassgpt.training.batches import Dataset, Examples, Windows
from glassgpt.training.corpus import Corpus
from glassgpt.training.folder import RunFolder, State
from glassgpt.training.held_out import Spliced, Split, split
from glassgpt.training.learner import Learner
from glassgpt.training.plan import Plan, choose_context, choose_model, make_plan, with_budget
from glassgpt.training.report import Report
from glassgpt.training.settings import IN_MEMORY, TrainSettings
from glassgpt.training.tokens import Encoder, TokenFile, Tokens, tokenise
from glassgpt.training.vocabulary import new_tokenizer
from glassgpt.training.world import World

OTHER_VAL = (
    "`val` is not what this run has held out so far, so its losses could not be compared; "
    "put that data back, or train on from this run with `from_` and another `out`"
)


@dataclass(frozen=True)
class Start:
    """What the first process tells the others. The rest is in the run's folder."""

    settings: TrainSettings
    plan: Plan
    token_files: list[TokenFile]
    parts: Split
    resumed: bool
    base: str | None


def check_folder(settings: TrainSettings, folder: RunFolder) -> None:
    if folder.path.exists() and not folder.path.is_dir():
        raise GlassGPTError(f"{settings.out} is a file; name a folder with `out`")
    if settings.resume and folder.has_run:
        return
    if not settings.files:
        problem = f"{settings.out} holds no run to resume" if settings.resume else "there is nothing to train on"
        raise GlassGPTError(f"{problem}; name text files or folders")
    data = [path for paths in (settings.files, settings.val) if isinstance(paths, tuple) for path in paths]
    for path in (*data, settings.from_, settings.tokenizer):
        named = isinstance(path, str) and path != "-" and Path(path).expanduser().exists()
        if named and Path(path).expanduser().resolve().is_relative_to(folder.path.resolve()):
            raise GlassGPTError(f"the run in {settings.out} would be written over the input {path}; use another `out`")
    if folder.occupied() and not settings.overwrite:
        cure = "`resume=True` to go on with its run, " if folder.has_run else ""
        raise GlassGPTError(f"{settings.out} is not empty; give {cure}`overwrite=True` to replace it, or another `out`")


def start(settings: TrainSettings, folder: RunFolder, world: World, report: Report) -> tuple[Start, Learner]:
    """Tokenise, plan and, for a new run, save step 0. The folder must be claimed."""
    require("matplotlib", "torch", "training")
    state = folder.read_state() if settings.resume and folder.has_state else None
    if settings.resume and not state:
        report.note("there is no saved step to resume, so the run starts from the beginning")
    settings = _with_files(settings, state, folder)
    if state and state.held_out is None:
        _check_same_val(settings, state, folder)
    if settings.tensorboard:
        require("tensorboard", "tensorboard", "`tensorboard`")

    origin = origins.of_run(state, folder, settings) if state else origins.of_settings(settings)
    corpora = _find_corpora(settings, folder, origin.chat_template is not None)
    tokenizer = origin.tokenizer or new_tokenizer(settings, corpora, origin.config)
    tokenizer.check_text(settings.prompt or "")
    labels = origin.labels(corpora[0], tokenizer, resumed=state is not None)
    encoder = Encoder(tokenizer, origin.chat_template or default_source(tokenizer), labels)
    token_files, reused = zip(
        *(tokenise(one, encoder, folder.tokens, not settings.quiet) for one in corpora), strict=True
    )
    if state and not all(reused):
        report.note("the data was tokenised again; what is held out stays as it was")
    tokens = token_files[0].open()
    parts = _split(tokens, token_files[1].open() if settings.val else None, state.held_out if state else None)

    config = origin.config_for(labels) or choose_model(
        with_budget(settings, False), tokenizer.size, labels, tokens, world
    )
    if (highest := max(file.highest for file in token_files)) >= config.vocab_size:
        raise GlassGPTError(
            f"the text has token {highest}, but the model has {config.vocab_size}; use its own tokenizer"
        )
    tuning = origin.is_trained(tokens)
    context = choose_context(settings, config, tokens, tuning)
    data, held_out = datasets(tokens, parts, context)
    plan = make_plan(with_budget(settings, tuning), config, context, data, world, tuning)

    world.seed(plan.seed)
    learner = origin.learner(origin.about(config, encoder, token_files[0], plan.dropout))
    pinned = plan.pinned(with_budget(settings, tuning))
    if origin.config is None:
        pinned = replace(pinned, layers=config.n_layers, heads=config.n_heads, width=config.emb_dim)
    base = (state.base if state else None) or _base(pinned.to_json().get("from_"))
    if not state:
        with folder.first_save(settings.to_json(), writes_folder=learner.stock is not None):
            learner.write(folder.path)
            folder.write_state(State(pinned.to_json(), learner.about, parts.held_out, base=base), learner.tensors(), {})
    _describe(plan, learner, data, held_out, world, report)
    # As the run will remember them, which leaves out any model in memory.
    remembered = TrainSettings.of(pinned.to_json() | {"pause_at": settings.pause_at})
    return Start(remembered, plan, list(token_files), parts, resumed=state is not None, base=base), learner


def _base(source: str | None) -> str | None:
    """A name for the model of `from_` that holds in any working folder."""
    if source is None or source.endswith(IN_MEMORY):
        return None
    return str(path.absolute()) if (path := Path(source).expanduser()).exists() else source


def _check_same_val(settings: TrainSettings, state: State, folder: RunFolder) -> None:
    """For a run of format 1, which has only the paths of what it held out."""
    assert isinstance(settings.val, tuple)
    earlier = folder.keep(tuple(state.settings.get("val", ())), "val", None)
    if {Path(path).resolve() for path in settings.val} != {Path(path).resolve() for path in earlier}:
        raise GlassGPTError(OTHER_VAL)


def _with_files(settings: TrainSettings, state: State | None, folder: RunFolder) -> TrainSettings:
    """The settings with any that are inherited, and with all data in files."""
    if all(isinstance(data, tuple) and "-" in data for data in (settings.files, settings.val)):
        raise GlassGPTError("standard input can be the training text or `val`, not both; put one in a file")
    earlier = state.settings if state else {}
    if settings.resume and not state and folder.starting.exists():
        earlier = read_json_object(folder.starting)
    if earlier and (state or not settings.files):
        settings = settings.resuming(earlier)
    files, val = (
        folder.keep(getattr(settings, role), role, tuple(earlier.get(role, ())) if settings.resume else None)
        for role in ("files", "val")
    )
    return replace(settings, files=files, val=val)


def _find_corpora(settings: TrainSettings, folder: RunFolder, chats: bool) -> list[Corpus]:
    """The training data, and then any that was given to hold out."""
    assert isinstance(settings.files, tuple) and isinstance(settings.val, tuple)
    val = find_files(settings.val, leave_out=[folder.path])
    if not (files := find_files(settings.files, leave_out=[folder.path, *val])):
        raise GlassGPTError("every training file is also in `val`, so there is nothing to train on; hold out others")
    reading = Reading(settings.field, read_as=settings.read_as, encoding=settings.encoding or "utf-8")
    return [Corpus(paths, reading, settings.label, chats) for paths in (files, val) if paths]


def _split(tokens: Tokens, val: Tokens | None, earlier: Tokens | None) -> Split:
    if (held_out := val or earlier) and held_out.kind != tokens.kind:
        raise GlassGPTError("the training data and the held-out data must be of one kind: both text, or both examples")
    if val and earlier and not val.same_as(earlier):
        raise GlassGPTError(OTHER_VAL)
    parts = split(tokens, val, earlier)
    if parts.copies:
        unit = "tokens" if tokens.kind == "text" else "examples"
        warn(f"{unit} left out of training because they repeat held-out data: {parts.copies:,}")
    if parts.repeats:
        warn("most of the data repeats its held-out tenth, so the held-out loss says nothing about new text")
    return parts


def datasets(tokens: Tokens, parts: Split, context: int) -> tuple[Dataset, Dataset]:
    """The data to train on, and the held-out data."""
    if tokens.kind == "text":
        ids, held_out_ids = Spliced(tokens.ids, parts.learned), parts.held_out.ids
        if len(ids) <= context or len(held_out_ids) < 2:
            raise GlassGPTError(
                f"the corpus has {len(tokens.ids):,} tokens, which leaves {len(ids):,} to train on and "
                f"{len(held_out_ids):,} held out, but context {context} needs {context + 1} and 2; "
                "add text or lower `context`"
            )
        return Windows(ids, context), Windows(held_out_ids, context)
    data, held_out = (
        Examples(replace(tokens, rows=tokens.rows[parts.learned]), context),
        Examples(parts.held_out, context),
    )
    if not (data.count and held_out.count):
        counts = f"{data.count:,} examples to train on and {held_out.count:,} to hold out"
        if skipped := data.skipped + held_out.skipped:
            raise GlassGPTError(f"{skipped:,} prompts fill the context of {context}, leaving {counts}; raise `context`")
        raise GlassGPTError(f"there are {counts}, and each part needs one or more; add examples")
    return data, held_out


def _describe(plan: Plan, learner: Learner, data: Dataset, held_out: Dataset, world: World, report: Report) -> None:
    labels = learner.about.config.labels
    unit = f"texts with {len(labels)} labels" if labels else "tokens"
    report.note(f"data: {data.targets:,} {unit} to learn and {held_out.targets:,} held out")
    if isinstance(data, Examples) and isinstance(held_out, Examples):
        if skipped := data.skipped + held_out.skipped:
            warn(f"examples skipped because the prompt alone fills the context of {plan.context}: {skipped:,}")
        if cut := data.cut + held_out.cut:
            warn(f"examples whose end was cut to fit the context of {plan.context}: {cut:,}")
    parameters = sum(parameter.numel() for parameter in learner.module.parameters())
    lora = f", LoRA of rank {plan.lora_rank}" if plan.lora_rank else ""
    processes = f", {world.size} processes" if world.size > 1 else ""
    report.note(f"model: {parameters:,} parameters{lora}, in {plan.precision} on {world.device.type}{processes}")
    limits = [f"{plan.steps:,} steps"] if plan.steps else []
    limits += [f"{plan.seconds / 60:g} minutes"] if plan.seconds else []
    dropout = "the module's own dropout" if plan.dropout is None else f"dropout {plan.dropout:g}"
    report.note(
        f"plan: {' or '.join(limits)}, batches of {plan.batch_size:,} × {data.mean_length:.0f} tokens, "
        f"{plan.optimizer} at {plan.learning_rate:g}, {dropout}"
    )
