"""The places in a transformer that can be recorded, and how each lens treats them."""

import functools
from typing import Literal, NamedTuple

# What a model must be like to have a site.
Trait = Literal["sequential", "summed", "wide embedding", "neurons", "gated", "encoder", "experts"]
Kind = Literal["decoder", "encoder-decoder", "masked"]
Sublayer = Literal["attn", "cross", "mlp"]


class Identity(NamedTuple):
    """An equation between sites, which a model must obey before a lens relies on it.

    `sum`: the inputs add up to the output. `reads`: the output is the input through the site's weight. `writes`: the
    input through the site's basis gives the outputs, before and after any norm. `routes`: the first input through the
    experts, weighted by the second, gives the output.
    """

    kind: Literal["sum", "reads", "writes", "routes"]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class Site(NamedTuple):
    """One row of the table.

    `space` says how an activation reaches the vocabulary: `stream` is already a residual-stream vector, `write`
    becomes one through a weight, and `match` is scored against the embedding through the other side of its head.
    `tuned` says whether it takes a whole translator (`state`) or only the linear part (`component`).
    """

    name: str
    title: str  # its member of ModelLayerLocation
    sublayer: Sublayer | None = None
    axes: tuple[str, ...] = ("neuron",)  # after prompt, layer and position
    space: Literal["stream", "write", "match"] | None = "stream"
    weight: str | None = None  # the block's matrix that the parameter lens reads
    through: str | None = None  # the site whose weight the activation lenses read it through
    tuned: Literal["state", "component"] | None = None
    state_offset: int = 1  # its translator is that of state `layer + state_offset`
    layered: bool = True
    shared_heads: bool = False  # has fewer heads under grouped-query attention
    scaled: bool = False  # includes the residual multiplier, which the model applies only later
    attributed: bool = False  # can be a part in `attribute`, so a cache keeps what that needs with it
    identity: Identity | None = None
    needs: tuple[Trait, ...] = ()
    # An edit is checked by this: once it and its partners are overwritten, they alone decide a later site.
    partners: tuple[str, ...] = ()
    decides: tuple[str, int] | None = None  # and how many layers on; by default its sublayer's output

    @property
    def weights_needed(self) -> list[str]:
        """The sites whose weights a cache of this site holds."""
        return list(dict.fromkeys(name for name in (self.weight and self.name, self.through) if name))

    @property
    def is_pattern(self) -> bool:
        return "key_position" in self.axes

    def keys(self, kind: Kind) -> Literal["earlier", "all", "source"]:
        """Which tokens a query of this pattern attends to: those up to itself, its whole prompt, or the encoder's."""
        return "source" if self.sublayer == "cross" else "all" if kind == "masked" else "earlier"

    @property
    def writes(self) -> bool:
        """Whether its weight is its sublayer's output matrix."""
        return self.through == self.name

    @property
    def places(self) -> tuple[str, ...]:
        """The axes that say where in a run a number lies."""
        return ("layer",) * self.layered + ("position", *self.axes)

    @property
    def checked_with(self) -> list[str]:
        """The sites that take part in its check, itself first."""
        others = (*self.identity.inputs, *self.identity.outputs) if self.identity else ()
        return list(dict.fromkeys((self.name, *others)))


_HEADS = ("head", "neuron")
_PATTERN = ("head", "key_position")
_QKV = ("attn.q", "attn.k", "attn.v")
_BLOCK_END = ("resid.post", 0)
_STREAM = Identity("sum", ("resid.pre", "attn.out", "mlp.out"), ("resid.post",))
_MIDDLE = Identity("sum", ("resid.pre", "attn.out"), ("resid.mid",))
_ROUTES = Identity("routes", ("mlp.in", "mlp.router"), ("mlp.out_pre_norm",))


def _weighted(name: str, title: str, weight: str, through: str, space: Literal["write", "match"] = "write") -> Site:
    """A row for heads or neurons."""
    sublayer: Sublayer = "attn" if name.startswith("attn") else "mlp"
    reads = Identity("reads", (f"{sublayer}.in",), (name,))
    writes = Identity("writes", (name,), (f"{sublayer}.out_pre_norm", f"{sublayer}.out"))
    return Site(
        name,
        title,
        sublayer,
        _HEADS if sublayer == "attn" else ("neuron",),
        space,
        weight,
        through,
        tuned="component" if space == "write" else None,
        attributed=through == name,
        identity=writes if through == name else reads,
        needs=() if sublayer == "attn" else ("neurons",),
    )


