"""A model, as the rest of entoscope sees it."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from entoscope.errors import argument, summarise
from entoscope.kernels.basis import Numbers
from entoscope.kernels.readout import Readout, build_readout
from entoscope.model import checks, write_checks
from entoscope.model.checks import Place
from entoscope.model.identity import Identity
from entoscope.model.passes import Runner
from entoscope.model.shortcuts import LEAST_FUSED, Shortcut
from entoscope.model.sources import Sources
from entoscope.model.taps import Batch, Start, Tap
from entoscope.sites import BLOCK_OUTPUT, EXPERT_WEIGHTS, ROUTER, SITES, Site
from entoscope.text.encoder import Encoder, HasTokenizer

OwnLogits = Callable[[Batch, bool], Tensor]  # the caller's model on a batch, with their hooks or without


@dataclasses.dataclass
class Findings:
    """What has been learnt about a model, which holds for as long as it is unchanged."""

    name: str
    identity: Identity
    find_tokenizer: Callable[[], Any]
    revision: str = ""  # the commit on the hub
    branch: str = ""  # what was asked for, or "main" if the weights are those that its name gives today
    owned: bool = False  # so its weights never change, and caches may refer to them
    probe_state: Tensor | None = None  # set once its readout has passed
    is_causal: bool = False
    late_patterns: bool = False  # a pattern's hook point comes after its use
    verdicts: dict[Place, str | None] = dataclasses.field(default_factory=dict)
    remembered: dict[Any, Any] = dataclasses.field(default_factory=dict)


class Model(HasTokenizer):
    """A language model that is ready to run. `load` gives one, and it goes wherever a model does.

    Example:
        >>> model = es.load("gpt2")
        >>> model.name, model.kind, model.n_layers, model.d_model
        ('gpt2', 'decoder', 12, 768)
    """

    def __init__(self, runner: Runner, findings: Findings, own_logits: OwnLogits | None = None) -> None:
        self._runner, self._found, self._own_logits = runner, findings, own_logits
        self._anatomy = anatomy = runner.anatomy
        self.kind, self.sources = anatomy.kind, cast(Sources | None, None)
        self.name, self.revision, self.identity = findings.name, findings.revision, findings.identity
        self.n_layers, self.n_heads = runner.n_layers, anatomy.n_heads
        self.d_model, self.vocab, self.context = anatomy.width, len(anatomy.embedding), anatomy.context
        self.device, self.dtype = runner.device, runner.dtype
        self.default_bos = anatomy.default_bos
        self.hooks = runner.user_code.places  # where the caller's own code is

    def __repr__(self) -> str:
        return f"<Model {self.name!r}: {self.n_layers} layers, width {self.d_model}, {self.dtype} on {self.device}>"

    def facts(self) -> dict[str, Any]:
        """What a cache keeps about its model."""
        unusual: dict[str, Any] = {"hooks": self.hooks} if self.hooks else {}
        unusual |= {} if self._anatomy.is_summed else {"normed_stream": True}
        point, heads = self._anatomy.point, SITES["attn.z"]
        headless = list(self.once("headless", lambda: [i for i in range(self.n_layers) if point(heads, i) is None]))
        unusual |= {"layers_without_heads": headless} if headless else {}
        return {
            "model": self.name,
            "fingerprint": self.identity.fingerprint,
            "architecture": self._anatomy.architecture,
            "kind": self.kind,
            "revision": self.revision,
            "branch": self._found.branch,
            "model_dtype": str(self.dtype).removeprefix("torch."),
            "compatibility_mode": self._anatomy.compatibility_mode,
            "n_layers": self.n_layers,
            "n_heads": self.n_heads,
            "d_model": self.d_model,
            "residual_multiplier": self._anatomy.residual_multiplier,
        } | unusual

    def reading(self, sources: Sequence[np.ndarray] | None) -> "Model":
        """An encoder-decoder whose encoder reads these ids: a batch's `prompts` say which. None changes nothing."""
        if sources is None:
            return self
        bound = copy.copy(self)
        bound.sources, vars(bound)["_origin"] = Sources(sources), self  # which is dismantled once it is dropped
        return bound

    @property
    def config(self) -> Any:
        """Its `transformers` config."""
        return self._anatomy.model.config

    @property
    def end_tokens(self) -> list[int]:
        return self._special_tokens("eos")

    @property
    def decoder_start(self) -> np.ndarray:
        """An encoder-decoder's start token, and any that its own generation always puts next."""
        if not (start := self._special_tokens("decoder_start")):
            raise ValueError(f"{self.name!r} does not say how its decoder starts. Set its decoder_start_token_id.")
        return np.array(start + self._special_tokens("forced_bos"), np.int32)

    def _special_tokens(self, role: str) -> list[int]:
        settings = getattr(self._anatomy.model, "generation_config", None) or self.config
        ids = getattr(settings, f"{role}_token_id", None)
        return [] if ids is None else np.atleast_1d(ids).tolist()

    @functools.cached_property
    def rotary_switch(self) -> int:
        """The length past which long-context rotary embeddings change at every position, or 0."""
        rotary = getattr(self.config, "rope_parameters", None) or {}
        return rotary.get("original_max_position_embeddings", 0) if rotary.get("rope_type") == "longrope" else 0

    def may_look_ahead(self, length: int) -> bool:
        """Whether the start of a sequence this long could depend on its end."""
        return bool(self.hooks) or self.kind == "masked" or 0 < self.rotary_switch < length

    def needs_whole_passes(self, length: int) -> bool:
        """Whether a pass over such a sequence cannot go on from another's keys and values."""
        return self.kind != "decoder" or self.may_look_ahead(length)

    def own_tokenizer(self) -> Any:
        given = getattr(self._anatomy.root, "tokenizer", None)
        return self.once("tokenizer", self._found.find_tokenizer) if given is None else given

    def encoder(self, tokenizer: Any) -> Encoder | None:
        """The tokenizer given, or else the model's own, if it can be found."""
        tokenizer = self.own_tokenizer() if tokenizer is None else tokenizer
        return None if tokenizer is None else Encoder(tokenizer)

    def once(self, key: Any, compute: Callable[[], Any]) -> Any:
        """What `compute` gives, which is kept until the model changes."""
        if key not in self._found.remembered:
            self._found.remembered[key] = compute()
        return self._found.remembered[key]

    def run(self, batch: Batch, taps: Sequence[Tap] = (), **options: Any) -> Float[Tensor, "batch position d_model"]:
        """The final state of `batch`, with `taps` called on the way. The options are those of `Runner.run`."""
        batch = self._with_sources(batch)
        if self.hooks and self._has_unseen_hooks:
            self._compare_with_own(batch, user_hooks=True)
        return self._runner.run(
            batch, taps, late_patterns=self._found.late_patterns, shortcut=self._shortcut(batch), **options
        )

    def _shortcut(self, batch: Batch) -> Shortcut | None:
        """The fastest that has been shown to change nothing. Any would pass the caller's hooks by."""
        longest = max(batch.tokens.shape[1], self.sources.lengths[batch.prompts].max() if self.sources else 0)
        for shortcut in () if self.hooks else self._anatomy.shortcuts:
            pays = shortcut != "fused" or longest >= LEAST_FUSED
            if pays and self.once(shortcut, functools.partial(checks.shortcut_agrees, self._runner, shortcut)):
                return shortcut
        return None

    def _with_sources(self, batch: Batch) -> Batch:
        if self.kind != "encoder-decoder":
            return batch
        if self.sources is None or (batch.prompts < 0).any():
            raise AssertionError("A pass of an encoder-decoder must say which prompts its encoder reads.")
        return batch._replace(sources=self.sources)

    def start_at(self, layer: int, stream: Tensor) -> Start:
        return Start(layer, stream, self.once("block", lambda: self._runner.block_form(checks.probe_batch(self.vocab))))

    def readout(self) -> Readout:
        return build_readout(*self.readout_numbers(), self.device)

    def readout_numbers(self) -> Numbers:
        def numbers() -> Numbers:
            arrays, settings = self._anatomy.readout_numbers()
            tables = {name: x for name, x in arrays.items() if isinstance(x, Tensor) and not self._found.owned}
            return arrays | {name: _stacked([table])[0] for name, table in tables.items()}, settings

        return self.once("readout", numbers)

    def weights(self, site: Site, layers: list[int]) -> Tensor | list[Tensor]:
        """The site's vectors in each layer, which will never change: the model's own, or a copy that caches share."""
        if self._found.owned:
            return [self._weight(site, layer) for layer in layers]
        held, stack = self._found.remembered.get(site.name, ([], None))
        start = held.index(layers[0]) if layers[0] in held else 0
        if held[start : start + len(layers)] != layers:
            start, stack = 0, _stacked([self._weight(site, layer) for layer in layers])
            self._found.remembered[site.name] = layers, stack
        return stack[start : start + len(layers)]

    def _weight(self, site: Site, layer: int) -> Any:
        if site.name in EXPERT_WEIGHTS:
            return (experts := self._anatomy.experts(layer)) and experts.weight(site)
        return self.once((site.name, layer), lambda: self._anatomy.weight(site, layer))

    def attention_scale(self, layer: int) -> float | None:
        return self._anatomy.attention_scale(layer)

    def sublayer_numbers(self, writer: Site, layer: int) -> Numbers:
        return self.once((writer.sublayer, layer), lambda: self._anatomy.sublayer_numbers(writer, layer))

    def site_shape(self, site: Site, layers: Sequence[int]) -> tuple[int, ...]:
        """The sizes of the site's own axes. A pattern has its heads alone."""
        if site.name == ROUTER.name:
            shapes: set[tuple[int, ...]] = {(each.count,) for each in map(self._anatomy.experts, layers) if each}
        elif site.weight:
            shapes = {tuple(self._weight(site, layer).shape[:-1]) for layer in layers}
        else:
            return (self.n_heads if site.is_pattern else self.d_model,)
        if len(shapes) > 1:
            raise ValueError(
                f"Site {site.name!r} differs in size between layers. Record it with one {argument('layer')} at a time."
            )
        return shapes.pop()

    def has(self, site: Site, layers: Sequence[int]) -> bool:
        """Whether the site is in these layers, at one size, and passes its check."""
        try:
            self.verify([site], layers)
            self.site_shape(site, layers)
        except ValueError:
            return False
        return True

    def layers_with(self, site: Site) -> list[int]:
        """In a hybrid, only some have it. If none has, it is all, so that to ask for them gives the reason."""
        return self.only_layers_with(site) or list(range(self.n_layers))

    def only_layers_with(self, site: Site) -> list[int]:
        def find() -> list[int]:
            layers = range(self.n_layers)
            if site.name in EXPERT_WEIGHTS:
                return [i for i in layers if self._weight(site, i) is not None]
            needed = [SITES[name] for name in dict.fromkeys((site.name, *site.weights_needed))]
            return [i for i in layers if not any(checks.missing_reason(self._runner, each, i) for each in needed)]

        return list(self.once(("layers", site.name), find))

    def require(self, site: Site, layers: Sequence[int]) -> None:
        """Refuse a site that this architecture lacks. Runs nothing."""
        for name in dict.fromkeys((site.name, *site.weights_needed)):
            for layer in (layer for layer in layers if (name, layer) not in self._found.verdicts):
                if reason := checks.missing_reason(self._runner, SITES[name], layer):
                    others = self.only_layers_with(site)
                    remedy = f"It is in layer {summarise(others)}. Choose among those, or" if others else "Choose"
                    raise ValueError(f"{self.name!r} has no site {site.name!r}: {reason}. {remedy} another site.")

    def verify(self, sites: Sequence[Site] = (), layers: Sequence[int] = (), prompt: np.ndarray | None = None) -> None:
        """Refuse a model or a site that does not compute what the lenses assume. The caller's hooks get `prompt`."""
        found = self._found
        if found.probe_state is None:
            with checks.refusing_failure(self.name):
                found.probe_state = self._compare_with_own(checks.forked_batch(self.vocab, self.kind), user_hooks=False)
        sites = [ROUTER if site.name in EXPERT_WEIGHTS else site for site in sites]  # its check goes through them
        for site in sites:
            self.require(site, layers)
        names = dict.fromkeys(name for site in sites for name in (site.name, *site.weights_needed))
        places = [(name, layer) for name in names for layer in (layers if SITES[name].layered else [0])]
        unknown = [place for place in places if place not in found.verdicts]
        if not found.is_causal:  # the same pass clears the usual site
            unknown += [(BLOCK_OUTPUT.name, layer) for layer in range(self.n_layers)]
        if unknown:
            batch = checks.probe_batch(self.vocab)
            verdicts, final = checks.mismatches(self._runner, batch, unknown)
            if not found.is_causal:
                final = checks.probe(self._runner, batch, ())[1] if final is None else final
                checks.require_causal(self.name, self.kind, found.probe_state[1], final[0])
            found.is_causal, found.verdicts = True, found.verdicts | verdicts
        asked = {site.name for site in sites}
        self._require_sound({place: found.verdicts[place] for place in places if place[0] in asked})
        for site in sites:
            through = {place: found.verdicts[place] for place in places if place[0] == site.through}
            self._require_sound(through, f", and {site.name!r} is read through it")
        weighted = [place for place in places if SITES[place[0]].weight]
        if weighted and prompt is not None and self._runner.twins is not None and self._runner.user_code.hooks:
            # A hook on a `transformers` module may come between a weight and its site.
            batch = self._with_sources(Batch.of([prompt], [0]))
            verdicts = checks.mismatches(self._runner, batch, weighted, user_hooks=True)[0]
            self._require_sound(verdicts, f" with your hooks at {', '.join(self.hooks[:5])}")

    def verify_writes(self, site: Site, layers: Sequence[int]) -> None:
        """Refuse a site that cannot be edited rightly."""

        def check() -> str | None:
            reason = write_checks.unreached(self._runner, site)
            if reason and site.is_pattern and not write_checks.unreached(self._runner, site, late_patterns=True):
                self._found.late_patterns, reason = True, None
            return reason

        self.verify([site], layers)
        if reason := self.once(("writes", site.name), check):
            raise ValueError(f"Site {site.name!r} of {self.name!r} cannot be edited: {reason}. Choose another site.")

    def first_visible_keys(self, layer: int, length: int) -> np.ndarray:
        """For at least `length` queries, the first key that each may attend to."""
        known = self._found.remembered.get("visible", {})
        if len(known.get(layer, ())) < length:
            layers = [each for each in range(self.n_layers) if self.has(SITES["attn.pattern"], [each])]
            ample = max(length, min(2 * len(known.get(layer, ())), self.context))
            known = self._found.remembered["visible"] = write_checks.first_visible_keys(self._runner, layers, ample)
        return known[layer]

    def _require_sound(self, verdicts: dict[Place, str | None], how: str = "") -> None:
        for (name, _), reason in verdicts.items():
            if reason:
                raise ValueError(f"Site {name!r} of {self.name!r} cannot be read{how}: {reason}. Choose another site.")

    def _compare_with_own(self, batch: Batch, *, user_hooks: bool) -> Tensor:
        """Our reading of `batch` must be the caller's model's. Returns its final state."""
        devices = [self.device] * (user_hooks and self.device.type == "cuda")
        with torch.random.fork_rng(devices):  # so that a hook adds the same noise to both
            if self._own_logits is None:
                final, logits = checks.final_and_logits(self._runner, batch, user_hooks=user_hooks)
            else:
                final = checks.probe(self._runner, batch, (), user_hooks=user_hooks)[1]
        if self._own_logits is not None:
            with torch.random.fork_rng(devices):
                logits = self._own_logits(batch, user_hooks)
        remedy = "Use a supported architecture, with any adapter merged and any change to its attention undone."
        if not user_hooks and self.kind != "masked":
            checks.require_causal(self.name, self.kind, *logits)
        if user_hooks:
            remedy = (
                f"Your code at {', '.join(self.hooks[:5])} acts where entoscope cannot follow. Move it onto a block, "
                "an MLP, or attention's output projection."
            )
        checks.require_readout(self.name, self.readout(), final, logits, remedy)
        return final

    @functools.cached_property
    def _has_unseen_hooks(self) -> bool:
        """Whether some of the caller's code may not run in our passes, which are then each compared with theirs."""
        code, twins = self._runner.user_code, self._runner.twins
        modules = [hook.module if twins is None else twins.get(id(hook.module)) for hook in code.hooks]
        if code.patches or any(module is None for module in modules):
            return True
        return not self.once(("reached", *map(id, modules)), lambda: checks.all_reached(self._runner, modules))


def _stacked(tensors: list[Tensor]) -> Tensor:
    """A copy in host memory."""
    with torch.inference_mode(False):
        stack = torch.empty((len(tensors), *tensors[0].shape), dtype=tensors[0].dtype, device="cpu")
    for place, tensor in zip(stack, tensors, strict=True):
        place.copy_(tensor)
    return stack
