"""`tokenize`, against the bare tokenizer."""

import itertools
import textwrap

import numpy as np
from transformers import AutoTokenizer

import entoscope as es
from benchmarks.harness import agree, header, medians, row, show
from benchmarks.setting import Setting


def main(setting: Setting) -> None:
    tokenizer = AutoTokenizer.from_pretrained(setting.name)
    lines = list(itertools.islice(itertools.cycle(textwrap.wrap(setting.text, 100)), 10_000))
    works = [
        lambda: es.tokenize(tokenizer, lines, prepend_bos=False),
        lambda: tokenizer(lines, add_special_tokens=False),
    ]
    ours = works[0]()
    agree(ours.token.values[ours.attention_mask.values], np.concatenate(works[1]()["input_ids"]), 0)
    times = medians(works)
    header("Tokenizing", "work", "entoscope", "the bare tokenizer, with no padding or offsets", "ratio")
    row("10,000 lines", *map(show, times), f"{times[0] / times[1]:.2f}")
