"""The nodes of a cache. docs/stores.md describes them.

Activations are packed: they have one `row` for each recorded token, prompt after prompt, and no padding.
"""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from entoscope.cache.selectors import locate
from entoscope.cache.tensors import tensor_variable, tensors_of
from entoscope.errors import argument
from entoscope.internals.of_xarray import text_variable
from entoscope.sites import SITES, Kind, Site
from entoscope.store.numbering import TOKEN_AXES, UNIT_AXES, require_whole, sliced
from entoscope.text.encoder import tokenizer_json_of
from entoscope.text.labels import Vocabulary, vocabulary_from_json

Table = Any  # a read-only array, or a model's own tensor in its own dtype; `to_tensor` takes both

_READOUT_DIMS = {
    "unembedding": ("vocab", "d_model"),
    "embedding": ("vocab", "d_model"),
    "unembedding_bias": ("vocab",),
    "norm_gain": ("d_model",),
    "norm_bias": ("d_model",),
    "head_weight": ("head_output", "d_model"),
    "head_bias": ("d_model",),
    "head_norm_gain": ("d_model",),
    "head_norm_bias": ("d_model",),
}


class Tokens:
    """The token ids of all prompts, end to end with whatever follows each, and which of them have rows.

    Those of an encoder-decoder are its decoder's, and `source` holds the ids and lengths that its encoder read.
    """

    def __init__(
        self,
        ids: np.ndarray,
        lengths: np.ndarray,
        kept: np.ndarray,
        generated: np.ndarray,
        answer: np.ndarray | None = None,
        *,
        kind: Kind = "decoder",
        source: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> None:
        self.ids, self.lengths, self.kept = ids, lengths.astype(np.int64), kept
        self.generated, self.answer, self.kind, self._source = generated, answer, kind, source
        self.starts = np.concatenate([[0], np.cumsum(self.lengths)])

    @classmethod
    def of(cls, cache: xr.DataTree, site: str | None = None) -> "Tokens":
        """The rows are those of the states, or of the activations of `site`."""
        if "tokens" not in cache.children:
            raise ValueError("This cache holds weights alone, and no prompts. Record it again with prompts.")
        for node in cache.subtree:
            require_whole(node, TOKEN_AXES)
        node = cache.children["tokens"]
        names = [name for name in ("token", "length", "kept", "generated", "answer") if name in node.variables]
        source = (array(node, "source"), array(node, "source_length")) if "source" in node.variables else None
        tokens = cls(*(array(node, name) for name in names), kind=kind_of(cache), source=source)
        tokens._require_sizes(cache)
        return tokens if site is None else tokens.of_node(cache["activations"].children[site])

    def of_node(self, node: Any) -> "Tokens":
        return self.keeping(array(node, "kept")) if "kept" in node.variables else self

    def keeping(self, kept: np.ndarray) -> "Tokens":
        return Tokens(self.ids, self.lengths, kept, self.generated, self.answer, kind=self.kind, source=self._source)

    @functools.cached_property
    def sources(self) -> list[np.ndarray] | None:
        return self._source and np.split(self._source[0], np.cumsum(self._source[1])[:-1])

    def keys_of(self, pattern: Site) -> "Tokens":
        """The tokens that it attends to."""
        return self.as_given if pattern.keys(self.kind) == "source" else self

    @property
    def as_given(self) -> "Tokens":
        """Those that start with the prompts: an encoder's, if there is one."""
        if self._source is None:
            return self
        nowhere = np.zeros(len(self._source[0]), bool)
        return Tokens(*self._source, nowhere, nowhere)

    def _require_sizes(self, cache: xr.DataTree) -> None:
        """For axes that are not numbered, as in a store that plain xarray opened."""
        if self.lengths.ndim != 1 or self.ids.shape != (self.starts[-1],):
            raise sliced("prompt_index", "token_index")
        if self._source and self._source[0].shape != (self._source[1].sum(),):
            raise sliced("source_index")
        for node in cache.subtree:
            for name in {"activation", "final", "initial"} & node.variables.keys():
                sizes, own = node.variables[name].sizes, self.of_node(node)
                site = SITES.get(str(node.name))
                dim = "pair" if site and site.is_pattern else "row"
                if sizes.get(dim) != (own.offsets(site)[-1] if dim == "pair" else np.count_nonzero(own.kept)):
                    raise sliced(dim)

    def node(self) -> xr.Dataset:
        per_token = {"token": self.ids, "kept": self.kept, "generated": self.generated, "answer": self.answer}
        variables = {name: ("token_index", values) for name, values in per_token.items() if values is not None}
        if self._source:
            variables |= {
                "source": ("source_index", self._source[0]),
                "source_length": ("prompt_index", self._source[1]),
            }
        return xr.Dataset(variables | {"length": ("prompt_index", self.lengths)})  # so that `cache.sel(prompt=)` fails

    @functools.cached_property
    def prompt_lengths(self) -> np.ndarray:
        """What a negative position counts from, which leaves out an answer."""
        return self.lengths if self.answer is None else self.lengths - self._count(self.answer)

    @property
    def given_lengths(self) -> np.ndarray:
        """Without an answer, or what was generated."""
        return self.prompt_lengths - self._count(self.generated)

    def _count(self, flags: np.ndarray) -> np.ndarray:
        return np.add.reduceat(flags, self.starts[:-1], dtype=np.int64)

    def absolute(self, prompts: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Position labels as indices into each of `prompts`; -1 where it has none."""
        index = positions + self.prompt_lengths[prompts] * (positions < 0)
        return np.where((index >= 0) & (index < self.lengths[prompts]), index, -1)

    def of_prompt(self, prompt: int) -> np.ndarray:
        return self.ids[self.starts[prompt] : self.starts[prompt + 1]]

    def index(self, prompts: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """The place in `ids` of each position of each prompt; -1 where the position is -1."""
        return np.where(positions < 0, -1, self.starts[prompts] + positions)

    def key_counts(self, pattern: Site) -> np.ndarray:
        """How many keys each token has."""
        if pattern.keys(self.kind) == "earlier":
            return np.arange(len(self.ids)) - np.repeat(self.starts[:-1], self.lengths) + 1
        return np.repeat(self.keys_of(pattern).lengths, self.lengths)

    def offsets(self, site: Site | None = None) -> np.ndarray:
        """Where each token's rows start, then their total. In a pattern, a token has a row for each of its keys."""
        counts = self.kept * self.key_counts(site) if site and site.is_pattern else self.kept
        return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def kind_of(cache: xr.DataTree) -> Kind:
    return cache.attrs.get("kind", "decoder")


def activation_dims(site: Site) -> tuple[str, ...]:
    return ("layer",) * site.layered + (("pair", "head") if site.is_pattern else ("row", *site.axes))


def axis_sizes(site: Site, shape: Sequence[int]) -> dict[str, int]:
    """The attributes of a site's node: the sizes of its own axes, by which slicing is noticed."""
    return dict(zip(site.axes, map(int, shape), strict=False))


def readout_node(arrays: Mapping[str, Table], settings: Mapping[str, Any]) -> xr.Dataset:
    variables = {
        name: (xr.Variable if isinstance(values, np.ndarray) else tensor_variable)(_READOUT_DIMS[name], values)
        for name, values in arrays.items()
    }
    return xr.Dataset(variables, attrs=settings)


def _readout(cache: xr.DataTree) -> Any:
    require_whole(cache["readout"])
    return cache["readout"]


def vocabulary_node(tokenizer_json: bytes | None = None, labels: Sequence[str] | None = None) -> xr.Dataset:
    if labels is not None:
        return xr.Dataset({"labels_json": ("byte", np.frombuffer(json.dumps(list(labels)).encode(), np.uint8))})
    return xr.Dataset({"tokenizer_json": ("byte", np.frombuffer(tokenizer_json, np.uint8))} if tokenizer_json else {})


def vocabulary_of(cache: xr.DataTree) -> Vocabulary:
    node = cache["vocabulary"]
    if data := tokenizer_json_of(cache):
        return vocabulary_from_json(data)
    return Vocabulary(json.loads(array(node, "labels_json").tobytes()) if "labels_json" in node.variables else ())


def has_token_ids(cache: xr.DataTree) -> bool:
    return cache.attrs.get("has_tokens", True)


def vocab_size(cache: xr.DataTree) -> int:
    return _readout(cache).sizes["vocab"]


def readout_arrays(cache: xr.DataTree) -> dict[str, Table]:
    """What reading a state takes, which leaves out the embedding."""
    node = _readout(cache)
    return {str(name): _table(node, str(name)) for name in node.data_vars if name != "embedding"}


def token_matrix(cache: xr.DataTree, projection: str) -> Table:
    """The "embedding" or the "unembedding", over `[vocab, d_model]`. Tied ones are kept once."""
    node = _readout(cache)
    if projection not in ("unembedding", "embedding"):
        raise ValueError(f"projection={projection!r} is unknown. Use 'unembedding' or 'embedding'.")
    if projection == "embedding" and not node.attrs.get("has_embedding", True):
        raise ValueError("This reading needs the embedding, which this cache lacks. Give cache_from_arrays embedding=.")
    return _table(node, projection if projection in node.variables else "unembedding")


def _table(node: Any, name: str) -> Table:
    tensor = tensors_of(node.variables[name])
    return array(node, name) if tensor is None else tensor


def layer_slice(node: Any, name: str, layer: int) -> Table:
    """One layer of a variable, by its label."""
    variable, place = node.variables[name], int(locate("layer", np.array(layer), node.variables["layer"].values))
    tensors = tensors_of(variable)
    return variable[place].values if tensors is None else tensors[place]


def array(node: Any, name: str) -> np.ndarray:
    """A whole variable, read-only. It is read from a store once, and is then always the same object."""
    values = node.variables[name].load().values
    values.flags.writeable = False
    return values


def recorded(cache: xr.DataTree, kind: str) -> list[str]:
    """The sites that have "activations" or "weights"."""
    return list(cache[kind].children) if kind in cache.children else []


def site_node(cache: xr.DataTree, kind: str, site: str) -> Any:
    if site not in recorded(cache, kind):
        held = ", ".join(recorded(cache, kind)) or "no site"
        remedy = f"Record again with {site!r} in {argument('sites')}."
        remedy = f"{remedy[:-1]}, and gradients_of=." if kind == "gradients" else remedy
        remedy = (
            f"Give cache_from_arrays {site!r} in {kind}=."
            if cache.attrs.get("from_arrays") and kind != "gradients"
            else remedy
        )
        raise ValueError(f"This cache has no {kind} for {site!r}: it has those of {held}. {remedy}")
    node = cache[kind].children[site]
    require_whole(node, UNIT_AXES)
    require_whole(cache["readout"], ["d_model"])
    if ("layer" in node.coords and "layer" not in node.dims) or any(
        node.sizes.get(axis) != node.attrs[axis] for axis in node.attrs.keys() & UNIT_AXES
    ):
        raise ValueError(
            f"The {kind} of {site!r} were sliced inside the cache, which loses their labels. Keep the cache whole, "
            f"and select with {kind}(cache, site, ...)."
        )
    return node


def held_units(node: Any, axis: str) -> tuple[np.ndarray, int]:
    """The heads or neurons that a site's node holds, and how many the model has."""
    whole = node.attrs.get(f"whole_{axis}")
    return (np.arange(node.sizes[axis]), node.sizes[axis]) if whole is None else (node.variables[axis].values, whole)


def position_attrs(cache: xr.DataTree, node: Any) -> Mapping[Any, Any]:
    """Those that say which positions of a site were recorded."""
    return node.attrs if "kept" in node.variables else cache.attrs


def final_states(cache: xr.DataTree, purpose: str) -> xr.Variable:
    if "states" not in cache.children or "final" not in cache["states"].variables:
        raise ValueError(
            f"{purpose} needs the model's final state, which this cache lacks. Record it with prompts and without "
            "final_state=False, or give cache_from_arrays final_state=."
        )
    return cache["states"].variables["final"]


def scalar(text: str) -> xr.Variable:
    """A string for a scalar coordinate, which NumPy would otherwise make `<U`."""
    return text_variable((), np.array(text, dtype=object))
