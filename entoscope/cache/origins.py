"""Noticing labels that arithmetic has made untrue.

xarray drops a coordinate on which two operands disagree, but then takes it from the next operand. So a sum of two heads
has no `head` label, and a sum of three has the last one's. Such a label is told by its place: a selection's coordinates
end with `model` and `site`, and one that was taken back comes after them.
"""

import xarray as xr

from entoscope.sites import SITES, Site

_LAST = ("model", "site")
# An encoding outlives selection, but not an array's arithmetic, nor a coordinate's being assigned or stored.
_MARK = {"source": "entoscope"}


def marked(x: xr.DataArray) -> xr.DataArray:
    """`x`, a new array whose labels are all true, marked as such."""
    for variable in (x.variable, *x.coords.variables.values()):
        variable.encoding = _MARK
    return x


def with_true_labels(x: xr.DataArray) -> xr.DataArray:
    """`x` without the labels that it took from only its last terms."""
    if x.encoding == _MARK:
        return x
    coords, indexes = x.coords.variables, x.xindexes
    names = list(coords)
    untrue = [
        name
        for i, name in enumerate(names)
        if name != "site" and name not in indexes and coords[name].encoding == _MARK and set(names[:i]) & set(_LAST)
    ]
    # With no scalar among them, they came with a dimension that the first operand lacked, as in `mean - x`.
    return x.drop_vars(untrue) if any(not coords[name].ndim for name in untrue) else x


def site_attrs(site: Site) -> dict[str, int]:
    """Arithmetic keeps every attribute that has a name of its own."""
    return {f"from_{site.name}": 1}


def mixed_sites(x: xr.DataArray) -> list[Site]:
    """The sites that went into `x`."""
    return [site for site in SITES.values() if site_attrs(site).keys() <= x.attrs.keys()]
