"""Finding models on the Hugging Face hub, or in its local cache."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from glassgpt.checkpoint import foreign, hf_config, hf_folder
from glassgpt.checkpoint.hf_folder import ADAPTER, ADAPTER_WEIGHT_FILES, WEIGHT_FILES
from glassgpt.checkpoint.tokenizer_files import ADDED, CHAT, MERGES, SETTINGS, SPECIAL, VOCABULARY, WHOLE
from glassgpt.errors import GlassGPTError, require

SHORT_NAMES = {
    **{name: f"openai-community/{name}" for name in ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")},
    "distilgpt2": "distilbert/distilgpt2",
}
# Small files that a model may or may not have. SETTINGS is asked for last, so once the cache knows of it, it has all.
OPTIONAL = (ADAPTER, hf_config.GENERATION, CHAT, SPECIAL, ADDED, SETTINGS)


@dataclass(frozen=True)
class Cached:
    """What the cache knows of one revision of a repository."""

    repository: str
    revision: str | None

    def _find(self, file: str) -> object:
        from huggingface_hub import try_to_load_from_cache

        return try_to_load_from_cache(self.repository, file, revision=self.revision)

    def path(self, *files: str) -> Path | None:
        """The first of the files that is there."""
        return next((Path(found) for found in map(self._find, files) if isinstance(found, str)), None)

    def knows(self, file: str) -> bool:
        """Whether the file is there, or the hub has said that it does not exist."""
        return self._find(file) is not None

    @property
    def folder(self) -> Path | None:
        path = self.path(hf_config.FILE, ADAPTER, WHOLE, VOCABULARY, SETTINGS)
        return path and path.parent

    def fetch(self, file: str) -> Path | None:
        """Download a file unless it is there. Return None if the repository has none."""
        from huggingface_hub import errors, hf_hub_download

        # A snapshot is named after its commit, and all files must come from the one that was begun.
        revision = folder.name if (folder := self.folder) else self.revision
        try:
            return Path(hf_hub_download(self.repository, file, revision=revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.LocalEntryNotFoundError as error:
            if _status(error) != 404:  # a mirror may not say what it is that it lacks
                raise
            return None

    def lacking(self, weights: bool, tokenizer: bool) -> list[str]:
        """The files that would have to be fetched before the model can be opened."""
        needed: list[str] = []
        if weights and self.path(ADAPTER) and not self.path(*ADAPTER_WEIGHT_FILES):
            needed += ADAPTER_WEIGHT_FILES[:1]
        first = self.path(*WEIGHT_FILES)
        may_have_weights = self.path(hf_config.FILE) and not all(map(self.knows, WEIGHT_FILES))
        if weights and (first or may_have_weights or not self.path(ADAPTER)):
            needed += [hf_config.FILE, *(hf_folder.shards(first) if first else WEIGHT_FILES[:1])]
        if tokenizer and not self.path(WHOLE):
            if self.path(VOCABULARY):
                needed += [MERGES]
            elif not self.knows(WHOLE) or not self.knows(VOCABULARY):
                needed += [VOCABULARY, MERGES] if self.knows(WHOLE) else [WHOLE]
        return [file for file in needed if not self.path(file)]


def download(source: str, weights: bool = True, tokenizer: bool = True) -> Path:
    """Return a folder with the files of `name` or `name@revision`, using the network only for what the cache lacks."""
    with _asking(source):
        for cached in (copies := _copies(source)):
            settled = source in SHORT_NAMES or cached.knows(SETTINGS)  # the short names need no optional file
            if settled and cached.folder and not cached.lacking(weights, tokenizer):
                return cached.folder
        _fetch(copies[0], weights, tokenizer)
        tokenizer = tokenizer and copies[0].path(WHOLE, VOCABULARY) is not None  # a model may have none
        if lacking := copies[0].lacking(weights, tokenizer):
            raise GlassGPTError(f"{source} on the hub lacks {', '.join(lacking)}; name a model that has them")
    if lacking := copies[0].lacking(weights, tokenizer):
        raise _out_of_reach(source, lacking)
    if copies[0].folder is None:
        raise GlassGPTError(f"{source} on the hub has no tokenizer; name a model that has one")
    return copies[0].folder


def download_config(source: str) -> Path | None:
    """Return a folder with the repository's config.json, or None if it has none."""
    with _asking(source):
        copies = _copies(source)
        path = next(filter(None, (copy.path(hf_config.FILE) for copy in copies)), None)
        path = path or copies[0].fetch(hf_config.FILE)
        return path and path.parent
    raise _out_of_reach(source, [hf_config.FILE])


