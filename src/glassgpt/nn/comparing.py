"""Whether a module computes what a freshly built one would compute with its weights.

A module's output is settled by its code, its attributes, its tensors, its hooks and its parts, so each is compared.
"""

import reprlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
METHODS = ("__call__", "forward", "features", "embed", "split_heads", "attend")
BOOKKEEPING = frozenset(vars(nn.Module()))  # what every module holds: its parts, its hooks, its mode
# What a class has without saying so. `__init__` only sets attributes, and those are compared.
NOT_CODE = {"__module__", "__doc__", "__init__", "__annotations__", "__dict__", "__weakref__"}
NOT_CODE |= {"__firstlineno__", "__static_attributes__", "__annotate_func__", "__annotations_cache__"}
NOT_ARITHMETIC = {"cfg", "p", "inplace", "_compiled_call_impl"}  # p is dropout's, which only training uses


def differences(module: Any, reference: nn.Module, name: str = "") -> Iterator[str]:
    """Each way in which `module` may compute something else, hooks aside, as a clause that names the part."""
    if found := own_difference(module, reference):
        yield f"{name or 'the model'} {found}"
        return
    parts, expected = module._modules, reference._modules
    for key, part in expected.items():
        assert part is not None
        yield from differences(parts[key], part, f"{name}.{key}".lstrip("."))


def own_difference(module: Any, reference: nn.Module) -> str | None:
    """The first difference in the module itself, not counting what is inside its parts."""
    if not isinstance(module, type(reference)):
        return f"is of class {type(module).__name__}, not the stock {type(reference).__name__}"
    return _code(module, reference) or _parts(module, reference) or _attributes(module, reference)


def has_hooks(module: nn.Module) -> bool:
    return any(getattr(module, hooks) for hooks in HOOKS)


def has_global_hooks() -> bool:
    return any(getattr(nn.modules.module, f"_global{hooks}") for hooks in HOOKS)


def _code(module: nn.Module, reference: nn.Module) -> str | None:
    for subclass in type(module).__mro__:
        if subclass not in type(reference).__mro__:
            for name in vars(subclass):
                if name not in NOT_CODE and (hasattr(reference, name) or name == "__getattribute__"):
                    return f"is of class {type(module).__name__}, with its own {name}"
    for name in vars(module):
        if name not in vars(reference) and name not in NOT_ARITHMETIC and hasattr(reference, name):
            return f"has its own {name}"
    for name in METHODS:
        if method := getattr(type(module), name, None):
            # Where the function was written. Unlike `__module__`, functools.wraps does not copy this.
            home = getattr(method, "__globals__", {}).get("__name__", "")
            if not home.startswith(("torch.nn.modules.", "glassgpt.nn.")):
                return f"runs a replaced {type(module).__name__}.{name}"
    return None


def _parts(module: nn.Module, reference: nn.Module) -> str | None:
    if isinstance(reference, nn.Sequential):
        if len(module._modules) != len(reference):
            return f"has a length of {len(module._modules)}, not {len(reference)}"
        if list(module._modules) != list(reference._modules):
            return "has parts that were renamed or reordered"
    own, expected = _contents(module), _contents(reference)
    if extra := [name for name in own if name not in expected]:
        return f"has an added {extra[0]}"
    for name, wanted in expected.items():
        if name not in own:
            return f"has no {name}"
        if isinstance(wanted, torch.Tensor) and not _same_tensor(own[name], wanted):
            return f"has a {name} of another shape or kind"
    return None


def _attributes(module: nn.Module, reference: nn.Module) -> str | None:
    for name, wanted in vars(reference).items():
        if name not in BOOKKEEPING and name not in NOT_ARITHMETIC:
            value = getattr(module, name, None)
            if name == "layer" and value != wanted:
                return f"was built for block {value}"
            if isinstance(value, torch.Tensor) or value != wanted:
                return f"has {name} = {reprlib.repr(value)}, not {wanted!r}"
    return None


def _contents(module: nn.Module) -> dict[str, Any]:
    contents = {**module._modules, **module._parameters, **module._buffers}
    return {name: value for name, value in contents.items() if value is not None}


def _same_tensor(value: Any, wanted: torch.Tensor) -> bool:
    """A parameter may hold any floats. A buffer follows from the config, so its values count."""
    if type(value) is not type(wanted) or value.shape != wanted.shape or value.layout != wanted.layout:
        return False
    if isinstance(wanted, nn.Parameter):
        return bool(value.is_floating_point())
    return bool(value.is_meta or torch.equal(value.cpu(), wanted))
