"""How a field of a batch is declared: its shape, its type and its padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from alignrl.system.errors import UserError

_TYPE_NAMES = {bool: "booleans", int: "integers", float: "floating-point numbers"}


@dataclass(frozen=True)
class BatchField:
    """A field of a `Batch`, such as `BatchField("baseline", per="row")`."""

    name: str
    per: Literal["step", "row", "either"] = "step"
    """Whether it begins with `[N, T]` or with `[N]`. With `either`, it is per step if its shape allows that."""
    dtype: type[float] | type[int] | type[bool] | None = float
    """The kind of number, in any precision. None allows any kind."""
    shape: tuple[int | None, ...] | None = ()
    """The sizes after `[N, T]` or `[N]`. A size of None is free, and a shape of None allows any sizes."""
    padding: float | None = None
    """What a join fills the narrower batches with. When unset, steps are padded with 0 and other sizes must agree."""

    def __post_init__(self) -> None:
        if self.per not in ("step", "row", "either"):
            raise UserError(f"The batch field '{self.name}' must be per 'step', 'row' or 'either', not {self.per!r}.")
        if self.dtype not in (*_TYPE_NAMES, None):
            raise UserError(f"The dtype of the batch field '{self.name}' must be float, int, bool or None.")

    def is_per_step(self, values: Tensor, mask: Tensor) -> bool:
        return values.shape[:2] == mask.shape if self.per == "either" else self.per == "step"

    def check(self, values: object, mask: Tensor) -> None:
        """Refuse values that do not fit this declaration in a batch with this mask."""
        if not isinstance(values, Tensor):
            raise UserError(f"The batch field '{self.name}' must be a tensor, not {type(values).__name__}.")
        leading = mask.shape if self.is_per_step(values, mask) else mask.shape[:1]
        rest = values.shape[len(leading) :]
        if values.shape[: len(leading)] != leading or not self._allows(rest):
            sizes = ["..."] if self.shape is None else ["any" if size is None else size for size in self.shape]
            raise UserError(
                f"The batch field '{self.name}' has the shape {list(values.shape)}. It has an entry for each "
                f"{'step' if len(leading) == 2 else 'row'}, so it must be [{', '.join(map(str, [*leading, *sizes]))}]."
            )
        kind = bool if values.dtype == torch.bool else float if values.is_floating_point() else int
        if self.dtype is not None and kind is not self.dtype:
            raise UserError(f"The batch field '{self.name}' must hold {_TYPE_NAMES[self.dtype]}, not {values.dtype}.")
        if values.device != mask.device:
            raise UserError(f"The batch field '{self.name}' is on {values.device}, and the mask is on {mask.device}.")

    def _allows(self, sizes: Sequence[int]) -> bool:
        if self.shape is None:
            return True
        return len(sizes) == len(self.shape) and all(
            wanted in (None, size) for wanted, size in zip(self.shape, sizes, strict=True)
        )

    def join(self, pieces: Sequence[Tensor], masks: Sequence[Tensor]) -> Tensor:
        """The rows of this field in several batches, padded to the widest."""
        fixed_from = 2 if all(map(self.is_per_step, pieces, masks, strict=True)) else 1
        ranks, fixed = {piece.ndim for piece in pieces}, {piece.shape[fixed_from:] for piece in pieces}
        if len(ranks) > 1 or (len(fixed) > 1 and self.padding is None):
            raise UserError(
                f"The batch field '{self.name}' cannot be joined: it has the shapes "
                f"{', '.join(str(list(piece.shape)) for piece in pieces)}. If its size varies, declare its `padding`."
            )
        if len(dtypes := {str(piece.dtype) for piece in pieces}) > 1:
            raise UserError(f"The batch field '{self.name}' cannot be joined: it is {' and '.join(sorted(dtypes))}.")
        widest = [max(sizes) for sizes in zip(*(piece.shape[1:] for piece in pieces), strict=True)]
        padded = [piece.new_full((len(piece), *widest), self.padding or 0) for piece in pieces]
        for target, piece in zip(padded, pieces, strict=True):
            target[tuple(map(slice, piece.shape))] = piece
        return torch.cat(padded)


def check_mask(mask: object) -> None:
    """Refuse a mask unless each row is one or more real steps followed by padding."""
    if not isinstance(mask, Tensor) or mask.ndim != 2 or mask.dtype != torch.bool:
        found = f"{mask.dtype} of shape {list(mask.shape)}" if isinstance(mask, Tensor) else type(mask).__name__
        raise UserError(f"The batch field 'mask' must be an [N, T] tensor of booleans, not {found}.")
    empty, holes = ~mask.any(1), (mask[:, 1:] > mask[:, :-1]).any(1)
    if (empty | holes).any():
        row = int((empty | holes).nonzero()[0])
        if empty[row]:
            raise UserError(f"The batch field 'mask' has no real step in row {row}. Leave such a row out.")
        raise UserError(
            f"The batch field 'mask' has a hole in row {row}. A row's steps come first and its padding last. "
            "Only the policy's own actions are steps: what the environment said belongs in `observations`."
        )
