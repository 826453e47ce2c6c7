"""Results as tables, and as CSV."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

# Spreadsheets may trim leading spaces, and some take the full-width signs too. A lone sign is no formula.
_FORMULA = "\\s*[-=+@\uff0d\uff1d\uff0b\uff20]."


def result_table(result: xr.Dataset) -> pd.DataFrame:
    """One line for each row of `result` that lies within its prompt, with negative positions resolved."""
    sizes = {dim: size for dim, size in result["token"].sizes.items() if dim != "top"}

    def flat(variable: xr.DataArray) -> np.ndarray:
        return variable.variable.set_dims(sizes).values.ravel()

    columns: dict[str, Any] = {}
    for axis in ("layer", "head", "expert", "neuron", "position"):
        if axis in result.coords:
            labels = result[axis]
            if axis == "position":
                labels = labels + result["prompt_length"] * (labels < 0)
            columns[f"source_{axis}"] = flat(labels)
    if "mark" in result.coords:
        columns["source_mark"] = flat(result["mark"])
    columns["source_activation"] = flat(result["site"])
    columns |= rank_columns(result, tuple(sizes))
    for name in ("target_probability", "target_rank") if "target" in result.dims else ():
        columns |= {f"{name}_{i}": flat(result[name].isel(target=i)) for i in range(result.sizes["target"])}
    table = pd.DataFrame(columns | ({"edit": result.attrs["edit_title"]} if "edit_title" in result.attrs else {}))
    return table[flat(result["input_token"]) >= 0] if "input_token" in result.coords else table


def effects_table(result: xr.Dataset) -> pd.DataFrame:
    """One line for each cell of one prompt's sweep."""
    dims = list(result["effect"].dims)
    beside = ("layer", "head", "expert", "neuron", "position", "input_str_token")
    varying = [name for name in beside if name in result.coords and result[name].dims and name not in dims]
    names = ["site", *dims, *varying, "effect", "patched"]
    return result.to_dataframe(dims).reset_index()[names]


def rank_columns(result: xr.Dataset, dims: tuple[Hashable, ...]) -> dict[str, np.ndarray]:
    names, count = ("token", "str_token", "probability"), result.sizes["top"]
    values = {name: result[name].transpose(*dims, "top").values.reshape(-1, count) for name in names}
    return {f"{name}_{i}": values[name][:, i] for i in range(count) for name in names}


def csv_text(table: pd.DataFrame) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    safe = {}
    for name in table.select_dtypes(exclude="number"):
        text = table[name].astype(str)
        safe[name] = text.mask(text.str.match(_FORMULA), "'" + text)
    return table.assign(**safe).to_csv(index=False, lineterminator="\n")
