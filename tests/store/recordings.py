"""A small recording with many chunks and windows, and a way to interrupt it."""

import random

import entoscope as es
from entoscope.recording import capture, streaming
from entoscope.store import writer
from tests import tiny

PROMPTS = tiny.prompts(*random.Random(0).choices(range(1, 40), k=40))
SITES = ["resid.post", "attn.pattern", "embed"]


def shrink(patch):
    patch.setattr(streaming, "WINDOW_TOKENS", {"cpu": 100})
    patch.setattr(writer, "_MOST_ROWS", 64)
    patch.setattr(writer, "_ROW_CHUNK_BYTES", 20_000)


def make(store=None, **options):
    return es.record(**{"model": tiny.shared(), "prompts": iter(PROMPTS), "sites": SITES, "store": store} | options)


def interrupt(patch, after, error=KeyboardInterrupt):
    """Stop the recording as it begins a window, after `after` of them."""
    calls, record_window = iter(range(after)), capture.Recorder.record

    def stopping(*arguments, **options):
        if next(calls, None) is None:
            raise error
        return record_window(*arguments, **options)

    patch.setattr(capture.Recorder, "record", stopping)
