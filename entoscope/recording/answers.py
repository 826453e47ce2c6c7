"""The answers that are recorded after prompts."""

from typing import Any

import numpy as np

from entoscope.errors import is_integer
from entoscope.interventions.runs import Run
from entoscope.interventions.targets import for_each_prompt
from entoscope.model.inputs import checked_ids
from entoscope.model.interface import Model
from entoscope.text.labels import TokenizerVocabulary
from entoscope.text.prompts import as_ids


def answer_ids(model: Model, run: Run, answers: Any) -> list[np.ndarray]:
    """Each answer as the continuation of its prompt, or as the whole of what an encoder-decoder writes."""
    if model.kind == "masked":
        raise ValueError(
            f"{model.name!r} is a masked model, which reads a text whole and continues none. Leave answers out, and "
            "put its mask token in the prompt."
        )
    is_ids = isinstance(answers, list | tuple) and len(run.inputs) == 1 and all(map(is_integer, answers))
    found, vocabulary = [], run.vocabulary
    for i, answer in enumerate(for_each_prompt([answers] if is_ids else answers, "answers", len(run.inputs))):
        is_sequence = isinstance(answer, list | tuple) or getattr(answer, "ndim", 0) == 1
        if not (
            isinstance(answer, str)
            or is_integer(answer)
            or (is_sequence and np.asarray(answer[:1]).dtype.kind in "iuf")
        ):
            raise ValueError(f"Answer {i} is {repr(answer)[:60]}. Give its text as one string, or its token ids.")
        if not is_integer(answer) and not len(answer):
            raise ValueError(f"Answer {i} is empty. Give it some text, or leave its prompt out.")
        if isinstance(answer, str):
            if not isinstance(vocabulary, TokenizerVocabulary):
                raise ValueError(f"No tokenizer was found for {model.name!r}. Pass tokenizer=, or give token ids.")
            spell = vocabulary.continuation if run.kind == "decoder" else vocabulary.answer
            answer = spell(answer, run.inputs[i])
        found.append(checked_ids(model, as_ids([answer] if is_integer(answer) else answer), f"Answer {i}"))
        if (total := len(run.inputs[i]) + len(found[-1])) > model.context:
            raise ValueError(
                f"Prompt {i} and its answer have {total} tokens, and the context of {model.name!r} holds "
                f"{model.context}. Shorten them."
            )
    return found
