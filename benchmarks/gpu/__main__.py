"""Run the device tests and the `gpu` benchmark, and write one report. Without a GPU the models are tiny.

TRL is a second peer for GRPO, if it is installed.
"""

import argparse
import os
import platform
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch
from clock import HERE
from compare import measure
from gpu.workloads import DEVICE, GROUP_SIZE, WORKLOADS, save_random_model

MOST_TEST_PROCESSES = 12


def run_tests():
    """Whether they passed, and what pytest said."""
    processes = min(os.cpu_count(), MOST_TEST_PROCESSES)
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "device", f"-n={processes}", "tests/device"]
    result = subprocess.run(command, cwd=HERE.parent, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    passed = result.returncode == 0
    return passed, result.stdout.splitlines()[-1] if passed else result.stdout


def benchmark_rows(name, models, small):
    workload = WORKLOADS[name].sized(small)
    if not (models / workload.shape).exists():
        save_random_model(workload.shape, models / workload.shape)
        torch.cuda.empty_cache()
    has_trl = find_spec("trl") and workload.algorithm == "grpo" and not workload.lora
    for side in ["alignrl", "generate", *(["trl"] if has_trl else [])]:
        found = measure([sys.executable, "-m", "gpu.sides", side, name, models, *(["--small"] if small else [])])[name]
        speed = workload.prompts * GROUP_SIZE * found["length"] / found["seconds"]
        if side == "alignrl":
            ours = speed
        memory = found["device_GB"] or found["GB"]
        cells = [f"{found['seconds']:.2f}", f"{found['first']:.2f}", f"{speed:,.0f}", f"{memory:.1f}"]
        yield f"| {name} | {workload.shape} | {side} | {' | '.join(cells)} | {ours / speed:.2f} |"


def main(names, report, tests):
    os.environ["HF_HUB_OFFLINE"], started, passed = "1", time.monotonic(), True
    report.parent.mkdir(parents=True, exist_ok=True)
    with report.open("w") as file, tempfile.TemporaryDirectory() as models:

        def write(text):
            for stream in (file, sys.stdout):
                print(text, file=stream, flush=True)

        hardware = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "the CPU, with tiny models"
        libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers"))
        write(f"# alignrl on {hardware}\n\nPython {platform.python_version()}, {libraries}\n")
        if tests:
            passed, output = run_tests()
            write(f"## Tests\n\n```\n{output}\n```\n")
        write("## Benchmark\n")
        write("| workload | shape | side | iteration, s | the first, s | tokens/s | peak GB | alignrl's lead |")
        write("|---" * 8 + "|")
        for name in names:
            for row in benchmark_rows(name, Path(models), small=DEVICE.type == "cpu"):
                write(row)
        write(f"\nAll of this took {time.monotonic() - started:.0f} s.")
    print(f"The report is in {report}")
    return 0 if passed else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser("gpu", description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--report", type=Path, default=HERE.parent / "runs/gpu-report.md")
    parser.add_argument("--no-tests", dest="tests", action="store_false")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - WORKLOADS.keys():
        parser.error(f"no workload {', '.join(unknown)}")
    sys.exit(main(arguments.workloads or WORKLOADS, arguments.report, arguments.tests))
