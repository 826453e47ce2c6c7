"""A lens's result as a grid."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from entoscope.errors import require_count
from entoscope.plots import style
from entoscope.plots.arrange import Dims, Grid, arrange, title_of
from entoscope.plots.heatmap import BLUES, heatmap, numbers, places
from entoscope.plots.style import Spec

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_MOST_IN_HOVER = 100


def plot_lens(
    result: xr.Dataset, *, top: int = 0, value: str = "probability", x: Dims = None, y: Dims = None
) -> "Figure":
    """A grid of the tokens of rank `top`, with the whole top-k in the hover.

    `value` is the variable that colours the cells: `probability` (on a fixed scale of 0 to 1), `logit`, `entropy`,
    `kl`, `target_rank` or any other. `x` and `y` each name one or more dimensions; those left over share the rows.

    Example:
        >>> cache = es.record("gpt2", "Japan has Tokyo, and France has", layer=[8, 9], position=-1)
        >>> figure = es.plot_lens(es.logit_lens(es.activations(cache, "resid.post"), cache))
        >>> figure.data[0].text.tolist()  # the cells' labels
        [['␣Paris'], ['␣Paris']]
    """
    return style.figure(lens_specs(result, [top], "target_rank" if value == "rank" else value, x, y)[0])


def lens_grid(result: xr.Dataset, value: str = "probability", x: Dims = None, y: Dims = None) -> Grid:
    """The result may have been masked, or averaged, which leaves it no tokens."""
    require_result(result, value)
    x, y = ([dims] if isinstance(dims, str) else dims for dims in (x, y))
    if "top" in (*(x or ()), *(y or ())) and "top" in result.dims:  # each rank is then a cell of its own
        result = result.rename(top="rank")
        x, y = (dims and [{"top": "rank"}.get(dim, dim) for dim in dims] for dims in (x, y))
    result = (result if "top" in result.dims else result.expand_dims("top")).compute()
    filled = result[value].notnull()
    if "str_token" in result:
        filled = (result["str_token"].fillna("") != "") | filled
    return arrange(result, filled.any("top") if "top" in filled.dims else filled, x, y)


def require_result(result: Any, value: str) -> None:
    if not isinstance(result, xr.Dataset):
        raise ValueError(f"A {type(result).__name__} was given where a lens's result is needed. Pass the Dataset.")
    numeric = [name for name, variable in result.items() if variable.dtype.kind == "f" and name != "token"]
    if value not in numeric:
        raise ValueError(
            f"This result has no {value!r} to show. Use one of {numeric}, or ask the lens for it with targets=, "
            "token_sets= or measures=."
        )


def lens_specs(
    result: xr.Dataset, tops: Iterable[int], value: str = "probability", x: Dims = None, y: Dims = None
) -> list[Spec]:
    """A grid for each of `tops`. They share one hover."""
    grid = lens_grid(result, value, x, y)
    data, hover = grid.data, _hover(grid, value)
    tokens = grid.values(data["str_token"], "top") if "str_token" in data else None
    colour = grid.values(data[value], "top")
    apart = tokens is not None and "top" not in result[value].dims and "top" in result.dims
    subtitle = f"The text is the lens's own token; the colour is the {value.replace('_', ' ')}." if apart else ""
    specs = []
    for top in tops:
        top = require_count("top", top, 0, data.sizes["top"] - 1)
        title = title_of(data, data.attrs) + (f", rank {data['top'].values[top]}" if data["top"].values[top] else "")
        z, colours = _colours(value, colour[..., top])
        specs.append(
            heatmap(grid, title, z, hover, None if tokens is None else tokens[..., top], colours, subtitle=subtitle)
        )
    return specs


def _hover(grid: Grid, value: str) -> list[list[str]]:
    data = grid.data
    hover = "<b>" + places(grid) + "</b>"
    if "input_str_token" in data.coords and data["input_str_token"].dims:
        hover = hover + "<br>input: " + style.token_markup(grid.values(data["input_str_token"]))
    has_tokens = {"str_token", "probability"} <= set(data)
    if "top" not in data[value].dims or not has_tokens:
        shown = numbers(grid.values(data[value].isel(top=0, missing_dims="ignore")), ".6g")
        hover = hover + f"<br>{style.as_text(value.replace('_', ' '))}: " + shown
    if not has_tokens:
        return hover.tolist()
    best = data.isel(top=slice(_MOST_IN_HOVER))
    cut = grid._replace(data=best)
    lines = (
        numbers(cut.values(best["probability"], "top"))
        + "  "
        + style.token_markup(cut.values(best["str_token"], "top"))
    )
    if value == "logit":
        lines = lines + "  (logit " + numbers(cut.values(best["logit"], "top"), ".4g") + ")"
    return [["<br>".join(cell) for cell in row] for row in np.dstack([hover, lines]).tolist()]


def _colours(value: str, z: np.ndarray) -> tuple[np.ndarray, Spec]:
    bar: Spec = {"title": {"text": style.as_text(value.replace("_", " ")), "side": "right"}}
    colours: Spec = {"colorscale": BLUES, "colorbar": bar}
    if value in ("probability", "target_probability", "set_probability"):
        return z, colours | {"zmin": 0, "zmax": 1}
    if value == "target_rank":
        bar |= {"tickvals": list(range(7)), "ticktext": [f"{10**power:,}" for power in range(7)]}
        bar["title"]["text"] = "target rank + 1"
        z = np.log10(z + 1)
        return z, colours | {"zmin": 0, "zmax": float(np.nanmax(z, initial=1)), "reversescale": True}
    return z, colours
