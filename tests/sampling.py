"""A few cases of a matrix are quick, and the rest are slow."""

import pytest

# A fused projection, a parallel block, and grouped heads with a gate, a window, caps and extra norms.
DECODERS = ("GPT-2", "GPT-NeoX", "Gemma-2")


def sample(cases, quick=DECODERS):
    """All of `cases`, for `parametrize`."""
    assert set(quick) <= set(cases)
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]
