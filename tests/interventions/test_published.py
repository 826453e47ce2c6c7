"""Indirect object identification in gpt2, from the saved outputs of TransformerLens's demo of activation patching.

github.com/TransformerLensOrg/TransformerLens, demos/Activation_Patching_in_TL_Demo.ipynb
"""

import pytest
import transformers

import entoscope as es
from tests.oracle import assert_close

pytestmark = pytest.mark.slow

STORIES = [
    ("When John and Mary went to the shops,{} gave the bag to", " Mary", " John"),
    ("When Tom and James went to the park,{} gave the ball to", " Tom", " James"),
    ("When Dan and Sid went to the shops,{} gave an apple to", " Dan", " Sid"),
    ("After Martin and Amy went to the park,{} gave a drink to", " Martin", " Amy"),
]
CASES = [(story, *pair) for story, a, b in STORIES for pair in ((a, b), (b, a))]
CLEAN_DIFFERENCE = 3.5519
SHARES = [  # of the gap between the corrupt prompts and the clean ones
    ("resid.pre", {"layer": 7, "position": 10}, 0.9228),
    ("attn.out", {"layer": 8, "position": 14}, 0.5697),
    ("mlp.out", {"layer": 0, "position": 10}, 0.8508),
    ("attn.z", {"layer": 10, "head": 7}, -0.4799),
    ("attn.v", {"layer": 8, "head": 6}, 0.3172),
    ("attn.pattern", {"layer": 11, "head": 10}, -0.3205),
]
ESTIMATES = [
    (10, 7, -0.4033),
    (9, 9, 0.3768),
    (8, 6, 0.3593),
    (5, 5, 0.2823),
    (11, 10, -0.2812),
    (8, 10, 0.2729),
    (7, 9, 0.1731),
]


def test_patching_the_clean_prompts_into_the_corrupt_ones(real):
    model, text = real("gpt2"), {"tokenizer": transformers.AutoTokenizer.from_pretrained("gpt2"), "prepend_bos": True}
    _, right, wrong = map(list, zip(*CASES, strict=True))
    clean = es.record(model, [story.format(b) for story, _, b in CASES], [site for site, *_ in SHARES], **text)
    corrupt = [story.format(a) for story, a, _ in CASES]
    for site, cell, share in SHARES:
        x = es.activations(clean, site, **cell)
        result = es.patch(model, corrupt, replace=x, target=right, versus=wrong, **text)
        assert_close(result.baseline.mean(), -CLEAN_DIFFERENCE, 1e-3)
        assert result.effect.mean().item() / (2 * CLEAN_DIFFERENCE) == pytest.approx(share, abs=1e-3), site


def test_the_gradient_estimates_of_the_attribution_patching_demo(real):
    model, text = real("gpt2"), {"tokenizer": transformers.AutoTokenizer.from_pretrained("gpt2"), "prepend_bos": True}
    _, right, wrong = map(list, zip(*CASES, strict=True))
    z = es.activations(es.record(model, [story.format(b) for story, _, b in CASES], "attn.z", **text), "attn.z")
    corrupt, options = [story.format(a) for story, a, _ in CASES], {"over": ["layer", "head"], "method": "gradient"}
    effect = es.patch(model, corrupt, replace=z, target=right, versus=wrong, **options, **text).effect.mean("prompt")
    for layer, head, share in ESTIMATES:
        assert effect[layer, head].item() / (2 * CLEAN_DIFFERENCE) == pytest.approx(share, abs=1e-3)
