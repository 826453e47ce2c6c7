"""What a run gives back, and the files that it writes."""

import functools
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
import xarray as xr

from entoscope.configs.reading import as_grid
from entoscope.configs.rows import Rows
from entoscope.configs.table import csv_text, rank_columns
from entoscope.files import replacing
from entoscope.plots.heatmap import MOST_CELLS
from entoscope.plots.lens import lens_specs
from entoscope.plots.page import page
from entoscope.plots.style import Spec, figure

if TYPE_CHECKING:
    from plotly.graph_objects import Figure


class Collector:
    """The result of a run: as a table, as an xarray Dataset, and as a grid for each rank."""

    def __init__(self, by_row: xr.Dataset, rows: Rows) -> None:
        self._by_row, self._rows = by_row, rows

    @functools.cached_property
    def result(self) -> pd.DataFrame:
        """The rows of result.csv."""
        sources = self._rows.index().add_prefix("source_").assign(source_activation=self._by_row["site"].item())
        return pd.concat([sources, pd.DataFrame(rank_columns(self._by_row, ("row",)))], axis=1)

    @functools.cached_property
    def dataset(self) -> xr.Dataset:
        """The lens's Dataset, over the axes of `location`; over `row` if the rows are scattered thinly or repeat."""
        return as_grid(self._by_row, self._rows)

    @functools.cached_property
    def figures(self) -> dict[int, "Figure"]:
        return {rank: figure(spec) for rank, spec in enumerate(self._specs())}

    def _specs(self) -> list[Spec]:
        data = self.dataset
        if "row" in data.dims:
            parts = (f"{axis[0].upper()}" + data[axis].to_series().astype(str) for axis in self._rows.codes)
            data = data.assign_coords(row=functools.reduce(lambda a, b: a + " " + b, parts).to_numpy(dtype=object))
        return lens_specs(data, range(data.sizes["top"]))

    def save(self, folder: Path, entry: dict[str, Any]) -> None:
        """Write result.csv, result.html and config.json: all three, or none."""
        cells = self.dataset["token"].size
        drawable = cells <= MOST_CELLS * min(self.dataset.sizes["top"], 10)
        texts = {
            "result.csv": csv_text(self.result),
            "result.html": page(self._specs()) if drawable else _TOO_LARGE.format(cells),
            "config.json": json.dumps(entry, indent=2) + "\n",
        }
        with replacing(*(folder / name for name in texts)) as drafts:
            for draft, text in zip(drafts, texts.values(), strict=True):
                draft.write_text(text, encoding="utf-8", newline="")


_TOO_LARGE = "<!DOCTYPE html>\n<p>These grids have {:,} cells, too many to draw. See result.csv, or add a filter.</p>\n"
