"""python -m benchmarks.fit [--train FILE...] --test FILE [--model NAME] [--wikitext]"""

import argparse
import itertools
import resource
import time
from pathlib import Path

import torch
from transformer_lens.model_bridge import TransformerBridge

import entoscope as es
from benchmarks.harness import header, medians, row
from entoscope.model.taps import Batch
from entoscope.text.files import read_lines

parser = argparse.ArgumentParser(description="Fit translators on some text files, and evaluate them on another.")
parser.add_argument("--train", type=Path, nargs="+", help="by default, text sampled from the model")
parser.add_argument("--test", type=Path, required=True)
parser.add_argument("--model", default="gpt2")
parser.add_argument("--max-tokens", type=int, help="to fit on; by default as in fit_translators")
parser.add_argument("--test-tokens", type=int, default=200 * 128)
parser.add_argument("--wikitext", action="store_true", help="test on paragraphs of over 200 characters, space-joined")
parser.add_argument("--save", type=Path, help="a folder for the translators")
arguments = parser.parse_args()

model = es.load(arguments.model, device="cpu")
texts = itertools.chain(*map(read_lines, arguments.train)) if arguments.train else None
start = time.perf_counter()
fitted = es.fit_translators(model, texts, max_tokens=arguments.max_tokens)
seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
tokens = fitted.attrs["tokens"] + fitted.attrs["held_out_tokens"]
print(f"Fitted {arguments.model} on {tokens:,} tokens in {seconds:.0f} s, loading excluded; peak {peak:.1f} GB.")
if arguments.save:
    es.save_translators(fitted, arguments.save)

# A pass takes as long on any tokens, so a few batches of random ones stand for all.
bridge = TransformerBridge.boot_transformers(arguments.model, device="cpu", dtype=torch.float32).eval()
ids = torch.randint(model.vocab, (8, min(128, model.context)), generator=torch.Generator().manual_seed(0))
bare = {
    "the plain bridge": lambda: bridge(ids, stop_at_layer=model.n_layers),
    "entoscope's product": lambda: model.run(Batch.of(list(ids.numpy()))),
}
with torch.no_grad():
    times = medians(list(bare.values()), rounds=9)
header("Bare forward passes over as many tokens, with no unembedding", "by", "time", "the fit takes")
for name, each in zip(bare, times, strict=True):
    scaled = each * tokens / ids.numel()
    row(name, f"{scaled:.1f} s", f"{seconds / scaled:.2f}x")

test = arguments.test
if arguments.wikitext:
    test = " ".join(line for line in read_lines(test) if len(line.strip()) > 200 and not line.strip().startswith("="))
scores = es.evaluate_lenses(model, test, {"tuned": fitted}, max_tokens=arguments.test_tokens)
header(f"KL in nats, on {scores.attrs['tokens']:,} tokens", "state", *map(str, scores.state.values))
for lens in scores.lens.values:
    row(lens, *(f"{kl:.3f}" for kl in scores.kl.sel(lens=lens).values))
