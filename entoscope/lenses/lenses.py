"""The logit, tuned and parameter lenses."""

import xarray as xr

from entoscope.cache.store.reading import plain
from entoscope.kernels.devices import Device
from entoscope.lenses.inputs import checked_activations, site_of
from entoscope.lenses.questions import Measures, Targets, TokenSets
from entoscope.lenses.routes import Route
from entoscope.lenses.run import read_vocabulary
from entoscope.lenses.summing import Groups, SumOver
from entoscope.sites import require_readable


def logit_lens(
    x: xr.DataArray,
    cache: xr.DataTree,
    *,
    top_k: int = 5,
    targets: Targets = None,
    token_sets: TokenSets = None,
    measures: Measures = (),
    sum_over: SumOver = None,
    groups: Groups = None,
    where: xr.DataArray | None = None,
    device: Device = None,
) -> xr.Dataset:
    """Read activations as the model reads its final state, in one pass over the vocabulary.

    Args:
        x: The result of `activations`, which may have been sliced or averaged since.
        cache: A cache of the same model.
        top_k: How many of the best tokens to report.
        targets: A token or tokens to report the logit, probability and rank of, or a DataArray with one for each
            prompt and/or position. A token is an id or its exact text.
        token_sets: Named lists of tokens, to report the total probability of.
        measures: Any of "entropy" and "kl", which is KL(model's final prediction || lens). Both are in nats.
        sum_over: Which of "head" and "neuron" are added into one direction before the norm. By default `neuron`.
        groups: Named sums, such as `{"head": {"movers": [6, 9]}}`.
        where: A boolean DataArray. Rows where it is false cost nothing and hold NaN.
        device: Where to compute; by default CUDA if there is one.
    """
    cache = plain(cache)
    site = site_of(x, cache)
    require_readable(site, "logit_lens")
    route = Route(site.name, norm=False, projection="embedding") if site.space == "match" else Route(site.name)
    x, summing = checked_activations(x, cache, site, sum_over, groups)
    return read_vocabulary(x, cache, route, summing, "logit_lens", top_k, targets, token_sets, measures, where, device)
