"""Further decoders, mixtures of experts and hybrids, against hooks on their plain blocks."""

import functools
import itertools
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr

import entoscope as es
from tests import other_kinds, tiny
from tests.oracle import assert_close, assert_reads_as, child
from tests.sampling import sample
from tests.tiny import _GEMMA, _GPT, _GROUPED, _PLAIN

PROMPTS, VECTOR = tiny.prompts(9, 3, 6), np.cos(np.arange(tiny.WIDTH, dtype=np.float32))
NEURONS = "mlp.pre mlp.pre_linear mlp.post"
REMEDY = "Choose (among those, or )?another site"

_HEADS, _WINDOW = _GROUPED | {"head_dim": 8}, {"sliding_window": 4}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 24}
_LINEAR = _HEADS | {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
_LINEAR |= {"linear_num_value_heads": 4, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_JAMBA = {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2, "num_experts_per_tok": 1}
_MAMBA = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 4}
_LLAMA_4 = {"intermediate_size_mlp": 40, "num_local_experts": 2, "attention_chunk_size": 4}
_GEMMA_4 = {"global_head_dim": 8, "vocab_size_per_layer_input": tiny.VOCAB, "hidden_size_per_layer_input": 8}
_DEEPSEEK = _PLAIN | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "n_group": 1}
_DEEPSEEK |= {"topk_group": 1, "first_k_dense_replace": 1, "num_key_value_heads": 4, "kv_lora_rank": 8}
_DEEPSEEK |= {"q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 6}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
_WITH_VISION = {"vision_config": _VISION | {"image_size": 8, "patch_size": 4}, "mm_tokens_per_image": 4}
_WITH_VISION |= {"text_config": _GEMMA | {"vocab_size": tiny.VOCAB, "final_logit_softcapping": None}}
_BEYOND_THE_STREAM = " ".join(site for site in tiny.USUAL_SITES if site not in ("embed", "resid.pre", "resid.post"))

# With the sites that each lacks in layer 1.
FAMILIES = {
    "Cohere2": ("cohere2", _GROUPED | _WINDOW, "resid.mid"),
    "GLM-4": ("glm4", _HEADS, ""),
    "GPTBigCode": ("gpt_bigcode", _GPT, "mlp.pre_linear"),
    "Gemma-3 with vision": ("gemma3", _WITH_VISION, ""),
    "Gemma-4": ("gemma4_text", _HEADS | _WINDOW | _GEMMA_4, "attn.out mlp.out"),
    "MPT": ("mpt", {"d_model": 32, "n_heads": 4, "n_layers": 3, "max_seq_len": 64}, "attn.q attn.k mlp.pre_linear"),
    "OLMo-3": ("olmo3", _GROUPED | _WINDOW, ""),
    "SmolLM3": ("smollm3", _GROUPED | {"no_rope_layer_interval": 2}, ""),
    "Starcoder2": ("starcoder2", _GROUPED | _WINDOW, "mlp.pre_linear"),
    "DeepSeek-V3": ("deepseek_v3", _DEEPSEEK, f"attn.q attn.k attn.v {NEURONS}"),
    "gpt-oss": ("gpt_oss", _HEADS | _WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2}, NEURONS),
    "Llama 4": ("llama4_text", _HEADS | _LLAMA_4, NEURONS),
    "OLMoE": ("olmoe", _PLAIN | {"num_experts": 4, "num_experts_per_tok": 2}, NEURONS),
    "Qwen2-MoE": ("qwen2_moe", _GROUPED | _SHARED, NEURONS),
    "Qwen3-MoE": ("qwen3_moe", _HEADS | _EXPERTS, NEURONS),
    "Falcon-H1": ("falcon_h1", _HEADS | _MAMBA, "resid.mid attn.out mlp.out"),
    "Jamba": ("jamba", _GROUPED | _JAMBA | {"use_mamba_kernels": False, "mamba_d_state": 4}, NEURONS),
    "LFM2": ("lfm2", _GROUPED | {"layer_types": ["conv", "full_attention", "conv"]}, ""),
    "Mamba": ("mamba", {"hidden_size": 32, "num_hidden_layers": 3, "state_size": 4}, _BEYOND_THE_STREAM),
    "Qwen3-Next": ("qwen3_next", _LINEAR | _SHARED, f"attn.q attn.k {NEURONS}"),
    "Qwen3.5": ("qwen3_5_text", _LINEAR, "attn.q attn.k"),
}


