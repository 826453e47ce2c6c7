"""What a store holds, in words."""

import math

import xarray as xr

from entoscope.cache import layout
from entoscope.errors import summarise
from entoscope.memory import in_bytes
from entoscope.store.chunks import ChunkFormat
from entoscope.store.location import Store
from entoscope.store.reading import open_cache
from entoscope.text.labels import escape


def describe_store(store: Store) -> str:
    cache = open_cache(store)
    attrs = cache.attrs
    kind = attrs["model_dtype"] + ", compatibility mode" * attrs["compatibility_mode"]
    kind += f", {layout.kind_of(cache)}" * (layout.kind_of(cache) != "decoder")
    facts = {
        "format": attrs["entoscope_format"],
        "size": in_bytes(_size(cache)),
        "model": f"{attrs['model']} ({attrs['n_layers']} layers, width {attrs['d_model']}, {kind})",
        "revision": attrs["revision"] or "unknown",
    }
    if attrs.get("branch", "main") not in ("", "main", attrs["revision"]):
        facts["revision"] = f"{attrs['branch']} ({facts['revision']})"
    if "hooks" in attrs:
        facts["hooks"] = summarise(attrs["hooks"])
    if "edits" in attrs:
        facts["edits"] = ", ".join(attrs["edits"][:20]) + ", ..." * (len(attrs["edits"]) > 20)
    if "gradients_of" in attrs:
        facts["gradients"] = attrs["gradients_of"]
    if "tokens" in cache.children:
        sizes = cache["tokens"].sizes
        facts["prompts"] = f"{sizes['prompt_index']:,}, with {sizes['token_index']:,} tokens"
        if "source_index" in sizes:
            facts["prompts"] += f" in the decoder and {sizes['source_index']:,} in the encoder"
        if layout.kind_of(cache) == "decoder":
            facts["BOS"] = "added to text" if attrs["prepend_bos"] else "not added"
        facts["positions"] = summarise(attrs["positions"]) if "positions" in attrs else "all"
        facts["positions"] = "one for each prompt" if "prompt_positions" in attrs else facts["positions"]
        own = any("kept" in node.variables for node in cache["activations"].children.values())
        facts["positions"] = "each site's own" if own else facts["positions"]
        facts["prompts"] += ", answers included" * ("answer" in cache["tokens"].variables)
        facts["activations"] = f"{', '.join(layout.recorded(cache, 'activations'))} ({attrs['dtype']})"
    facts["weights"] = ", ".join(["readout", *layout.recorded(cache, "weights")])
    layers = {
        layer for node in cache.subtree if "layer" in node.coords for layer in node.variables["layer"].values.tolist()
    }
    facts["layers"] = summarise(sorted(layers))
    versions = (
        f"{str(key).removesuffix('_version')} {value}" for key, value in attrs.items() if str(key).endswith("_version")
    )
    facts["made with"] = ", ".join(versions)
    return "\n".join(f"{name:12}{escape(str(value))}" for name, value in facts.items())


def _size(cache: xr.DataTree) -> int:
    """Worked out, since a web server cannot list files, and a bucket is slow to."""
    total, chunk_format = 0, ChunkFormat(cache.attrs)
    for variable in (variable for node in cache.subtree for variable in node.data_vars.variables.values()):
        chunks = variable.encoding["chunks"]
        count = math.prod(math.ceil(size / step) for size, step in zip(variable.shape, chunks, strict=True))
        total += count * chunk_format.file_size(chunks, variable.dtype)
    return total
