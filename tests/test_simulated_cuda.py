"""With no GPU, the CUDA tests run on a simulated one."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

CUDA_TESTS = ["tests/test_cuda.py", "tests/kernels", "tests/analyses"]


@pytest.mark.slow
@pytest.mark.skipif(
    sys.platform != "linux" or not torch.__version__.startswith("2.13.") or torch.backends.cuda.is_built(),
    reason="the simulation depends on the internals of torch 2.13's CPU build for Linux",
)
def test_the_cuda_path_on_a_simulated_device():
    command = [sys.executable, "-m", "pytest", "-q", "-n0", "-p", "tests.simulated_cuda", *CUDA_TESTS]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout
