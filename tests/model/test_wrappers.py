"""Adapters, compilation, pruning and half precision: what is recorded is what the caller's model computes."""

import copy

import peft
import pytest
import torch
import transformers
from torch.nn.utils import parametrizations, prune

import entoscope as es
from tests import tiny
from tests.oracle import Oracle, assert_close, assert_reads_as

IDS = tiny.prompts(7)[0]
PYTHIA = "EleutherAI/pythia-70m-deduped"
TEXT = "The Eiffel Tower stands in the city of Paris, on the left bank of the river Seine, and it was built in 1889."


def assert_is_read_rightly(model, sites="resid.post"):
    cache = es.record(model, IDS, sites)
    result = es.logit_lens(es.activations(cache, "resid.post", layer=-1, prompt=0), cache)
    with torch.compiler.set_stance("force_eager"):
        assert_reads_as(result, model(input_ids=torch.tensor([IDS])).logits[0])
    return cache


@pytest.mark.parametrize(
    ("family", "targets", "options"),
    [
        ("Llama", "all-linear", {}),
        ("Llama", ["q_proj", "down_proj"], {"use_dora": True, "modules_to_save": ["lm_head"]}),
        ("Gemma-2", ["embed_tokens", "o_proj"], {}),
        ("GPT-2", ["c_attn", "c_proj"], {"fan_in_fan_out": True}),
        ("GPT-NeoX", ["query_key_value"], {}),
        ("Phi-3", "all-linear", {}),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_peft_model_is_read_as_its_adapters_are_now(family, targets, options, tmp_path):
    model = tiny.with_lora(tiny.fresh(family), targets, **options)
    before = copy.deepcopy(model.state_dict())
    cache = assert_is_read_rightly(model, ["resid.post", "attn.q", "attn.z", "mlp.post"])
    assert "hooks" not in cache.attrs
    assert all(torch.equal(before[key], value) for key, value in model.state_dict().items())
    es.record(model, IDS, store=tmp_path)
    with model.disable_adapter():
        assert_is_read_rightly(model)
        with pytest.raises(FileExistsError, match="different model"):
            es.record(model, IDS, store=tmp_path)
    assert_is_read_rightly(model)
    if family != "Gemma-2":  # merging would change the tied unembedding too
        model.merge_adapter()
        assert_is_read_rightly(model)
        assert_close(es.weights(cache, "attn.q", layer=1), Oracle(model.unload()).weights(1)["attn.q"])


def test_adapters_that_transformers_holds_are_seen_to_switch():
    model = tiny.fresh("Llama")
    for name in ("a", "b"):
        model.add_adapter(peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False), name)
    for switch in (model.eval, model.disable_adapters, model.enable_adapters, lambda: model.set_adapter("a")):
        switch()
        assert_is_read_rightly(model)


def test_virtual_tokens_are_refused():
    model = peft.get_peft_model(tiny.fresh(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(ValueError, match="virtual tokens"):
        es.record(model, IDS)


def compile_forward(model):
    model.forward = torch.compile(model.forward)


def compile_block(model):
    model.model.layers[1] = torch.compile(model.model.layers[1])


def prune_some(model):
    for module in (model.model.layers[0].mlp.down_proj, model.model.layers[1].self_attn.q_proj):
        prune.l1_unstructured(module, "weight", 0.5)


def parametrize_one(model):
    parametrizations.weight_norm(model.model.layers[0].mlp.down_proj).parametrizations.weight.original0.mul_(2)


@pytest.mark.parametrize(
    "wrap",
    [
        torch.compile,
        lambda model: model.compile(),
        compile_forward,
        compile_block,
        lambda model: torch.compile(tiny.with_lora(model, ["v_proj"])),
        prune_some,
        parametrize_one,
    ],
)
def test_a_compiled_or_pruned_model_is_read(wrap):
    model = tiny.fresh("Llama")
    with torch.enable_grad() if wrap is prune_some else torch.no_grad():
        wrapped = wrap(model)
    model = model if wrapped is None else wrapped
    assert "hooks" not in assert_is_read_rightly(model, ["resid.post", "mlp.post", "attn.q"]).attrs


def test_a_pruned_models_later_changes_are_seen():
    model = tiny.fresh("GPT-NeoX")
    fused = prune.random_unstructured(model.gpt_neox.layers[0].attention.query_key_value, "weight", 0.5)
    for _ in range(2):
        assert_is_read_rightly(model)
        fused.weight_mask.copy_(1 - fused.weight_mask)


def test_an_unknown_wrapper_is_refused():
    with pytest.raises(ValueError, match="Sequential is not a model"):
        es.record(torch.nn.Sequential(tiny.shared()), IDS)


def distances(states, exact):
    return (torch.as_tensor(states).float() - exact).flatten(1).norm(dim=1) / exact.flatten(1).norm(dim=1)


@pytest.mark.slow
@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_as_near_float32_as_the_models_own(real, dtype, adapted):
    ids = transformers.AutoTokenizer.from_pretrained(real(PYTHIA).name_or_path)(TEXT, return_tensors="pt").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(PYTHIA, dtype=dtype)
    model = tiny.with_lora(model, ["query_key_value"], 0.01) if adapted else model
    ours = es.activations(es.record(model, ids), "resid.post", prompt=0).values[:-1]
    own, exact = (
        torch.cat(m(ids, output_hidden_states=True).hidden_states[1:-1]) for m in (model, copy.deepcopy(model).float())
    )
    print(distances(ours, exact), distances(own, exact))
    assert (distances(ours, exact) <= 2 * distances(own, exact)).all()


def test_in_half_precision_a_change_that_a_bridge_would_drop_is_refused():
    model = tiny.fresh("GPT-NeoX").bfloat16()
    fused = model.gpt_neox.layers[1].attention.query_key_value
    fused.register_forward_hook(lambda module, args, output: output * 1.01)
    with pytest.raises(ValueError, match="differs from the model's own logits.*query_key_value"):
        es.record(model, IDS)
