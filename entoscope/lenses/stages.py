"""The stages that a lens is made of."""

from collections.abc import Sequence

import numpy as np
import torch
import xarray as xr

from entoscope.cache.layout import token_matrix, vocab_size, vocabulary_of
from entoscope.errors import require_flag
from entoscope.internals.of_xarray import text_variable
from entoscope.kernels.devices import Device
from entoscope.lenses.engine.lazy import lazy_logits
from entoscope.lenses.engine.routes import Route
from entoscope.lenses.inputs import checked_activations, checked_vectors, site_of, translated_route
from entoscope.lenses.report import Measures, TokenSets
from entoscope.lenses.run import read_vectors, read_vocabulary
from entoscope.lenses.summing import Groups, SumOver
from entoscope.lenses.targets import Targets, token_list
from entoscope.sites import require_readable
from entoscope.store.reading import plain
from entoscope.text.labels import Token, data_array
from entoscope.translators.lookup import Translators


def to_residual(
    x: xr.DataArray,
    cache: xr.DataTree,
    *,
    sum_over: SumOver = None,
    groups: Groups = None,
    trust_labels: bool = False,
    device: Device = None,
) -> xr.DataArray:
    """What activations put into the residual stream, over `(..., d_model)`, without any output bias.

    The arguments are `logit_lens`'s.

    Example:
        >>> cache = es.record("gpt2", "Hello world", "attn.z", layer=9)
        >>> dict(es.to_residual(es.activations(cache, "attn.z", layer=9, position=-1), cache).sizes)
        {'prompt': 1, 'head': 12, 'd_model': 768}
    """
    cache = plain(cache)
    site = site_of(x, cache)
    require_readable(site, "logit_lens")
    if site.space == "match":
        raise ValueError(f"{site.name!r} writes nothing into the residual stream. Read it with logit_lens.")
    x, summing = checked_activations(x, cache, site, sum_over, groups)
    route = Route(site.name, trusts_labels=require_flag("trust_labels", trust_labels))
    return read_vectors(x, cache, route, summing, device)


def translate(
    vectors: xr.DataArray, cache: xr.DataTree, translators: Translators = None, *, device: Device = None
) -> xr.DataArray:
    """Move the result of `to_residual` into the last layer's basis, by the tuned lens's rules for its site.

    `translators` and `device` are as in `tuned_lens`.

    Example:
        >>> import transformers as hf
        >>> model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=32, n_embd=8, n_layer=2, n_head=2)).eval()
        >>> cache, lens = es.record(model, [1, 2, 3]), es.fit_translators(model, max_tokens=1024)
        >>> es.translate(es.to_residual(es.activations(cache, "resid.post"), cache), cache, lens).dims
        ('prompt', 'layer', 'position', 'd_model')
    """
    cache = plain(cache)
    site = site_of(vectors, cache, tuned=True)
    require_readable(site, "tuned_lens")
    x, summing = checked_vectors(vectors, cache)
    route = translated_route(x, cache, site, translators)
    return read_vectors(x, cache, route, summing, device)


def readout(
    vectors: xr.DataArray | np.ndarray | torch.Tensor,
    cache: xr.DataTree,
    *,
    norm: bool = True,
    projection: str = "unembedding",
    top_k: int = 5,
    targets: Targets = None,
    token_sets: TokenSets = None,
    measures: Measures = (),
    reference: xr.DataTree | None = None,
    sum_over: SumOver = None,
    groups: Groups = None,
    where: xr.DataArray | None = None,
    device: Device = None,
) -> xr.Dataset:
    """Read any `d_model` vectors as the model reads its final state. The other arguments are `logit_lens`'s.

    `norm=False` is the bare product with the unembedding (no norm, bias, scale or cap), the right way to read a
    difference of states. `projection="embedding"` takes the embedding instead.

    Example:
        >>> cache = es.record("gpt2", "Japan has Tokyo, and France has", layer=9)
        >>> vectors = es.to_residual(es.activations(cache, "resid.post", layer=9, position=-1), cache)
        >>> es.readout(vectors, cache, top_k=1).str_token.item()
        ' Paris'
    """
    cache = plain(cache)
    route = _route(cache, norm, projection)
    x, summing = checked_vectors(vectors, cache, sum_over, groups)
    return read_vocabulary(
        x, cache, route, summing, "readout", top_k, targets, token_sets, measures, reference, where, device
    )


def unembed(
    vectors: xr.DataArray | np.ndarray | torch.Tensor,
    cache: xr.DataTree,
    *,
    norm: bool = True,
    projection: str = "unembedding",
    tokens: Token | Sequence[Token] | None = None,
    device: Device = None,
) -> xr.DataArray:
    """The logits of `readout`, over `(..., vocab)`, as a dask array. With `tokens`, only theirs are computed.

    The other arguments are `readout`'s.

    Example:
        >>> cache = es.record("gpt2", "Japan has Tokyo, and France has", layer=11)
        >>> vectors = es.to_residual(es.activations(cache, "resid.post", prompt=0, layer=11, position=-1), cache)
        >>> es.unembed(vectors, cache).argmax("vocab").values.item()  # the id of " Paris"
        6342
    """
    cache = plain(cache)
    route = _route(cache, norm, projection)
    ids = np.arange(vocab_size(cache)) if tokens is None else token_list(tokens, cache, "tokens")[0]
    x, summing = checked_vectors(vectors, cache)
    x = x if x.dims[-1] == "d_model" else x.transpose(..., "d_model")
    logits = lazy_logits(x, cache, route, ids, device)
    labels = vocabulary_of(cache).first_labels(len(ids)) if tokens is None else vocabulary_of(cache).labels(ids)
    coords = summing.coords(x) | {"vocab": ids, "str_token": text_variable(("vocab",), labels)}
    return data_array("logit", xr.Variable((*x.dims[:-1], "vocab"), logits), coords)


def _route(cache: xr.DataTree, norm: bool, projection: str) -> Route:
    if projection != "unembedding":
        token_matrix(cache, projection)
    return Route(norm=bool(norm), projection=projection)
