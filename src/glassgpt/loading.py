"""`glassgpt.load`: from whatever names a model to a back end that runs it."""

import re
import sys
from functools import partial
from typing import Annotated, Any

from glassgpt.api import Model
from glassgpt.backend import Backend
from glassgpt.checkpoint import Checkpoint
from glassgpt.config import ModelConfig
from glassgpt.decoding.request import Request
from glassgpt.decoding.sampling import Sampling
from glassgpt.decoding.scheduler import Scheduler
from glassgpt.errors import GlassGPTError, check_choice, check_int, require
from glassgpt.files import PathLike
from glassgpt.flags import Flag
from glassgpt.sources import open_checkpoint
from glassgpt.tokenizer import Tokenizer

GPU_FROM = 10**8  # parameters; nothing smaller has been timed on both


def load(
    source: Any = "gpt2",
    precision: Annotated[
        str, Flag("exact gives float32 results; int8 is faster on a CPU; bfloat16 is for GPUs.")
    ] = "exact",
    device: Annotated[str, Flag("Run on auto, cpu, cuda, cuda:N, mps or torch-cpu.")] = "auto",
    threads: Annotated[int | None, Flag("Use this many CPU threads.  [default: one for each performance core]")] = None,
    *,
    tokenizer: Annotated[
        Tokenizer | PathLike | None,
        Flag("The tokenizer for a checkpoint without one: a hub id, a folder or a file.", str | None),
    ] = None,
    heads: Annotated[int | None, Flag("Attention heads, for a checkpoint that does not record them.")] = None,
    context: Annotated[int | None, Flag("Read at most this many tokens at once.  [default: the model's]")] = None,
    drafts: bool = True,
) -> Model:
    """Load a hub id, a short name such as "gpt2", a folder, a .pth or .pt file, a PyTorch module or "untrained".

    A module that is provably what its config says is copied. Any other runs as it is, in PyTorch.

    device: "auto" is the CPU engine, or "cuda" for bfloat16 and wherever `gpu_is_faster`. All but "cpu" run PyTorch.
    drafts: False turns speculative decoding off. The text is the same; it comes more slowly and takes less memory.
    """
    check_choice("precision", precision, ("exact", "int8", "bfloat16"))
    if threads is not None:
        threads = check_int("threads", threads, 1, 1024)
    if context is not None:
        context = check_int("context", context, 1)
    chosen = choose_device(str(device), precision)
    backend: Backend
    if difference := difference_from_stock(source):
        from glassgpt.torch_backend import ModuleBackend

        backend = ModuleBackend(source, difference, tokenizer, str(device), precision, threads, context)
        return Model(backend.checkpoint, backend, drafts)

    checkpoint = open_checkpoint(source, tokenizer=tokenizer, heads=heads)
    if context is not None:
        check_int("context", context, 1, checkpoint.config.context_length)
    if (device, precision, threads) == ("auto", "exact", None) and gpu_is_faster(checkpoint.config):
        chosen = "cuda"
    if chosen == "cpu":
        from glassgpt.cpu import CpuBackend

        backend = CpuBackend.open(checkpoint, precision, threads, partial(write_sample, checkpoint), context)
    else:
        require("torch", "torch", f"device {chosen}")
        from glassgpt.torch_backend import TorchBackend

        backend = TorchBackend(checkpoint, chosen.removeprefix("torch-"), precision, threads, context)
    return Model(checkpoint, backend, drafts)


def difference_from_stock(source: Any) -> str | None:
    """For a PyTorch module that no config describes, the part that differs. Only the module itself can run that."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(source, torch.nn.Module):
        return None
    from glassgpt.nn.stock import difference

    return difference(source)


def choose_device(device: str, precision: str) -> str:
    if device == "auto":
        return "cuda" if precision == "bfloat16" else "cpu"
    if not re.fullmatch(r"cpu|torch-cpu|mps|cuda(:\d+)?", device):
        raise GlassGPTError(f"device must be auto, cpu, cuda, cuda:N, mps or torch-cpu, not {device!r}")
    if precision == "int8" and device != "cpu":
        raise GlassGPTError(f"int8 runs on device cpu only; on {device}, use precision exact or bfloat16")
    if precision == "bfloat16" and device == "cpu":
        raise GlassGPTError("bfloat16 needs a GPU; on the CPU, use precision exact or int8")
    return device


def gpu_is_faster(config: ModelConfig) -> bool:
    """Whether a GPU that runs the fused kernels has room for a model that is large enough to gain by it.

    Only a program that has imported PyTorch is asked, because importing it takes longer than most jobs do on the CPU.
    """
    torch = sys.modules.get("torch")
    if torch is None or config.parameter_count < GPU_FROM or not torch.cuda.is_available():
        return False
    from glassgpt.torch_backend.runtime import runs_fused

    try:
        return runs_fused(torch.device("cuda")) and torch.cuda.mem_get_info()[0] > 8 * config.parameter_count + 2**31
    except RuntimeError:  # in a forked child, or on a GPU that is full
        return False


def write_sample(checkpoint: Checkpoint, backend: Backend) -> list[int]:
    """Have a model write about 2,000 tokens, on which its int8 copy is calibrated."""
    tokenizer, size = checkpoint.tokenizer, checkpoint.config.vocab_size
    requests = [
        Request(tokenizer.eos_ids[:1] or [seed % size], Sampling(128, 1.0, None, seed=seed, ignore_eos=True), tokenizer)
        for seed in range(16)
    ]
    return [token for request in Scheduler(backend, drafts=False).run(requests) for token in request.generated]
