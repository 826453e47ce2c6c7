"""A model that is ready to record: wrapped, checked and fingerprinted once, and again only if it changes."""

import contextlib
import functools
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from entoscope.kernels.devices import Device, resolve_device
from entoscope.model import checks, parameters, wrapping
from entoscope.model.fingerprint import fingerprint, state_of
from entoscope.model.forward import is_from_a_library, is_user_hook
from entoscope.model.speedups import Speedups
from entoscope.model.wrapping import Bridge
from entoscope.sites import SITES, Site
from entoscope.text.encoder import Encoder


class LiveModel:
    """A bridge, and what has been learnt about it."""

    def __init__(self, bridge: Callable[[], Bridge], name: str, unwrapped: nn.Module | None) -> None:
        self._bridge, self.name, self.unwrapped = bridge, name, unwrapped
        self.revision = ""  # a model object does not remember which commit it came from
        self._lock, self._speedups = threading.RLock(), Speedups()
        self.n_layers, self.context = len(self.bridge.blocks), int(self.bridge.cfg.n_ctx)
        self.vocab, self.device = len(self.bridge.W_E), self.bridge.W_E.device
        self.fingerprint = fingerprint(self.bridge)
        self._readout_checked = False
        self._checked: set[tuple[str, int]] = set()
        self._shapes: dict[tuple[str, int], tuple[int, ...]] = {}
        self._weights: dict[str, tuple[list[int], np.ndarray]] = {}

    @property
    def bridge(self) -> Bridge:
        return self._bridge()

    @property
    def config(self) -> Any:
        return self.bridge.original_model.config

    @property
    def default_bos(self) -> bool:
        return bool(self.bridge.cfg.default_prepend_bos)

    @functools.cached_property
    def readout(self) -> parameters.Numbers:
        return parameters.readout_numbers(self.bridge)

    @functools.cached_property
    def _published_tokenizer(self) -> Any:
        if not self.config.name_or_path:
            return None
        try:
            return Encoder(self.config.name_or_path).source
        except ValueError:
            return None

    def encoder(self, tokenizer: Any) -> Encoder | None:
        """The tokenizer given, or else the model's own, if it can be found."""
        for find in (lambda: tokenizer, lambda: self.bridge.tokenizer, lambda: self._published_tokenizer):
            if (found := find()) is not None:
                return Encoder(found)
        return None

    def describe(self) -> dict[str, Any]:
        """The facts that a cache keeps about its model."""
        return {
            "model": self.name,
            "fingerprint": self.fingerprint,
            "architecture": str(self.bridge.cfg.architecture),
            "revision": self.revision,
            "model_dtype": str(self.bridge.W_U.dtype).removeprefix("torch."),
            "compatibility_mode": bool(self.bridge.compatibility_mode),
            "n_layers": self.n_layers,
            "n_heads": int(self.bridge.cfg.n_heads),
            "d_model": parameters.width(self.bridge),
            "residual_multiplier": parameters.residual_multiplier(self.bridge),
        }

    @contextlib.contextmanager
    def running(self, *others: nn.Module) -> Iterator[None]:
        """The setting for any forward pass. Hooks are shared, so threads take turns."""
        with self._lock, self._speedups.inference(self.bridge, self.bridge.original_model, *others):
            yield

    def has_user_hooks(self) -> bool:
        """Whether the caller has hooked a module, or patched its forward."""
        with self._lock:  # so that no speed-up is in place
            modules = wrapping.all_modules(self.bridge.original_model if self.unwrapped is None else self.unwrapped)
            functions = [vars(module)["forward"] for module in modules if "forward" in vars(module)]
            if any(is_user_hook(hook) for point in self.bridge.hook_dict.values() for hook in point.fwd_hooks):
                return True
        functions += [h for m in modules for h in (*m._forward_hooks.values(), *m._forward_pre_hooks.values())]
        functions += [*nn.modules.module._global_forward_hooks.values()]
        functions += [*nn.modules.module._global_forward_pre_hooks.values()]
        return not all(map(is_from_a_library, functions))

    def has(self, site: Site, layers: Sequence[int]) -> bool:
        return not self._missing(site, layers)

    def require(self, site: Site, layers: Sequence[int]) -> None:
        """Refuse a site that this architecture lacks. Runs nothing."""
        if reason := self._missing(site, layers):
            raise ValueError(f"{self.name!r} has no site {site.name!r}: {reason}. Choose another site.")

    def _missing(self, site: Site, layers: Sequence[int]) -> str | None:
        unknown = [layer for layer in layers if (site.name, layer) not in self._checked]
        hooks = self.bridge.hook_dict if unknown else {}
        return next(filter(None, (checks.missing_reason(self.bridge, hooks, site, layer) for layer in unknown)), None)

    def verify(self, sites: Sequence[Site], layers: Sequence[int]) -> None:
        """Refuse a model or a site that does not compute what the lenses assume."""
        names = dict.fromkeys(name for site in sites for name in (site.name, *site.weights_needed))
        if self._readout_checked and self._checked.issuperset(itertools.product(names, layers)):
            return
        with self.running():
            if not self._readout_checked:
                tokens = checks.probe_tokens(self.vocab).to(self.device)
                logits = None if self.unwrapped is None else self.unwrapped(tokens, use_cache=False)[0]
                checks.check_readout(self.bridge, self.readout, logits, self.name)
                self._readout_checked = True
            for name in names:
                unknown = [layer for layer in layers if (name, layer) not in self._checked]
                if unknown and (reason := checks.mismatch_reason(self.bridge, SITES[name], unknown)):
                    raise ValueError(f"Site {name!r} of {self.name!r} cannot be read: {reason}. Choose another site.")
                self._checked.update((name, layer) for layer in unknown)

    def site_shape(self, site: Site, layers: Sequence[int]) -> tuple[int, ...]:
        """The sizes of the site's own axes. A pattern has its heads alone."""
        if site.space is None:
            return (int(self.bridge.cfg.n_heads),)
        if not site.weight:
            return (parameters.width(self.bridge),)
        for layer in (layer for layer in layers if (site.name, layer) not in self._shapes):
            self._shapes[site.name, layer] = tuple(self._matrices(site, [layer])[0].shape[:-1])
        shapes = {self._shapes[site.name, layer] for layer in layers}
        if len(shapes) > 1:
            raise ValueError(f"Site {site.name!r} differs in size between layers. Record it with one layer= at a time.")
        return shapes.pop()

    def weight(self, site: Site, layers: list[int]) -> np.ndarray:
        """A read-only copy of the site's weight, shared between caches."""
        held, array = self._weights.get(site.name, ([], np.empty(0)))
        start = held.index(layers[0]) if layers[0] in held else 0
        if held[start : start + len(layers)] == layers:
            return array[start : start + len(layers)]
        self._weights[site.name] = layers, parameters.snapshot(self._matrices(site, layers))
        return self._weights[site.name][1]

    def _matrices(self, site: Site, layers: Sequence[int]) -> list[Any]:
        return [parameters.site_weight(self.bridge, site, layer) for layer in layers]


