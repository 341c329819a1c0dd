import pytest
from torch.testing import assert_close

from tests.optimizers import sharded
from tests.processes.launch import torchrun


@pytest.mark.slow
def test_state_moves_between_one_process_and_two_with_shards(tmp_path):
    for name in sharded.CHOICES:
        sharded.train(name, [0, 1], save=tmp_path / name / "one")
    assert torchrun(sharded.__file__, tmp_path, cwd=tmp_path).returncode == 0
    for name in sharded.CHOICES:
        assert_close(sharded.train(name, [4, 5], load=tmp_path / name / "two"), sharded.train(name, range(6)))
