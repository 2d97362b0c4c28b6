"""Everything before the first step. All input is checked here, before any earlier result is replaced."""

from dataclasses import dataclass, replace
from pathlib import Path

from glassgpt.checkpoint import Checkpoint, hf
from glassgpt.errors import GlassGPTError, require
from glassgpt.nn import GPTModel
from glassgpt.nn.weights import from_checkpoint, to_checkpoint
from glassgpt.sources import open_checkpoint
from glassgpt.tokenizer import NoTokenizer
from glassgpt.training.batches import Dataset, Examples, Windows
from glassgpt.training.corpus import Corpus, absolute_paths
from glassgpt.training.folder import RunFolder, State
from glassgpt.training.initialise import initialise
from glassgpt.training.plan import Plan, choose_context, choose_model, make_plan, with_budget
from glassgpt.training.report import Report
from glassgpt.training.settings import TrainSettings
from glassgpt.training.tokens import TokenFile, make_tokenizer, tokenise
from glassgpt.training.world import World

MOST_HELD_OUT_TOKENS = 2**20
MOST_HELD_OUT_EXAMPLES = 5000


@dataclass(frozen=True)
class Start:
    """What the first process tells the others. The rest is in the run's folder."""

    settings: TrainSettings
    plan: Plan
    token_files: list[TokenFile]
    resumed: bool


def check_folder(settings: TrainSettings, folder: RunFolder) -> None:
    if folder.path.exists() and not folder.path.is_dir():
        raise GlassGPTError(f"--out {settings.out} is a file; name a folder")
    if settings.resume and folder.state.exists():
        return
    if not settings.files:
        problem = f"{settings.out} holds no run to resume" if settings.resume else "there is nothing to train on"
        raise GlassGPTError(f"{problem}; name text files or folders, as in: glassgpt train my.txt --out run")
    for path in (*settings.files, *settings.val, settings.from_):
        named = isinstance(path, str) and path != "-" and Path(path).expanduser().exists()
        if named and Path(path).expanduser().resolve().is_relative_to(folder.path.resolve()):
            raise GlassGPTError(f"--out {settings.out} would be written over the input {path}; choose another --out")
    if folder.occupied() and not settings.overwrite:
        cure = "--resume to go on with its run, " if folder.state.exists() else ""
        raise GlassGPTError(f"{settings.out} is not empty; give {cure}--overwrite to replace it, or another --out")


def start(settings: TrainSettings, folder: RunFolder, world: World, report: Report) -> Start:
    """Tokenise, plan and, for a new run, save step 0. The folder must be claimed."""
    state = folder.read_state() if settings.resume and folder.state.exists() else None
    base: Checkpoint | None = None
    if state:
        settings, base = settings.resuming(state.settings), state.latest
    elif settings.from_ is not None:
        base = open_checkpoint(settings.from_, tokenizer=settings.tokenizer, heads=settings.heads)
    if settings.resume and not state:
        report.note("there is no run to resume, so a new one starts")
    require("matplotlib", "torch", "training")
    if settings.tensorboard:
        require("tensorboard", "tensorboard", "--tensorboard")
    settings = with_budget(settings)
    if "-" in settings.files and "-" in settings.val:
        raise GlassGPTError("standard input can be the training text or --val, not both; put one in a file")
    files, val = (absolute_paths(paths, folder.inner / "stdin.txt") for paths in (settings.files, settings.val))
    settings = replace(settings, files=files, val=val)
    corpora = [
        Corpus.find(paths, settings.encoding or "utf-8", folder.path, report.note)
        for paths in (settings.files, settings.val)
        if paths
    ]
    tokenizer = base.tokenizer if base else make_tokenizer(settings, corpora)
    if isinstance(tokenizer, NoTokenizer):
        raise GlassGPTError("the model of --from came without a tokenizer; name its own with --tokenizer")
    tokenizer.check_text(settings.prompt or "")
    token_files = [tokenise(corpus, tokenizer, folder.tokens, not settings.quiet) for corpus in corpora]
    tokens = token_files[0].open()

    config = base.config if base else choose_model(settings, tokenizer.size, tokens, world)
    if (highest := max(file.highest for file in token_files)) >= config.vocab_size:
        raise GlassGPTError(
            f"the text has token {highest}, but the model has {config.vocab_size}; use its own tokenizer"
        )
    context = choose_context(settings, config, tokens)
    data, held_out = split(token_files, context)
    plan = make_plan(settings, config, context, data, world)
    # As the run will remember them, which leaves out any model in memory.
    settings = TrainSettings.of(plan.pinned(settings).to_json() | {"pause_at": settings.pause_at})

    if not state:
        world.seed(plan.seed)
        model = from_checkpoint(base, GPTModel) if base else GPTModel(config)
        if not base:
            initialise(model)
            settings = replace(settings, layers=config.n_layers, heads=config.n_heads, width=config.emb_dim)
        template = token_files[0].template or (base.template if base else None)
        first = replace(to_checkpoint(model, tokenizer), template=template)
        # The state goes last: from then on the run exists, and the model in the folder is its own.
        folder.state.unlink(missing_ok=True)
        hf.write(first, folder.path)
        folder.write_state(State(settings.to_json(), first), model, {})
    elif not all(file.reused for file in token_files):
        report.note("the data is not as it was, so it was tokenised again")
    for path in folder.tokens.glob("[0-9a-f]" * 16 + ".*"):
        if all(path.stem != file.path.stem for file in token_files):
            path.unlink()
    describe(plan, config.parameter_count, data, held_out, world, report)
    return Start(settings, plan, token_files, resumed=state is not None)