def _copies(source: str) -> list[Cached]:
    """Other programs cache "gpt2" under that name, without its owner."""
    name, _, revision = source.partition("@")
    return [Cached(repository, revision or None) for repository in (SHORT_NAMES.get(name, name), name)]


@contextmanager
def _asking(source: str) -> Iterator[None]:
    """Turn a failure into one line. If the hub is only out of reach, leave the block: the cache may have enough."""
    from huggingface_hub import errors

    try:
        yield
    except GlassGPTError:
        raise
    except Exception as error:  # HTTP, Xet and the disk each have their own
        if refusal := _refusal(error, source):
            raise GlassGPTError(refusal) from None
        if not isinstance(error, errors.LocalEntryNotFoundError):
            raise GlassGPTError(f"downloading {source} failed ({str(error)!r:.200}); try again") from None


def _out_of_reach(source: str, lacking: list[str]) -> GlassGPTError:
    return GlassGPTError(
        f"the hub is out of reach and the cache lacks {', '.join(lacking)} of {source}; "
        "go online (and unset HF_HUB_OFFLINE), or name a local folder"
    )


def _refusal(error: Exception, source: str) -> str | None:
    """Why the hub said no, if it did."""
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return f"{source} is gated; accept its terms on its page on the hub, then run hf auth login"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"the hub has no such revision as {source}; after the @ put a branch, a tag or a commit"
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            f"{source} is neither a local path nor a hub model that you may read; check the name, or run hf auth login"
        )
    if (status := _status(error)) in (401, 403):
        return f"the hub refused access to {source} (HTTP {status}); check your token (hf auth login) and any proxy"
    return None


def _status(error: Exception) -> int | None:
    """The HTTP status behind an error, which the library may report as a failure to connect."""
    from huggingface_hub.errors import HfHubHTTPError

    return next((e.response.status_code for e in (error, error.__cause__) if isinstance(e, HfHubHTTPError)), None)


def _fetch(cached: Cached, weights: bool, tokenizer: bool) -> None:
    """Download one copy of the weights and one of the tokenizer: repositories often hold several of each."""
    fetch = cached.fetch
    config = fetch(hf_config.FILE) if weights else None
    if config:
        hf_config.read(config.parent)  # refuses another architecture before its gigabytes arrive
    elif weights and not fetch(ADAPTER):
        raise GlassGPTError(
            f"the hub has no {hf_config.FILE} for {cached.repository} at {cached.revision or 'main'}; "
            "check the name, or download its checkpoint and name that"
        )
    if tokenizer and not fetch(WHOLE) and not (fetch(VOCABULARY) and fetch(MERGES)):
        foreign.check_not_foreign(filter(None, map(fetch, foreign.TOKENIZERS)))
    for file in OPTIONAL:
        fetch(file)
    if weights and cached.path(ADAPTER):
        _fetch_weights(ADAPTER_WEIGHT_FILES, cached)
    if config:
        _fetch_weights(WEIGHT_FILES, cached)


def _fetch_weights(files: tuple[str, ...], cached: Cached) -> None:
    for file in [found.name] if (found := cached.path(*files)) else files:
        if ".bin" in file:
            require("torch", "torch", f"{cached.repository} has no safetensors weights, and reading its {file}")
        if first := cached.fetch(file):
            for shard in hf_folder.shards(first):
                cached.fetch(shard)
            return
