"""python -m benchmarks [SUITE]... [--model NAME] [--text FILE] [--torch-product]"""

import argparse
import importlib
import os
import platform
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.product import use_torchs_product
from benchmarks.setting import Setting

SUITES: tuple[str, ...] = ("stream", "patching", "gradients", "recording", "contexts", "corpus_lenses", "components")
SUITES += ("kinds", "edits", "jacobian", "configs", "stores", "questions", "tokens", "breadth", "everything", "memory")

parser = argparse.ArgumentParser(description="Time entoscope and its peers side by side on the CPU.")
parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}; by default all")
parser.add_argument("--model", default="gpt2")
parser.add_argument("--text", type=Path, help="running text; by default Python's own documentation")
parser.add_argument("--torch-product", action="store_true", help="entoscope takes torch's matrix product, not oneDNN's")
arguments = parser.parse_args()
if unknown := set(arguments.suites) - set(SUITES):
    parser.error(f"unknown suite {unknown.pop()!r}: choose from {', '.join(SUITES)}")

os.environ["CUDA_VISIBLE_DEVICES"] = ""
torch.set_grad_enabled(False)
if arguments.torch_product:
    use_torchs_product()
setting = Setting(arguments.model, arguments.text)
libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformer_lens", "transformers"))
print(f"{setting.name} on {torch.get_num_threads()} threads of {platform.machine()}; {libraries}")
for suite in arguments.suites or SUITES:
    importlib.import_module(f"benchmarks.{suite}").main(setting)
