"""The logit, tuned and parameter lenses."""

import math
from numbers import Real

import xarray as xr

from entoscope.cache.layout import token_matrix
from entoscope.errors import require_flag
from entoscope.kernels.devices import Device
from entoscope.lenses.engine.routes import Route
from entoscope.lenses.inputs import checked_activations, checked_weights, site_of, translated_route
from entoscope.lenses.report import Measures, TokenSets
from entoscope.lenses.run import read_vocabulary
from entoscope.lenses.summing import Groups, SumOver
from entoscope.lenses.targets import Targets
from entoscope.sites import require_readable
from entoscope.store.reading import plain
from entoscope.translators.lookup import Translators


def logit_lens(
    x: xr.DataArray,
    cache: xr.DataTree,
    *,
    top_k: int = 5,
    targets: Targets = None,
    token_sets: TokenSets = None,
    measures: Measures = (),
    reference: xr.DataTree | None = None,
    sum_over: SumOver = None,
    groups: Groups = None,
    where: xr.DataArray | None = None,
    trust_labels: bool = False,
    device: Device = None,
) -> xr.Dataset:
    """Read activations as the model reads its final state, in one pass over the vocabulary.

    Args:
        x: The result of `activations`, which may have been sliced or averaged since.
        cache: A cache of the same model.
        top_k: How many of the best tokens to report.
        targets: A token or tokens to report the logit, probability and rank of, or a DataArray with one for each
            prompt and/or position, padded or packed. A token is an id or its exact text.
        token_sets: Named lists of tokens, to report the total probability of. A list of lists, or a DataArray over
            `prompt`, is a set for each prompt.
        measures: Any of "entropy" and "kl", which is KL(model's final prediction || lens), both in nats; and "top1",
            which is 1 where the lens's best token is the model's.
        reference: Another cache, whose final prediction "kl" and "top1" take instead. Its tokens and vocabulary must
            be this one's.
        sum_over: Which of "head" and "neuron" are added into one direction before the norm. By default `neuron`.
        groups: Named sums, such as `{"head": {"movers": [6, 9]}}`.
        where: A boolean DataArray. Rows where it is false cost nothing and hold NaN.
        trust_labels: Read heads or neurons through the weights that their labels name, even if their values are
            not the recorded ones.
        device: Where to compute; by default CUDA if there is one.

    Example:
        >>> cache = es.record("gpt2", "Japan has Tokyo, and France has")
        >>> result = es.logit_lens(es.activations(cache, "resid.post", layer=[0, 7, 8, 9], position=-1), cache)
        >>> result.str_token.sel(prompt=0, top=0).values.tolist()
        [' been', ' Lincoln', ' Paris', ' Paris']
    """
    cache = plain(cache)
    site = site_of(x, cache)
    require_readable(site, "logit_lens")
    route = Route(site.name, trusts_labels=require_flag("trust_labels", trust_labels))
    route = route._replace(norm=False, projection="embedding") if site.space == "match" else route
    x, summing = checked_activations(x, cache, site, sum_over, groups)
    return read_vocabulary(
        x, cache, route, summing, "logit_lens", top_k, targets, token_sets, measures, reference, where, device
    )


def tuned_lens(
    x: xr.DataArray,
    cache: xr.DataTree,
    translators: Translators = None,
    *,
    top_k: int = 5,
    targets: Targets = None,
    token_sets: TokenSets = None,
    measures: Measures = (),
    reference: xr.DataTree | None = None,
    sum_over: SumOver = None,
    groups: Groups = None,
    where: xr.DataArray | None = None,
    trust_labels: bool = False,
    device: Device = None,
) -> xr.Dataset:
    """The logit lens, after each state's translator. `translators` is anything that `load_translators` takes.

    A residual state goes through its whole translator, and a component of one through the linear part alone. The
    other arguments are `logit_lens`'s.

    Example:
        >>> import transformers as hf
        >>> model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=32, n_embd=8, n_layer=2, n_head=2)).eval()
        >>> cache, lens = es.record(model, [1, 2, 3]), es.fit_translators(model, max_tokens=1024)
        >>> dict(es.tuned_lens(es.activations(cache, "resid.post"), cache, lens).token.sizes)
        {'prompt': 1, 'layer': 2, 'position': 3, 'top': 5}
    """
    cache = plain(cache)
    site = site_of(x, cache, tuned=True)
    require_readable(site, "tuned_lens")
    x, summing = checked_activations(x, cache, site, sum_over, groups)
    route = translated_route(x, cache, site, translators)
    route = route._replace(trusts_labels=require_flag("trust_labels", trust_labels))
    return read_vocabulary(
        x, cache, route, summing, "tuned_lens", top_k, targets, token_sets, measures, reference, where, device
    )


def parameter_lens(
    w: xr.DataArray,
    cache: xr.DataTree,
    *,
    projection: str = "unembedding",
    scale: float = 1.0,
    top_k: int = 5,
    targets: Targets = None,
    token_sets: TokenSets = None,
    measures: Measures = (),
    sum_over: SumOver = None,
    groups: Groups = None,
    where: xr.DataArray | None = None,
    device: Device = None,
) -> xr.Dataset:
    """Project the result of `weights` straight onto the vocabulary, with no norm, bias, logit scale or cap.

    `projection` is "unembedding" or "embedding". `scale` multiplies each vector first, so -1 shows the tokens that it
    writes against. Each neuron is a row unless `sum_over` names it. The other arguments are `logit_lens`'s.

    Example:
        >>> cache = es.record("gpt2", sites="mlp.post", layer=9)
        >>> result = es.parameter_lens(es.weights(cache, "mlp.post", layer=9, neuron=732), cache, top_k=3)
        >>> result.str_token.values.tolist()  # what this neuron writes
        [' Friday', ' Thursday', ' Saturday']
    """
    cache = plain(cache)
    w, summing = checked_weights(w, cache, sum_over, groups)
    token_matrix(cache, projection)
    if not isinstance(scale, Real) or not math.isfinite(scale):
        raise ValueError(f"scale={scale!r} is not a finite number. Give one such as 1.0 or -1.0.")
    route, name = Route(norm=False, projection=projection, scale=float(scale)), "parameter_lens"
    return read_vocabulary(w, cache, route, summing, name, top_k, targets, token_sets, measures, None, where, device)
