"""The model that a run starts from, kept safe from whatever happens to its files while the run goes on."""

import copy
import io
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor, nn

from alignrl import UserError
from alignrl_text.model.loading import hub_revision


class StartingModel:
    """Gives fp32 copies of a model as it was loaded: for the reference, a critic and the export, maybe hours later."""

    def __init__(self, model: Any, source: Any, load: Callable[..., Any], digest_of: Callable[[Any], str]) -> None:
        """`load` made the model from the source, and takes a `revision`."""
        self.digest, self._digest_of = digest_of(model), digest_of
        revision = hub_revision(source)
        # The hub's cache never rewrites a commit's files. A folder or an object may change at any time.
        self._load = partial(load, revision=revision) if revision else _Snapshot(model).restore

    def copy(self) -> Any:
        model = self._load()
        if self._digest_of(model) != self.digest:
            raise UserError("The starting model, task.model, has changed since the run began. Restore it, and resume.")
        return model

    @contextmanager
    def unrounded(self, *copies: Sequence[nn.Parameter]) -> Iterator[None]:
        """Give frozen weights that are stored in bf16 their fp32 values. Each list is a copy's `parameters()`."""
        rounded = [weights for weights in copies if any(weight.dtype == torch.bfloat16 for weight in weights)]
        with ExitStack() as stack:
            if rounded:
                for original, *weights in zip(self.copy().parameters(), *rounded, strict=True):
                    for weight in weights:
                        if weight.dtype == torch.bfloat16:
                            weight.data = original.data.to(weight.device)
                            stack.callback(_round, weight)
            yield


def _round(weight: nn.Parameter) -> None:
    weight.data = weight.data.bfloat16()


class _Snapshot:
    """A model whose weights wait in a nameless temporary file, or in memory if there is no room for one."""

    def __init__(self, model: nn.Module) -> None:
        self.skeleton = _with_weights(model, [torch.empty_like(weight, device="meta") for weight in model.parameters()])
        try:
            with ExitStack() as stack:
                self._write(model, stack.enter_context(tempfile.TemporaryFile()))
                weakref.finalize(self, stack.pop_all().close)
        except OSError:
            self._write(model, io.BytesIO())

    def _write(self, model: nn.Module, file: IO[bytes]) -> None:
        self.file: Any = file
        self.dtypes = []
        for weight in model.parameters():
            stored = _narrowest(weight.detach().cpu().contiguous())
            file.write(_bytes_of(stored))
            self.dtypes.append(stored.dtype)
        file.flush()

    def restore(self) -> nn.Module:
        self.file.seek(0)
        weights = []
        for blank, dtype in zip(self.skeleton.parameters(), self.dtypes, strict=True):
            stored = torch.empty(blank.shape, dtype=dtype)
            self.file.readinto(_bytes_of(stored))
            weights.append(stored.to(blank.dtype))
        return _with_weights(self.skeleton, weights)


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


def _narrowest(weight: Tensor) -> Tensor:
    """In bf16 if that loses nothing, as with most published models: the low half of each fp32 is then zero."""
    if weight.dtype != torch.float32 or np.bitwise_or.reduce(weight.numpy().view(np.uint32), None) & 0xFFFF:
        return weight
    return weight.bfloat16()


def _with_weights(model: nn.Module, weights: Sequence[Tensor]) -> nn.Module:
    """A deep copy with these in place of the model's parameters. What was tied stays tied."""
    pairs = zip(model.parameters(), weights, strict=True)
    return copy.deepcopy(model, {id(old): nn.Parameter(new, old.requires_grad) for old, new in pairs})