_by_object: "weakref.WeakKeyDictionary[Any, tuple[Any, LiveModel]]" = weakref.WeakKeyDictionary()


def live_model(model: Any, device: Device = None) -> LiveModel:
    """`model`, in any of its four forms, ready to run. A model object stays where it is unless `device` is given."""
    if isinstance(model, LiveModel):
        return model
    if isinstance(model, str | os.PathLike):
        folder = Path(model).expanduser()
        if not folder.is_dir():
            return _load(os.fspath(model), resolve_device(device), ())
        if (folder / "zarr.json").exists():
            raise ValueError(f"{str(model)!r} is a store, not a model. Open it with open_cache, or --cache.")
        files = tuple((file.resolve(), file.stat().st_mtime_ns) for file in sorted(folder.iterdir()) if file.is_file())
        return _load(str(folder), resolve_device(device), files)
    target = None if device is None else resolve_device(device)
    if wrapping.is_bridge(model):
        return _from_bridge(model, target)
    wrapping.require_causal_lm(model)
    return _remembered(model, (state_of(model), target), lambda: _from_module(model, target))


def _remembered(model: Any, state: Any, prepare: Callable[[], LiveModel]) -> LiveModel:
    if _by_object.get(model, (None,))[0] != state:
        _by_object[model] = state, prepare()
    return _by_object[model][1]


@functools.lru_cache(maxsize=1)
def _load(name: str, device: torch.device, folder_state: tuple[Any, ...]) -> LiveModel:
    model = _from_module(wrapping.load_pretrained(name), device)
    model.revision = "" if folder_state else wrapping.downloaded_revision(name)
    return model


def _from_module(model: Any, device: torch.device | None) -> LiveModel:
    name = model.config.name_or_path or type(model).__name__
    if not getattr(model.config, "scale_attn_weights", True):
        raise ValueError(
            f"{name!r} sets scale_attn_weights=False, which TransformerLens runs wrongly. Use another model."
        )
    with torch.inference_mode(next(model.parameters()).is_inference()):  # such weights can be wrapped nowhere else
        plain = wrapping.copy_modules(model)
        plain = plain if device is None else plain.to(device)
        bridge = wrapping.wrap(wrapping.copy_modules(plain), name).eval()
    return LiveModel(lambda: bridge, name, plain)


def _from_bridge(bridge: Bridge, device: torch.device | None) -> LiveModel:
    name = str(bridge.cfg.model_name)
    wrapping.require_decoder(bridge.original_model.config, name)
    if device not in (None, bridge.W_E.device):
        raise ValueError(f"This bridge is on {bridge.W_E.device}, not {device}. Move it first, or leave device= out.")
    constants = bridge.compatibility_mode, bridge.adapter.output_logits_scale(), bridge.cfg.output_logits_soft_cap
    state = state_of(bridge.original_model, hooks=False), constants
    return _remembered(bridge, state, lambda: LiveModel(weakref.ref(bridge), name, None))
