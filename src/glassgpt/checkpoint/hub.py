"""Finding models on the Hugging Face hub, or in its local cache."""

from pathlib import Path

from glassgpt.checkpoint import hf_config, hf_folder
from glassgpt.checkpoint.tokenizer_files import MERGES, PIECES, VOCABULARY, WHOLE
from glassgpt.errors import GlassGPTError

SHORT_NAMES = {
    **{name: f"openai-community/{name}" for name in ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")},
    "distilgpt2": "distilbert/distilgpt2",
}


def download(name: str, weights: bool = True, tokenizer: bool = True) -> Path:
    """Return a folder with the model's files, using the network only for what the cache lacks."""
    repository = SHORT_NAMES.get(name, name)
    # Other programs cache "gpt2" under that name, without its owner.
    for folder in map(_snapshot, (repository, name)):
        if folder and not _lacking(folder, weights, tokenizer):
            return folder

    from huggingface_hub import errors

    try:
        _fetch(repository, weights, tokenizer)
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise GlassGPTError(
            f"{name} is neither a local path nor a hub model that you may read; check the name, or run hf auth login"
        ) from None
    except errors.LocalEntryNotFoundError:
        lacking = ", ".join(_lacking(_snapshot(repository), weights, tokenizer))
        raise GlassGPTError(
            f"the hub is out of reach and the cache lacks {lacking} of {name}; "
            "go online (and unset HF_HUB_OFFLINE), or name a local folder"
        ) from None
    except GlassGPTError:
        raise
    except Exception as error:  # HTTP, Xet and the disk each have their own
        raise GlassGPTError(f"downloading {name} failed ({str(error)!r:.200}); try again") from None
    folder = _snapshot(repository)
    if (missing := _lacking(folder, weights, tokenizer)) or folder is None:
        raise GlassGPTError(f"{name} on the hub lacks {', '.join(missing)}; name a GPT-2 model that has them")
    return folder


def _snapshot(repository: str) -> Path | None:
    """The cached folder of a repository's main branch.

    This follows the cache's documented layout, because the library's own look-up imports its whole HTTP stack.
    """
    from huggingface_hub import constants

    root = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
    reference = root / "refs" / "main"
    return root / "snapshots" / reference.read_text("ascii") if reference.is_file() else None


def _lacking(folder: Path | None, weights: bool, tokenizer: bool) -> list[str]:
    """The files that would have to be fetched before the model can be opened."""

    def has(file: str) -> bool:
        return folder is not None and (folder / file).is_file()

    def known_absent(file: str) -> bool:
        return folder is not None and (folder.parent.parent / ".no_exist" / folder.name / file).is_file()

    needed = []
    if weights:
        first = next(filter(has, hf_folder.WEIGHT_FILES), None)
        needed += [hf_config.FILE, *(hf_folder.shards(folder / first) if folder and first else [hf_folder.WEIGHTS])]
    if tokenizer and not has(WHOLE) and not (known_absent(WHOLE) and known_absent(VOCABULARY)):
        needed += [VOCABULARY, MERGES] if has(VOCABULARY) or known_absent(WHOLE) else [WHOLE]
    return [file for file in needed if not has(file)]


def _fetch(repository: str, weights: bool, tokenizer: bool) -> None:
    """Download one copy of the weights and one of the tokenizer: repositories often hold several of each."""
    from huggingface_hub import errors, hf_hub_download

    def fetch(file: str) -> Path | None:
        try:
            return Path(hf_hub_download(repository, file))
        except errors.RemoteEntryNotFoundError:
            return None

    if weights:
        if (config := fetch(hf_config.FILE)) is None:
            raise GlassGPTError(
                f"{repository} on the hub has no {hf_config.FILE}; download its checkpoint and name that"
            )
        hf_config.read(config.parent)  # refuses another architecture before its gigabytes arrive
    if tokenizer and not fetch(WHOLE):
        for file in PIECES:  # merges come last, so that an interrupted download never looks complete
            fetch(file)
    if weights and (first := next(filter(None, map(fetch, hf_folder.WEIGHT_FILES)), None)):
        for file in hf_folder.shards(first):
            if file != first.name:
                fetch(file)
