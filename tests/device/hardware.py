import pytest

from alignrl.system.hardware import pick_device

DEVICE = str(pick_device("auto"))
needs_cuda = pytest.mark.skipif(not DEVICE.startswith("cuda"), reason="needs a CUDA device")
