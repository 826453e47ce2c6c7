"""Finding translators, and checking them against a model."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from entoscope.errors import argument, summarise
from entoscope.sites import Site
from entoscope.store.format import require_cache, same_model
from entoscope.translators.files import checked_dataset, read_translators
from entoscope.translators.hub import how_to_fit, hub_id, is_hub_id

Translators = xr.Dataset | str | os.PathLike[str] | None


def load_translators(source: Translators, cache: xr.DataTree) -> xr.Dataset:
    """Translators for this cache's model: `weight` over `(state, d_out, d_model)` and `bias` over `(state, d_out)`.

    `source` is a folder, a Jacobian lens file, an id on the tuned-lens hub space, or a Dataset to check. None looks
    up the tokenizer's name, or else the model's, and refuses translators made for another model or checkpoint.

    Example:
        >>> import transformers as hf
        >>> model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=32, n_embd=8, n_layer=2, n_head=2)).eval()
        >>> es.save_translators(es.fit_translators(model, max_tokens=1024), "tiny-lens")
        >>> dict(es.load_translators("tiny-lens", es.record(model, [1, 2, 3])).weight.sizes)
        {'state': 2, 'd_out': 8, 'd_model': 8}
    """
    require_cache(cache)
    return translators_for(source, cache.attrs)


def translators_for(source: Translators, model: Mapping[Any, Any]) -> xr.Dataset:
    """`model` holds the facts that a cache keeps about its model."""
    remedy = how_to_fit(model["model"], _other_branch(model), model.get("kind", "decoder"))
    if source is None:
        translators = _look_up(model, remedy)
    elif isinstance(source, str | os.PathLike):
        translators = read_translators(source, remedy)
    else:
        translators = checked_dataset(source)
    sizes = translators.sizes
    least = int(translators["state"].max()) + 1
    # A Jacobian lens does not say how deep its model is, and need not cover every state.
    is_jacobian = translators.attrs.get("lens_type") == "jacobian"
    depth = translators.attrs.get("num_hidden_layers", max(least, model["n_layers"]) if is_jacobian else least)
    if (sizes["d_out"], sizes["d_model"], depth) != (model["d_model"], model["d_model"], model["n_layers"]):
        raise ValueError(
            f"These translators have width {sizes['d_model']} and depth {depth}, and {model['model']!r} has width "
            f"{model['d_model']} and depth {model['n_layers']}. Use translators made for this model."
        )
    if translators.attrs.get("target_layer", depth - 1) != depth - 1:
        raise ValueError(
            f"This Jacobian lens leads to layer {translators.attrs['target_layer']}, and the last layer of "
            f"{model['model']!r} is {depth - 1}. Use one that was fitted to this model's last layer."
        )
    if bool(translators.attrs.get("compatibility_mode")) != model["compatibility_mode"]:
        made, run = ("outside", "in") if model["compatibility_mode"] else ("in", "outside")
        raise ValueError(
            f"These translators were made {made} compatibility mode, and this model was run {run} it, which changes "
            f"the residual stream. Record the model {made} that mode, or fit translators {run} it."
        )
    return translators.assign_attrs(num_hidden_layers=depth)


def _other_branch(model: Mapping[Any, Any]) -> str:
    """The revision that was asked for, unless it is the one that the model's name gives."""
    return "" if (branch := model.get("branch", "")) == "main" else branch


def _look_up(model: Mapping[Any, Any], remedy: str) -> xr.Dataset:
    name = model["tokenizer"] or model["model"]
    if not (Path(name, "params.pt").is_file() or (is_hub_id(name) and not Path(name).exists())):
        raise ValueError(f"No translators are published for {name!r}. {remedy}")
    translators = read_translators(name, remedy)
    made_for = translators.attrs["base_model_name_or_path"] or name
    if hub_id(made_for).lower() != hub_id(model["model"]).lower():
        raise ValueError(
            f"The translators found under {name!r} were made for {made_for!r}, not {model['model']!r}. "
            f"Name them with {argument('translators')} if that is the same model. {remedy}"
        )
    if not _is_their_checkpoint(translators.attrs, model):
        which = f"revision {branch!r}" if (branch := _other_branch(model)) else "other weights"
        if not (model.get("branch") or model["revision"]):  # its name would load the wrong weights
            remedy = how_to_fit("FOLDER", kind=model.get("kind", "decoder"))
            remedy += " FOLDER is where these weights are saved."
        raise ValueError(
            f"The translators found under {name!r} were made for one checkpoint of it, and this run may be of another "
            f"({which}). Name them with {argument('translators', name)} to use them all the same. {remedy}"
        )
    return translators


def _is_their_checkpoint(translators: Mapping[Any, Any], model: Mapping[Any, Any]) -> bool:
    if "base_model_fingerprint" in translators:
        return same_model(translators["base_model_fingerprint"], model["fingerprint"])
    branch = model.get("branch", "main" if model["revision"] else "")  # format 1 has a revision only for main
    return (translators["base_model_revision"] or "main") in (branch, model["revision"])


def translators_for_site(source: Translators, cache: xr.DataTree, layers: np.ndarray | None, site: Site) -> xr.Dataset:
    """The translators, once it is sure that they have every state that these layers of `site` need."""
    states = np.array(0) if layers is None else layers + site.state_offset
    translators = translators_for(source, cache.attrs)[["weight", "bias"]].compute()
    held = translators["state"].values
    if missing := sorted(set(states.ravel().tolist()) - {*held.tolist(), cache.attrs["n_layers"]}):
        raise ValueError(
            f"These translators have no state {summarise(missing)}, which {site.name!r} needs: they have state "
            f"{summarise(held)}. Select other layers, or use translators for every state."
        )
    return translators
