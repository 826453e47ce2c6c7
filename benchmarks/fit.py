"""python -m benchmarks.fit --train FILE... --test FILE [--model NAME] [--wikitext]"""

import argparse
import itertools
import resource
import time
from pathlib import Path

import entoscope as es
from benchmarks.harness import header, row
from entoscope.text.files import read_lines

parser = argparse.ArgumentParser(description="Fit translators on some text files, and evaluate them on another.")
parser.add_argument("--train", type=Path, nargs="+", required=True)
parser.add_argument("--test", type=Path, required=True)
parser.add_argument("--model", default="gpt2")
parser.add_argument("--max-tokens", type=int, help="to fit on; by default as in fit_translators")
parser.add_argument("--test-tokens", type=int, default=200 * 128)
parser.add_argument("--wikitext", action="store_true", help="test on paragraphs of over 200 characters, space-joined")
parser.add_argument("--save", type=Path, help="a folder for the translators")
arguments = parser.parse_args()

start = time.perf_counter()
limit = {"max_tokens": arguments.max_tokens} if arguments.max_tokens else {}
fitted = es.fit_translators(arguments.model, itertools.chain(*map(read_lines, arguments.train)), **limit)
seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
tokens = fitted.attrs["tokens"] + fitted.attrs["held_out_tokens"]
print(f"Fitted {arguments.model} on {tokens:,} tokens in {seconds:.0f} s, loading included; peak {peak:.1f} GB.")
if arguments.save:
    es.save_translators(fitted, arguments.save)

test = arguments.test
if arguments.wikitext:
    test = " ".join(line for line in read_lines(test) if len(line.strip()) > 200 and not line.strip().startswith("="))
scores = es.evaluate_lenses(arguments.model, test, {"tuned": fitted}, max_tokens=arguments.test_tokens)
header(f"KL in nats, on {scores.attrs['tokens']:,} tokens", "state", *map(str, scores.state.values))
for lens in scores.lens.values:
    row(lens, *(f"{kl:.3f}" for kl in scores.kl.sel(lens=lens).values))
