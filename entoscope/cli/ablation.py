"""`--ablate`: the heads to zero."""

import re
from typing import Any

import entoscope as es

Heads = list[tuple[int, int]]


def parse_heads(texts: list[str] | None) -> Heads:
    heads = []
    for part in ",".join(texts).split(",") if texts else ():
        if not (match := re.fullmatch(r"\s*(\d{1,6})\.(\d{1,6})\s*", part)):
            raise ValueError(
                f"--ablate {part!r} is not a head. Write its layer and its number, both from 0: 9.8, or 9.8,10.0."
            )
        heads.append((int(match[1]), int(match[2])))
    return list(dict.fromkeys(heads))


def zeroed(heads: Heads, model: Any, device: str | None) -> list[Any]:
    """The edits that zero these heads at every position."""
    from entoscope.model.forms import as_model
    from entoscope.sites import SITES

    live = as_model(model, device)
    for layer, head in heads:
        live.require(SITES["attn.z"], [layer] if layer < live.n_layers else [])
        if layer >= live.n_layers or head >= live.n_heads:
            raise ValueError(
                f"--ablate {layer}.{head} is outside this model, which has {live.n_layers} layers of {live.n_heads} "
                f"heads. Use 0.0 to {live.n_layers - 1}.{live.n_heads - 1}."
            )
    return [es.place(0, "attn.z", layer=layer, head=head) for layer, head in heads]


def describe_heads(heads: Heads, kind: str) -> str:
    which = "self-attention " * (kind == "encoder-decoder")
    return f"{which}head{'s' * (len(heads) > 1)} {', '.join(f'{layer}.{head}' for layer, head in heads)} zeroed"
