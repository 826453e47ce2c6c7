"""What a store holds, and whether all of it is sound."""

from entoscope.cache import layout
from entoscope.cache.store.location import Location, Store
from entoscope.cache.store.reading import open_cache
from entoscope.cache.store.writer import pieces
from entoscope.plumbing import in_bytes, progress_bar, summarise
from entoscope.text.labels import escape


def verify_store(store: Store, *, progress: bool | None = None) -> None:
    """Read every chunk of a store, and raise `StoreError` at the first that is missing or fails its checksum."""
    variables = [variable for node in open_cache(store).subtree for variable in node.data_vars.variables.values()]
    with progress_bar(progress, "Verifying", sum(variable.nbytes for variable in variables), "B") as bar:
        for variable in variables:
            for key in pieces(variable, variable.encoding["preferred_chunks"]):
                bar.update(variable.isel(key).values.nbytes)


def describe_store(store: Store) -> str:
    cache = open_cache(store)
    attrs = cache.attrs
    kind = attrs["model_dtype"] + ", compatibility mode" * attrs["compatibility_mode"]
    facts = {
        "format": attrs["entoscope_format"],
        "size": in_bytes(sum(Location(store).files().values())),
        "model": f"{attrs['model']} ({attrs['n_layers']} layers, width {attrs['d_model']}, {kind})",
        "revision": attrs["revision"] or "unknown",
    }
    if "tokens" in cache.children:
        sizes = cache["tokens"].sizes
        facts["prompts"] = f"{sizes['prompt_index']:,}, with {sizes['token_index']:,} tokens"
        facts["BOS"] = "added to text" if attrs["prepend_bos"] else "not added"
        facts["positions"] = summarise(attrs["positions"]) if "positions" in attrs else "all"
        facts["positions"] = "one for each prompt" if "prompt_positions" in attrs else facts["positions"]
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
