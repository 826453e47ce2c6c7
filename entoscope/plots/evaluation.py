"""Lenses compared, state by state."""

from typing import TYPE_CHECKING

import xarray as xr

from entoscope.plots import style
from entoscope.plots.arrange import describe, slices
from entoscope.plots.models import with_model_names

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_TITLES = {
    "kl": "KL from the final prediction (nats)",
    "cross_entropy": "cross-entropy (nats)",
    "top1": "agreement with the final best token",
}


def plot_evaluation(scores: xr.Dataset | xr.DataArray, *, value: str = "kl") -> "Figure":
    """A line for each lens in the result of `evaluate_lenses` or `fit_translators`.

    `value` is "kl", "cross_entropy" or "top1".

    Example:
        >>> figure = es.plot_evaluation(es.evaluate_lenses("gpt2", "The kettle is on the stove."))
        >>> [(line.name, len(line.x)) for line in figure.data]  # a point for each state
        [('logit', 12)]
    """
    if isinstance(scores, xr.DataArray) and scores.name in _TITLES:
        scores, value = scores.to_dataset(), str(scores.name)
    if value not in _TITLES or not isinstance(scores, xr.Dataset) or value not in scores:
        raise ValueError(
            f"There is no {value!r} to draw. Pass the result of evaluate_lenses, and one of {list(_TITLES)}."
        )
    values = scores[value] if "lens" in scores[value].dims else scores[value].expand_dims("lens")
    dims = [dim for dim in ("model", "lens") if dim in values.dims]
    lines = [
        style.line(", ".join(describe(line, dims, bare=dims)), line["state"].values, line.values, i)
        for i, line in enumerate(slices(with_model_names(values), dims))
    ]
    name = scores.attrs.get("model_name") or scores.attrs.get("base_model_name_or_path", "")
    scale = {"range": [0, 1]} if value == "top1" else {"type": "log", "dtick": "D2", "minorloglabels": "complete"}
    axes: style.Spec = {
        "xaxis": style.index_axis("state", scores["state"].values),
        "yaxis": style.axis(_TITLES[value], **scale),
    }
    layout = style.layout(
        "Lenses" if "model" in dims else f"Lenses on {name}", hovermode="x unified", showlegend=True, height=420, **axes
    )
    return style.figure({"data": lines, "layout": layout})
