"""Lenses' results, effects and tokens, in a terminal."""

from collections.abc import Mapping

import numpy as np
import xarray as xr
from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from entoscope.plots.arrange import Grid, title_of
from entoscope.plots.effects import lay_out
from entoscope.plots.heatmap import decimals, largest, numbers
from entoscope.plots.lens import lens_grid
from entoscope.plots.style import LONGEST_LABEL, TOKEN_COLOURS, printable, shorten, show_spaces
from entoscope.text.labels import escape

_STYLES = ("dim", "", "black on #c6dbef", "black on #6baed6", "white on #1764ab", "bold white on #08306b")
_NEGATIVE_STYLES = ("dim", "", "black on #fddbc7", "black on #f4a582", "white on #b2182b", "bold white on #67001f")
_STYLE_FROM = (0.05, 0.15, 0.3, 0.55, 0.8)


def print_lens(result: xr.Dataset, console: Console) -> None:
    """The best token of each cell with its probability; where there is a single column, every rank side by side."""
    down = [str(dim) for dim in result["token"].dims if dim != "top" and result.sizes[dim] > 1]
    grid = lens_grid(result, y=None if "position" in result.coords else down)  # weights make a list, not a grid
    tokens, probability = (grid.values(grid.data[name], "top") for name in ("str_token", "probability"))
    headers, longest = grid.columns.labels, LONGEST_LABEL if console.is_terminal else 1000
    if grid.columns.dims:
        tokens, probability = tokens[..., 0], probability[..., 0]
    else:
        headers = [f"rank {top}" for top in grid.data["top"].values]
        tokens, probability = tokens[:, 0], probability[:, 0]
    cells = [
        [f"{p:.2f} {show_spaces(shorten(token, longest))}" if token else "" for token, p in zip(*row, strict=True)]
        for row in zip(tokens, probability, strict=True)
    ]
    title = title_of(grid.data.drop_vars("target", errors="ignore"), result.attrs)
    _print_table(console, title, grid, headers, cells, probability)
    for index in range(result.sizes.get("target", 0)):
        data = grid.data.isel(target=index)
        probability, ranks = (grid.values(data[name]) for name in ("target_probability", "target_rank"))
        cells = [
            [
                f"{p:{'.2f' if p >= 0.1 else '#.2g'}} #{rank + 1:.0f}" if rank >= 0 else ""
                for p, rank in zip(*row, strict=True)
            ]
            for row in zip(probability, ranks, strict=True)
        ]
        console.print()
        title = f"Target {show_spaces(escape(data['target'].item()))}: probability and rank (#1 is the best)"
        _print_table(console, title, grid, grid.columns.labels, cells, probability)


def print_effects(result: xr.Dataset, console: Console) -> None:
    """The grid of `plot_effects`."""
    grid, z, _, title, subtitle = lay_out(result)
    cells = np.where(np.isnan(z), "", numbers(z, decimals(z)))
    width = max(map(len, cells.flat))
    aligned = [[cell.rjust(width) for cell in row] for row in cells.tolist()]
    headers = [label.rjust(width) for label in grid.columns.labels] if grid.columns.dims else ["effect"]
    across = f", {grid.columns.title} across" if grid.columns.dims else ""
    _print_table(console, f"{title} ({subtitle}){across}", grid, headers, aligned, z / largest(z))


def print_tokens(tables: Mapping[str, xr.Dataset], console: Console) -> None:
    """Each token above its id, on as many lines as that takes."""
    for name, tokens in tables.items():
        console.print(Text(f"{escape(name)}: {tokens.sizes['position']:,} tokens", "bold"), soft_wrap=True)
        rows = [(Text(), Text(style="dim"))]
        for i, (label, token) in enumerate(zip(tokens["str_token"].values, tokens["token"].values, strict=True)):
            label = show_spaces(label)
            width = max(cell_len(label), len(str(token))) + 1
            if rows[-1][0] and rows[-1][0].cell_len + width > console.width:
                rows.append((Text(), Text(style="dim")))
            rows[-1][0].append(label, f"black on {TOKEN_COLOURS[i % 4]}").append(" " * (width - cell_len(label)))
            rows[-1][1].append(f"{token:<{width}}")
        console.print(Text("\n").join(line for pair in rows for line in pair), end="\n\n", soft_wrap=True)


def _print_table(
    console: Console, title: str, grid: Grid, headers: list[str], cells: list[list[str]], shade: np.ndarray
) -> None:
    """In a terminal, columns that do not fit go on in another table below."""
    title = printable(title)  # names come from stores, which anyone may have written
    labels, headers, *cells = (
        list(map(printable, texts)) for texts in ([grid.rows.title, *grid.rows.labels], headers, *cells)
    )
    margin = max(map(cell_len, labels))
    room = max(console.width - margin, 4) if console.is_terminal else 10**9
    widths = [min(max(map(cell_len, column)) + 2, room) for column in zip(headers, *cells, strict=True)]
    depth = np.digitize(np.abs(np.nan_to_num(shade)), _STYLE_FROM)
    shades = np.where(shade < 0, np.array(_NEGATIVE_STYLES)[depth], np.array(_STYLES)[depth])
    styles = [["bold"] * len(headers), *shades.tolist()]
    console.print(Text(title, "bold"), soft_wrap=not console.is_terminal)
    for part in _parts(widths, room):
        lines = [Text()]
        for label, row, row_styles in zip(labels, [headers, *cells], styles, strict=True):
            pieces = [(set_cell_size(f" {row[i]}", widths[i]), row_styles[i]) for i in part]
            lines.append(Text.assemble((" " * (margin - cell_len(label)) + label, "bold"), *pieces))
        if console.is_terminal:
            console.print(Text("\n").join(lines), soft_wrap=True)
        else:
            console.file.writelines(line.plain.rstrip() + "\n" for line in lines)


def _parts(widths: list[int], room: int) -> list[list[int]]:
    parts: list[list[int]] = [[]]
    left = room
    for i, width in enumerate(widths):
        if width > left:
            parts.append([])
            left = room
        parts[-1].append(i)
        left -= width
    return parts