def split(token_files: list[TokenFile], context: int) -> tuple[Dataset, Dataset]:
    """The data to train on, and the held-out data: the second file if there is one, else the first one's end."""
    tokens, val = token_files[0].open(), token_files[-1].open()
    if (tokens.rows is None) != (val.rows is None):
        raise GlassGPTError("--val must hold the same kind of data as the training files: both text, or both examples")
    own = len(token_files) == 1
    if tokens.rows is None or val.rows is None:
        cut = _cut(len(tokens.ids), MOST_HELD_OUT_TOKENS)
        ids, held_out_ids = (tokens.ids[:cut], tokens.ids[cut:]) if own else (tokens.ids, val.ids)
        if len(ids) <= context or len(held_out_ids) < 2:
            raise GlassGPTError(
                f"the corpus has {len(tokens.ids):,} tokens, which leaves {len(ids):,} to train on and "
                f"{len(held_out_ids):,} held out, but context {context} needs {context + 1} and 2; "
                "add text or lower --context"
            )
        return Windows(ids, context), Windows(held_out_ids, context)
    cut = _cut(len(tokens.rows), MOST_HELD_OUT_EXAMPLES)
    rows, held_out_rows = (tokens.rows[:cut], tokens.rows[cut:]) if own else (tokens.rows, val.rows)
    data, held_out = Examples(tokens.ids, rows, context), Examples(val.ids, held_out_rows, context)
    if not (data.count and held_out.count):
        raise GlassGPTError(
            f"of {len(rows):,} examples to train on and {len(held_out_rows):,} held out, {data.count:,} and "
            f"{held_out.count:,} have a prompt shorter than the context of {context}; add examples or raise --context"
        )
    return data, held_out


def describe(plan: Plan, parameters: int, data: Dataset, held_out: Dataset, world: World, report: Report) -> None:
    report.note(f"data: {data.targets:,} tokens to learn and {held_out.targets:,} held out")
    if isinstance(data, Examples) and isinstance(held_out, Examples):
        if skipped := data.skipped + held_out.skipped:
            report.note(f"examples skipped because the prompt alone fills the context of {plan.context}: {skipped:,}")
        if cut := data.cut + held_out.cut:
            report.note(f"examples whose answer was cut to fit the context of {plan.context}: {cut:,}")
    lora = f", LoRA of rank {plan.lora_rank}" if plan.lora_rank else ""
    processes = f", {world.size} processes" if world.size > 1 else ""
    report.note(f"model: {parameters:,} parameters{lora}, in {plan.precision} on {world.device.type}{processes}")
    limits = [f"{plan.steps:,} steps"] if plan.steps else []
    limits += [f"{plan.seconds / 60:g} minutes"] if plan.seconds else []
    report.note(
        f"plan: {' or '.join(limits)}, batches of {plan.batch_size:,} × {data.mean_length:.0f} tokens, "
        f"{plan.optimizer} at {plan.learning_rate:g}, dropout {plan.dropout:g}"
    )


def _cut(count: int, most_held_out: int) -> int:
    return max(count * 9 // 10, count - most_held_out)
