"""A figure as a picture for a paper."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

from entoscope.errors import first_line, require_count
from entoscope.files import replacing
from entoscope.plots import style
from entoscope.plots.page import policy, save_html
from entoscope.plots.paths import require_place

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_PNG_SCALE = 3  # 288 dots to the inch
_LONGEST_BY_DEFAULT = 6_000  # dots
_AROUND_A_GRID = 350  # pixels, with long labels
_LONGEST, _LARGEST = 65_535, 16_384**2  # a browser's canvas, in dots


def save_figure(
    figure: "Figure", path: str | os.PathLike[str], *, width: int | None = None, height: int | None = None
) -> None:
    """Write a figure as .png, .svg, .pdf or .html, with no network. The pictures need kaleido and Chrome or Chromium.

    `width` and `height` are in pixels of 1/96 inch, and a PNG has three dots to each. By default they are the figure's,
    and a large PNG has fewer dots to each, down to one, to stay within 6,000.

    Example:
        >>> from pathlib import Path
        >>> es.save_figure(es.plot_attention(es.causal_mask([[1, 1, 1]])), "mask.svg", width=400, height=400)
        >>> Path("mask.svg").read_bytes()[:4]
        b'<svg'
    """
    from plotly.graph_objects import Figure

    if not isinstance(figure, Figure):
        raise ValueError(f"This {type(figure).__name__} is not a figure. Pass one that plot_lens or its kin made.")
    require_place("path", path)
    kind = Path(path).suffix.lower().removeprefix(".")
    if kind not in ("png", "svg", "pdf", "html", "htm"):
        raise ValueError(f"path={str(path)!r} names no format of figure. End it in .png, .svg, .pdf or .html.")
    given = {"width": width, "height": height}
    size = {name: require_count(name, value, 100, 20_000) for name, value in given.items() if value is not None}
    scale = _PNG_SCALE if kind == "png" else 1.0
    if size and figure.layout.meta == style.TYPESET:  # its boxes would no longer fit their text
        if len(size) > 1 or kind.startswith("htm"):
            raise ValueError(
                "A figure of text keeps its shape. Give a picture either width or height, and a page neither; "
                "plot_text's line_length sets the shape."
            )
        name, pixels = size.popitem()
        scale *= pixels / figure.layout[name]
    figure = Figure(figure).update_layout(size)
    if kind.startswith("htm"):
        save_html(figure, path)
        return
    options = {"width": figure.layout.width or 700, "height": figure.layout.height or 500}
    for name, cells in _cells(figure).items():  # a browser drops cells that are thinner than a pixel
        least = cells + min(cells, _AROUND_A_GRID)
        if size.get(name, least) < least:
            what = "columns" if name == "width" else "rows"
            raise ValueError(
                f"{name}={size[name]} would lose some of this grid's {cells:,} {what}. "
                f"Give {least:,} or more, or draw a part of it."
            )
        options[name] = max(options[name], least)
    if kind == "png" and width is None and height is None:
        scale = min(scale, max(_LONGEST_BY_DEFAULT / max(options.values()), 1))
    dots = [round(options[name] * scale) for name in given]
    if kind == "png" and (max(dots) > _LONGEST or dots[0] * dots[1] > _LARGEST):
        raise ValueError(f"A PNG of {dots[0]:,} by {dots[1]:,} dots is more than a browser draws. Use .svg or .pdf.")
    picture = _drawn(figure, options | {"format": kind, "scale": scale})
    with replacing(Path(path)) as (draft,):
        draft.write_bytes(picture)


def _cells(figure: "Figure") -> dict[str, int]:
    """The most cells that any grid has across and down."""
    grids = [each for each in figure.select_traces({"type": "heatmap"}) if each.x is not None and each.y is not None]
    return {"width": max(len(each.x) for each in grids), "height": max(len(each.y) for each in grids)} if grids else {}


def _drawn(figure: "Figure", options: dict[str, Any]) -> bytes:
    try:
        import kaleido
        from kaleido.errors import BrowserClosedError, BrowserFailedError, ChromeNotFoundError, KaleidoError
    except ImportError as error:
        raise ImportError(
            f"A .{options['format']} is drawn by kaleido, which is missing or too old. Run "
            "`pip install --upgrade kaleido`, or save the figure as .html."
        ) from error
    page = kaleido.PageGenerator(plotly=str(files("plotly") / "package_data" / "plotly.min.js"), mathjax=False)
    page.header += policy(scripts="file:")
    try:
        # In a thread, as a notebook has its own event loop. calc_fig_sync drops our page if a server is running.
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(asyncio.run, kaleido.calc_fig(figure, options, kopts={"page_generator": page})).result()
    except (ChromeNotFoundError, BrowserFailedError, BrowserClosedError) as error:
        raise RuntimeError(
            f"A .{options['format']} is drawn in Chrome or Chromium, and none could be run. Install one, as with "
            "`kaleido_get_chrome` or `apt install chromium`, and check BROWSER_PATH if it is set; or save as .html."
        ) from error
    except (KaleidoError, TimeoutError) as error:
        raise RuntimeError(f"The browser did not draw this figure: {first_line(error)} Save it as .html.") from error
