"""Running a config."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

from entoscope.configs.collector import Collector
from entoscope.configs.config import LensInput
from entoscope.configs.files import as_entry
from entoscope.configs.reading import read_rows
from entoscope.configs.rows import MOST_ROWS, Rows, find_rows
from entoscope.configs.sources import CacheSource, ModelSource
from entoscope.errors import require_count
from entoscope.files import file_in_the_way
from entoscope.kernels.devices import Device


@dataclass(frozen=True)
class Plan:
    """What a run would read, how many forward passes that takes, and a hash of the weights."""

    index: pd.DataFrame
    forward_passes: int
    fingerprint: str


class Lens:
    """Runs configs on a model, in any form that `record` takes, or on a cache.

    `tokenizer` and `device` are as in `record`.

    Example:
        >>> source = es.ModelLocatorConfig("resid.post", ["layer"], filter={"layer": [9, 11], "position": -1})
        >>> run = es.LensInput(es.LensConfig(method="logit_lens", source=source), "Japan has Tokyo, and France has")
        >>> es.Lens("gpt2").apply(run, return_collector=True, verbose=False).result["str_token_0"].tolist()
        [' Paris', ' Paris']
    """

    def __init__(self, model: Any, *, tokenizer: Any = None, device: Device = None) -> None:
        self.model, self._tokenizer, self._device = model, tokenizer, device

    def plan(self, input: LensInput) -> Plan:
        """The rows that `apply` would read. It runs nothing, and fetches no translators."""
        source, rows = self._prepare(input)
        return Plan(rows.index(), source.forward_passes, source.origin["fingerprint"])

    def apply(
        self,
        input: LensInput,
        save_dir: str | os.PathLike[str] | None = None,
        return_collector: bool = False,
        verbose: bool = True,
    ) -> Collector | None:
        """Run `input`. With `save_dir`, write result.csv, result.html and config.json there."""
        folder = None if save_dir is None else Path(save_dir)
        if folder and (file := file_in_the_way(folder)):
            raise NotADirectoryError(
                f"{file} is a file, so results cannot be saved in {folder}. Choose another folder."
            )
        source, rows = self._prepare(input)
        cache = source.cache(rows, None if verbose else False)
        collector = Collector(read_rows(input.config, rows, cache, source.prompt, self._device), rows)
        if folder:
            collector.save(folder, as_entry(folder.resolve().name, input, source.origin))
        if verbose:
            print(f"{len(rows):,} rows read" + (f", and saved in {folder}" if folder else ""), file=sys.stderr)
        return collector if return_collector else None

    def _prepare(self, input: LensInput) -> tuple[ModelSource | CacheSource, Rows]:
        if not isinstance(input, LensInput):
            raise ValueError(f"A {type(input).__name__} cannot be run. Pass LensInput(config, prompt).")
        if isinstance(self.model, xr.DataTree):
            source: ModelSource | CacheSource = CacheSource(self.model, input)
        else:
            source = ModelSource(self.model, input, self._tokenizer, self._device)
        rows = find_rows(input.config.source, source.extents)
        require_count("top_k", input.config.top_k, 1, min(source.vocab, 10 * MOST_ROWS // len(rows)))
        return source, rows
