"""Comparing runs."""

from safetensors.torch import load_file
from torch.testing import assert_close


def untimed(run):
    return [{name: value for name, value in line.items() if name != "seconds"} for line in run.metrics]


def weights(run):
    found = {file.name: load_file(file) for file in (run.path / "model").glob("*.safetensors")}
    assert found
    return found


def meaningful_weights(run):
    """Without GPT-2's bias of the keys. It has no effect, so its gradient is rounding alone, which Adam scales up."""
    found = weights(run)
    for tensors in found.values():
        for name in [name for name in tensors if name.endswith("c_attn.bias")]:
            tensors[name] = tensors[name].view(3, -1)[::2]
    return found


def assert_same_run(first, second):
    assert_same_training(first, second)
    assert first.summary == second.summary
    assert first.validation == second.validation


def assert_same_training(first, second):
    """Whether or not either run validated."""
    assert untimed(first) == untimed(second)
    assert first.samples == second.samples
    of_validation = dict.fromkeys(["best", "stopped_early"])
    assert first.summary | of_validation == second.summary | of_validation
    assert_close(weights(first), weights(second), atol=0, rtol=0)