@functools.cache
def built(family):
    return tiny.build(*FAMILIES[family][:2])


def plain_run(model, ids, change=lambda layer, state: state):
    """Each block's output, and the logits."""
    states = []

    def hook(module, inputs, output):
        is_bare = isinstance(output, torch.Tensor)
        states.append(change(len(states), (output if is_bare else output[0]).clone()))
        return states[-1] if is_bare else (states[-1], *output[1:])

    base = child(model, "model") or model.base_model
    blocks = child(child(base, "language_model", "decoder") or base, "layers", "h", "blocks")
    handles = [block.register_forward_hook(hook) for block in blocks]
    try:
        logits = model(torch.tensor([ids]), use_cache=False).logits[0]
    finally:
        for handle in handles:
            handle.remove()
    return torch.cat(states), logits


@pytest.mark.parametrize("family", FAMILIES)
def test_the_stream_is_read_and_patched_as_on_the_plain_model(family):
    model = built(family)
    cache = es.record(model, PROMPTS, generate=2)
    result = es.patch(model, PROMPTS, add=es.place(VECTOR, "resid.post", position=-2), over="layer", target=5)
    for i, ids in enumerate(PROMPTS[:2]):
        x, (states, logits) = (
            es.activations(cache, "resid.post", prompt=i, position=range(len(ids))),
            plain_run(model, ids),
        )
        assert_close(x, states, 5e-4)
        assert_reads_as(es.logit_lens(x.isel(layer=-1), cache), logits)

        def steer(layer, state):
            state[0, -2] += torch.from_numpy(VECTOR) * (layer == 1)
            return state

        assert_close(result.patched[i, 1], plain_run(model, ids, steer)[1][-1].log_softmax(0)[5])


@pytest.mark.parametrize("family", sample(FAMILIES, ["DeepSeek-V3", "LFM2", "Mamba"]))
def test_each_site_passes_its_check_or_is_refused_with_the_reason(family):
    lacking = FAMILIES[family][2].split()
    es.record(built(family), PROMPTS, [site for site in tiny.USUAL_SITES if site not in lacking], layer=1)
    for site in lacking:
        with pytest.raises(ValueError, match=f"'{site}'.*: .* {REMEDY}"):
            es.record(built(family), PROMPTS, site, layer=1)
    assert es.record(built(family)).attrs["n_layers"] == tiny.LAYERS
    for site, layer in itertools.product(es.SITES, (0, None)):
        try:
            cache = es.record(built(family), PROMPTS[1], site, layer=layer)
        except ValueError as error:
            assert re.search(f"'{site}'.*(: .* {REMEDY}|differs in size)", str(error))
        else:
            assert es.activations(cache, site).notnull().all()


@pytest.mark.parametrize("family", ["LFM2", "Jamba", "Qwen3-Next"])
def test_in_a_hybrid_all_layers_means_those_that_have_the_site(family):
    model = built(family)
    cache = es.record(model, PROMPTS, ["resid.post", "attn.z"])
    z = es.activations(cache, "attn.z")
    assert z.layer.values.tolist() == [1] and es.activations(cache, "resid.post").sizes["layer"] == 3
    assert es.weights(es.record(model), "attn.z").layer.values.tolist() == [1]
    everywhere, named = (es.place(0, "attn.z", layer=layer) for layer in (None, [1]))
    xr.testing.assert_equal(*(es.patch(model, PROMPTS, replace=x, over="layer", target=5) for x in (everywhere, named)))
    with pytest.raises(ValueError, match="no site 'attn.z'.*layer 0"):
        es.record(model, PROMPTS, "attn.z", layer=0)


def test_the_manual_lists_exactly_the_families_that_are_tested():
    page = (Path(__file__).parents[2] / "docs" / "architectures.md").read_text(encoding="utf-8")
    cells = re.findall(r"^\| (?:(?:encoder-decoder |masked )?\| )?([^|]+) \|", page, re.M)
    listed = {name for cell in cells for name in cell.replace(" (text only)", "").split(", ")}
    tested = {*tiny.FAMILIES, *FAMILIES, *other_kinds.FAMILIES}
    assert listed - {"family", "families", "kind"} == tested and len(tested) == 50
