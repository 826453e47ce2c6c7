"""Fitting a Jacobian lens. The model is cut to its first blocks, since each further block costs both sides the same."""

import functools
import tempfile

import numpy as np
import torch
from transformer_lens.tools.analysis.jacobian_lens import JacobianLens
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.harness import against, header, row, seconds, show
from benchmarks.product import on_our_product
from benchmarks.setting import Setting
from entoscope.fitting.jacobian import fit_jacobian

BLOCKS, TOKENS, DIM_BATCHES = 2, 128, (2, 4, 8, 16)


def main(setting: Setting) -> None:
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_pretrained(setting.name, num_hidden_layers=BLOCKS).save_pretrained(folder)
        AutoTokenizer.from_pretrained(setting.name).save_pretrained(folder)
        _race(Setting(folder, None), setting.text[: 16 * TOKENS])


def _race(cut: Setting, text: str) -> None:
    model, ids = cut.model, cut.bridge.to_tokens(text)[0, :TOKENS].numpy()
    found: dict[int | None, np.ndarray] = {}

    def ours() -> None:
        found[None] = fit_jacobian(model, [ids], False)["weight"].values + np.eye(model.d_model)

    def theirs(size: int) -> None:
        lens = JacobianLens.fit(
            cut.bridge, [text], corpus="benchmark", dim_batch=size, max_seq_len=TOKENS, show_progress=False
        )
        found[size] = torch.stack([lens.jacobians[layer] for layer in lens.source_layers]).numpy()

    model.verify()
    before = seconds(ours)
    peer, best = min((seconds(functools.partial(theirs, size)), size) for size in DIM_BATCHES)
    helped = seconds(on_our_product(functools.partial(theirs, best)))
    time = (before + seconds(ours)) / 2
    gap = np.max(np.linalg.norm(found[None] - found[best], axis=(1, 2)) / np.linalg.norm(found[best], axis=(1, 2)))
    np.testing.assert_array_less(gap, 2e-3)
    columns = "work", "entoscope", "`JacobianLens.fit`", "speed-up", "on our product", "speed-up", "relative difference"
    header(f"A Jacobian lens of the first {BLOCKS} blocks", *columns)
    row(f"{len(ids)} tokens, the peer at `dim_batch={best}`", show(time), *against(time, peer, helped), f"{gap:.0e}")
