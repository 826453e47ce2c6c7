"""The 18 places in a transformer that can be recorded, and how each lens treats them."""

from typing import Literal, NamedTuple


class Site(NamedTuple):
    """One row of the table.

    `space` says how an activation reaches the vocabulary: `stream` is already a residual-stream vector, `write`
    becomes one through a weight, and `match` is scored against the embedding through the other side of its head.
    `tuned` says whether it takes a whole translator (`state`) or only the linear part (`component`).
    """

    name: str
    hook: str  # TransformerLens's name, after "blocks.{layer}."
    axes: tuple[str, ...] = ("neuron",)  # after prompt, layer and position
    space: Literal["stream", "write", "match"] | None = "stream"
    weight: str | None = None  # the block's matrix that the parameter lens reads
    through: str | None = None  # the site whose weight the activation lenses read it through
    tuned: Literal["state", "component"] | None = None
    state_offset: int = 1  # its translator is that of state `layer + state_offset`
    layered: bool = True
    shared_heads: bool = False  # has fewer heads under grouped-query attention

    @property
    def weights_needed(self) -> list[str]:
        """The sites whose weights a cache of this site holds."""
        return list(dict.fromkeys(name for name in (self.weight and self.name, self.through) if name))


_HEADS = ("head", "neuron")

SITES = {
    site.name: site
    for site in (
        Site("embed", "hook_embed", tuned="component", state_offset=0, layered=False),
        Site("resid.pre", "hook_resid_pre", tuned="state", state_offset=0),
        Site("resid.mid", "hook_resid_mid", tuned="state"),
        Site("resid.post", "hook_resid_post", tuned="state"),
        Site("attn.in", "attn.hook_in"),
        Site("attn.q", "attn.hook_q", _HEADS, "match", "W_Q", "attn.k"),
        Site("attn.k", "attn.hook_k", _HEADS, "match", "W_K", "attn.q", shared_heads=True),
        Site("attn.v", "attn.hook_v", _HEADS, "write", "W_V", "attn.z", "component", shared_heads=True),
        Site("attn.pattern", "attn.hook_pattern", ("head", "key_position"), None),
        Site("attn.z", "attn.hook_z", _HEADS, "write", "W_O", "attn.z", "component"),
        Site("attn.out_pre_norm", "attn.o.hook_out"),
        Site("attn.out", "hook_attn_out", tuned="component"),
        Site("mlp.in", "mlp.hook_in"),
        Site("mlp.pre", "mlp.hook_pre", space="write", weight="W_gate", through="mlp.post", tuned="component"),
        Site(
            "mlp.pre_linear", "mlp.hook_pre_linear", space="write", weight="W_in", through="mlp.post", tuned="component"
        ),
        Site("mlp.post", "mlp.hook_post", space="write", weight="W_out", through="mlp.post", tuned="component"),
        Site("mlp.out_pre_norm", "mlp.out.hook_out"),
        Site("mlp.out", "hook_mlp_out", tuned="component"),
    )
}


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
    elif site.space is None:
        raise ValueError(
            f"Site {site.name!r} holds attention probabilities, which cannot be read out onto the vocabulary. "
            "Read 'attn.z' for what a head writes."
        )
    elif lens == "tuned_lens" and site.tuned is None:
        cause = (
            "translating a query or key would need the other side of its head"
            if site.space == "match"
            else "translators are fitted on residual states and what is added to them, which this is not"
        )
        raise ValueError(f"The tuned lens cannot read {site.name!r}: {cause}. Use the logit lens.")
