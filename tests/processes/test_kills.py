import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.processes import kills


@pytest.mark.slow
def test_runs_killed_at_random_moments_resume_exactly():
    # A process has one fork server, and an earlier test may have started ours with no library loaded.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        met = fresh.submit(kills.main, kills=10).result()
    assert met.total() == 30
    assert any("checkpoint write" in moment for _, moment in met)
