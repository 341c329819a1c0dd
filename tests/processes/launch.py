import subprocess
import sys
from pathlib import Path

import psutil

from tests.installing import with_path

ROOT = Path(__file__).parents[2]
HANG_SECONDS = 900


def torchrun(*arguments, cwd):
    """Two real processes, which talk over loopback."""
    loopback = next(name for name in psutil.net_if_addrs() if name.startswith("lo"))
    launcher = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    result = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launcher, *map(str, arguments)],
        cwd=cwd,
        env=with_path(ROOT, ROOT / "plugins") | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback},
        capture_output=True,
        text=True,
        timeout=HANG_SECONDS,
    )
    print(result.stderr, file=sys.stderr)  # pytest shows it if the test fails
    return result
