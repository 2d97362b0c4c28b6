"""Finding models on the Hugging Face hub, or in its local cache."""

from pathlib import Path

from glassgpt.checkpoint import tokenizer_files

SHORT_NAMES = {
    **{name: f"openai-community/{name}" for name in ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")},
    "distilgpt2": "distilbert/distilgpt2",
}


def download(name: str, weights: bool = True) -> Path:
    """Return a folder with the model's files, using the network only for what the cache lacks."""
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    repository = SHORT_NAMES.get(name, name)
    needed = ["config.json", "tokenizer.json", *["model.safetensors"] * weights]
    cached = [try_to_load_from_cache(repository, file) for file in needed]
    if all(isinstance(path, str) for path in cached):
        return Path(str(cached[0])).parent
    return Path(snapshot_download(repository, allow_patterns=[*needed, *tokenizer_files.FILES]))
