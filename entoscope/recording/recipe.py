"""What makes two recordings the same. A value of None stands for what every store of format 1 had."""

import uuid
from typing import Any

import numpy as np

from entoscope.hashing import digest
from entoscope.interventions.edits import Edit, edits_digest
from entoscope.interventions.runs import Run
from entoscope.model.interface import Model
from entoscope.recording.selection import Kept, shared_positions
from entoscope.store.format import library_versions
from entoscope.text.encoder import vocabulary_hash


def recipe_of(
    model: Model,
    run: Run,
    kept: list[Kept],
    edits: list[Edit],
    answers: list[np.ndarray] | None,
    dtype: str,
    generate: int,
    final_state: bool,
) -> dict[str, Any]:
    versions, layers = library_versions(), sorted({layer for each in kept for layer in each.layers})
    positions = shared_positions(kept) if kept else {}
    own = sorted(
        repr((site.name, own_layers, own_positions, {axis: held.tolist() for axis, held in units.items()}))
        for site, own_layers, own_positions, units in kept
        if units or own_layers != layers or positions is None
    )
    return {
        "model": model.identity.weights + hook_mark(model),
        "settings": model.identity.settings,
        "libraries": [
            versions[f"{name}_version"] for name in ("entoscope", "torch", "transformers", "transformer_lens")
        ],
        "prompts": digest(*run.inputs, *run.sources or ()),
        "answers": answers and digest(*answers),
        "sites": sorted(each.site.name for each in kept),
        "layers": layers,
        "positions": digest(repr(positions)),
        "selections": digest(*own) if own else None,
        "dtype": dtype,
        "generate": generate,
        "final_state": None if final_state else False,
        "end tokens": model.end_tokens if generate else [],
        "tokenizer": vocabulary_hash(run.tokenizer_json) if run.tokenizer_json else "",
        "edits": edits_digest(edits),
    }


def hook_mark(model: Model) -> str:
    """What a hook does cannot be compared, so a run with the caller's hooks never counts as the same as another."""
    return uuid.uuid4().hex if model.hooks else ""
