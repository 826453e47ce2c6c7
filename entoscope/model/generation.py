"""Greedy continuations, by `transformers`' own decoding."""

import itertools
from typing import Any

import numpy as np
import torch

from entoscope.model.batching import batches
from entoscope.model.live import LiveModel
from entoscope.progress import progress_bar


def extend(
    model: LiveModel, prompts: list[np.ndarray], count: int, batch_size: int | None, progress: bool | None
) -> list[np.ndarray]:
    """Each prompt with up to `count` more tokens. It stops after an end token, or when the context is full."""
    lengths, extended = np.array([len(prompt) for prompt in prompts]), list(prompts)
    generator = model.bridge.original_model if model.unwrapped is None else model.unwrapped
    with model.running(generator), progress_bar(progress, "Generating", len(prompts), " prompts") as bar:
        for batch in batches(model, lengths, batch_size):
            for room, group in itertools.groupby(batch, lambda i: min(count, model.context - int(lengths[i]))):
                indices = list(group)
                if room:
                    for i, new in zip(indices, _continue(generator, [prompts[i] for i in indices], room), strict=True):
                        extended[i] = np.concatenate([prompts[i], new], dtype=np.int32)
                bar.update(len(indices))
    return extended


def _continue(generator: Any, prompts: list[np.ndarray], count: int) -> list[np.ndarray]:
    width = max(map(len, prompts))
    ids = np.stack([np.pad(prompt, (width - len(prompt), 0), mode="edge") for prompt in prompts])
    mask = np.arange(width) >= width - np.array([[len(prompt)] for prompt in prompts])
    # A model's own settings may ask for sampling or penalties, and a lens should see the plain best token.
    greedy = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0}
    output = generator.generate(
        input_ids=torch.tensor(ids, dtype=torch.int64, device=generator.device),
        attention_mask=torch.tensor(mask, dtype=torch.int64, device=generator.device),
        max_new_tokens=count,
        max_length=None,
        pad_token_id=0,
        return_dict_in_generate=False,
        **greedy,
    )
    new = output[:, width:].cpu().numpy()
    ends = np.isin(new, generator.generation_config.eos_token_id)
    return [row[: end.argmax() + 1] if end.any() else row for row, end in zip(new, ends, strict=True)]
