"""Arrays that stay on disk until they are read, so that no step needs two copies of a model."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from glassgpt.backend import Floats
from glassgpt.errors import GlassGPTError

PIECE = 1024  # rows


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]
    dtype: str = "float32"  # or "bfloat16" or "float16" if it is stored so; `read` may return a wider type
    read_rows: Callable[[slice], np.ndarray] | None = None  # for a file that can give some rows without the rest

    @classmethod
    def of(cls, array: np.ndarray) -> "Tensor":
        return cls(array.shape, lambda: array)

    def transposed(self) -> "Tensor":
        return Tensor(self.shape[::-1], lambda: self.read().T, self.dtype)

    def rows(self, start: int, stop: int) -> "Tensor":
        if (start, stop) == (0, self.shape[0]):
            return self
        read = self.read_rows or (lambda rows: self.read()[rows])
        return Tensor((stop - start, *self.shape[1:]), lambda: read(slice(start, stop)), self.dtype)

    def equals(self, other: "Tensor") -> bool:
        """Some files hold their largest table twice, so where it can this reads a few rows at a time."""
        if self.shape != other.shape or not (self.read_rows and other.read_rows and self.dtype == other.dtype):
            return self.shape == other.shape and np.array_equal(self.read(), other.read())
        pieces = (slice(start, min(start + PIECE, self.shape[0])) for start in range(0, self.shape[0], PIECE))
        return all(self.read_rows(rows).tobytes() == other.read_rows(rows).tobytes() for rows in pieces)

    def reordered(self, order: np.ndarray) -> "Tensor":
        """Row i is this tensor's row order[i]."""
        return Tensor(self.shape, lambda: self.read()[order], self.dtype)

    def floats(self, name: str) -> Floats:
        """Read it as float32. The result may be a transposed view, and must not be written to."""
        with np.errstate(over="ignore"):  # a float64 that is too large becomes infinity
            array = self.read().astype(np.float32, copy=False)
        if not np.isfinite([array.min(), array.max()]).all():
            raise GlassGPTError(f"tensor {name} holds NaN or infinity; the checkpoint is damaged")
        return array


def common_dtype(tensors: Iterable[Tensor]) -> str:
    """The narrowest type that holds them all exactly."""
    dtypes = {tensor.dtype for tensor in tensors}
    return dtypes.pop() if len(dtypes) == 1 else "float32"


def check_shapes(tensors: dict[str, Tensor], shapes: dict[str, tuple[int, ...]]) -> None:
    for name, shape in shapes.items():
        if name not in tensors:
            raise GlassGPTError(f"the checkpoint lacks tensor {name}")
        if tensors[name].shape != shape:
            raise GlassGPTError(f"tensor {name} has shape {list(tensors[name].shape)}; the config needs {list(shape)}")
    if extra := [name for name in tensors if name not in shapes]:
        raise GlassGPTError(f"the checkpoint has a tensor that its config has no place for: {extra[0]!r:.200}")