SITES = {
    site.name: site
    for site in (
        Site(
            "embed",
            "EMBEDDING",
            tuned="component",
            state_offset=0,
            layered=False,
            attributed=True,
            needs=("wide embedding",),
            decides=("resid.pre", 0),
        ),
        Site("resid.pre", "RESIDUAL_PRE", tuned="state", state_offset=0, decides=_BLOCK_END),
        Site(
            "resid.mid",
            "RESIDUAL_MID",
            tuned="state",
            identity=_MIDDLE,
            needs=("sequential", "summed"),
            decides=_BLOCK_END,
        ),
        Site("resid.post", "RESIDUAL_POST", tuned="state", decides=("resid.pre", 1)),
        Site("attn.in", "ATTENTION_IN", "attn"),
        _weighted("attn.q", "ATTENTION_Q", "W_Q", "attn.k", "match")._replace(partners=_QKV),
        _weighted("attn.k", "ATTENTION_K", "W_K", "attn.q", "match")._replace(shared_heads=True, partners=_QKV),
        _weighted("attn.v", "ATTENTION_V", "W_V", "attn.z")._replace(shared_heads=True, partners=_QKV),
        Site("attn.pattern", "ATTENTION_PATTERN", "attn", _PATTERN, None, partners=("attn.v",)),
        _weighted("attn.z", "ATTENTION_Z", "W_O", "attn.z"),
        Site("attn.out_pre_norm", "ATTENTION_OUT_PRE_NORM", "attn", scaled=True),
        Site("attn.out", "ATTENTION_OUT", "attn", tuned="component", identity=_STREAM, needs=("summed",)),
        Site("cross.pattern", "CROSS_PATTERN", "cross", _PATTERN, None, needs=("encoder",)),
        _weighted("attn.z", "CROSS_Z", "W_O", "attn.z")._replace(
            name="cross.z",
            sublayer="cross",
            through="cross.z",
            identity=Identity("writes", ("cross.z",), ("cross.out", "cross.out")),
            needs=("encoder",),
        ),
        Site("cross.out", "CROSS_OUT", "cross", tuned="component", identity=_STREAM, needs=("encoder",)),
        Site("mlp.in", "MLP_IN", "mlp"),
        Site(
            "mlp.router",
            "MLP_ROUTER",
            "mlp",
            ("expert",),
            None,
            identity=_ROUTES,
            needs=("experts",),
            partners=("mlp.in",),
        ),
        _weighted("mlp.pre", "MLP_PRE", "W_gate", "mlp.post")._replace(partners=("mlp.pre_linear",)),
        _weighted("mlp.pre_linear", "MLP_PRE_LINEAR", "W_in", "mlp.post")._replace(
            needs=("neurons", "gated"), partners=("mlp.pre",)
        ),
        _weighted("mlp.post", "MLP_POST", "W_out", "mlp.post"),
        Site("mlp.out_pre_norm", "MLP_OUT_PRE_NORM", "mlp", scaled=True),
        Site("mlp.out", "MLP_OUT", "mlp", tuned="component", attributed=True, identity=_STREAM, needs=("summed",)),
    )
}
# The site through which each sublayer writes; and the stream, as it enters and leaves a block.
WRITERS = {site.sublayer: site for site in SITES.values() if site.writes}
BLOCK_INPUT, BLOCK_OUTPUT = SITES["resid.pre"], SITES["resid.post"]
ROUTER = SITES["mlp.router"]
NEURON_SITES = [site for site in SITES.values() if "neurons" in site.needs]  # whose weights an expert has too
SHARED = "shared"  # the label of the expert that every token goes through


def expert_rows(site: Site) -> tuple[Site, Site]:
    """Rows for this site's weights in the routed experts, and in the shared one. They have no activations."""
    shared = Site(f"{site.name}.{SHARED}", site.title, "mlp", weight=site.weight)
    return shared._replace(name=f"{site.name}.experts", axes=("expert", "neuron")), shared


EXPERT_WEIGHTS = {row.name: row for site in NEURON_SITES for row in expert_rows(site)}


@functools.cache
def sites_of(kind: Kind, *, is_summed: bool) -> dict[str, Site]:
    """The table with the sums that hold in such a model: cross-attention is a term, and a normed stream is no sum."""

    def fitted(site: Site) -> Site:
        if site.identity is None or site.identity.kind != "sum":
            return site
        inputs = site.identity.inputs + ("cross.out",) * (kind == "encoder-decoder")
        return site._replace(identity=site.identity._replace(inputs=inputs) if is_summed else None)

    return {name: fitted(site) for name, site in SITES.items()}


def find_site(name: str) -> Site:
    """The row for `name`, in any letter case."""
    site = SITES.get(name.lower()) if isinstance(name, str) else None
    if site is None:
        raise ValueError(f"Unknown site {name!r}. Use one of: {', '.join(SITES)}.")
    return site


def require_readable(site: Site, lens: str) -> None:
    """Refuse a site that `lens` ("logit_lens", "tuned_lens" or "parameter_lens") has no way to read."""
    if lens == "parameter_lens":
        if site.weight is None:
            named = ", ".join(name for name, row in SITES.items() if row.weight)
            raise ValueError(f"Site {site.name!r} names no weight vector. Use one of: {named}.")
    elif site.is_pattern:
        raise ValueError(
            f"Site {site.name!r} holds attention probabilities, which cannot be read out onto the vocabulary. "
            f"Read {WRITERS[site.sublayer].name!r} for what a head writes."
        )
    elif site.space is None:
        raise ValueError(
            f"Site {site.name!r} holds the weights of experts, which cannot be read out onto the vocabulary. "
            "Read 'mlp.out' for what they write, or draw it with plot_experts."
        )
    elif lens == "tuned_lens" and site.tuned is None:
        cause = (
            "translating a query or key would need the other side of its head"
            if site.space == "match"
            else "translators are fitted on residual states and what is added to them, which this is not"
        )
        raise ValueError(f"The tuned lens cannot read {site.name!r}: {cause}. Use the logit lens.")
