import pytest
import torch
import transformers
from transformer_lens.model_bridge.sources import build_bridge_from_module

import entoscope as es
from entoscope.cli import main
from tests import tiny
from tests.oracle import assert_close, ids_of
from tests.sampling import sample

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS = [[{"role": "user", "content": text}] for text in ("What is the capital of France? One word.", "Count to ten.")]


def greedy(model, ids, count):
    """With no cache, padding or generation settings."""
    ids = list(ids)
    for _ in range(count):
        ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
        if ids[-1] == model.config.eos_token_id:
            break
    return ids


@pytest.mark.parametrize("as_bridge", [False, True])
@pytest.mark.parametrize("family", sample(tiny.FAMILIES))
def test_a_batch_is_continued_as_each_prompt_alone(family, as_bridge):
    model, prompts = tiny.fresh(family), tiny.prompts(3, 8, 6)
    expected = [greedy(model, prompt, 5) for prompt in prompts]
    model.generation_config.update(do_sample=True, repetition_penalty=5.0, stop_strings=["a"], min_new_tokens=9)
    model.generation_config.update(suppress_tokens=[ids[-1] for ids in expected], forced_eos_token_id=7)
    if as_bridge:
        model = build_bridge_from_module(model, type(model).__name__, hf_config=model.config)
    cache = es.record(model, prompts, generate=5)
    assert [ids_of(cache, i) for i in range(3)] == expected


def test_generated_positions_are_marked_and_stop_at_the_end_token_or_the_context(tmp_path):
    model, prompts = tiny.fresh(), tiny.prompts(4, 62, 64)
    end = model.generation_config.eos_token_id = greedy(model, prompts[0], 1)[-1]
    x = es.activations(es.record(model, prompts, generate=9, store=tmp_path), "resid.post")
    assert x.generated.sum("position").values.tolist() == [1, 2, 0] and x.input_token[0, 4] == end
    assert_close(x[0, :, :5], es.activations(es.record(model, [*prompts[0], end]), "resid.post")[0])


@pytest.mark.slow
def test_chats_have_the_templates_tokens_and_transformers_continuation(real):
    model, tokenizer = real(CHAT_MODEL), transformers.AutoTokenizer.from_pretrained(CHAT_MODEL)
    given = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in CHATS]
    rendered = tokenizer.apply_chat_template(CHATS[0], add_generation_prompt=True, tokenize=False)
    assert ids_of(es.record(model, CHATS[0])) == ids_of(es.record(model, rendered)) == given[0]
    expected = [model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=12)[0].tolist() for ids in given]
    together = es.record(model, CHATS, generate=12)
    assert [ids_of(together, i) for i in range(2)] == expected
    assert ids_of(es.record(model, CHATS[1], generate=12)) == expected[1]


def test_a_chat_needs_a_template_and_well_formed_messages(folder):
    for chat, message in [(CHATS[0], "no chat template"), ([{"role": "user", "content": None}], "not a chat")]:
        with pytest.raises(ValueError, match=message):
            es.record(folder, chat)


def test_the_command_follows_a_target_through_a_generated_answer(tmp_path, capsys):
    tiny.shared().save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("<s>{{ messages[0].content }}:")
    assert main(["lens", "the", "--model", str(tmp_path), "--chat", "--generate", "2", "--target", " cat"]) == 0
    cache = es.record(tmp_path, "the:", generate=2)
    last = es.logit_lens(es.activations(cache, "resid.post", layer=-1, position=-1), cache, targets=" cat")
    out = capsys.readouterr().out
    assert all(text in out for text in ("2 :", "+3 ", "+4 ", "Target ␣cat"))
    assert out.rstrip().endswith(f"#{last.target_rank.item() + 1:.0f}")


@pytest.mark.slow
def test_a_chat_that_ends_on_the_assistant_is_continued(real):
    chat = [{"role": "user", "content": "Capital of France?"}, {"role": "assistant", "content": "The capital is"}]
    cache = es.record(real(CHAT_MODEL), chat)
    last = es.logit_lens(es.activations(cache, "resid.post", layer=-1, position=-1, prompt=0), cache)
    assert last.input_str_token == " is" and last.str_token[0] == " Paris"
    assert es.tokenize(CHAT_MODEL, chat).token.values[0].tolist() == ids_of(cache)


def test_across_a_rotary_switch_the_activations_are_those_that_chose_the_tokens():
    rotary = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4, "rope_theta": 1e4}
    model_type, settings = tiny.FAMILIES["Phi-3"]
    model = tiny.build(model_type, settings | {"original_max_position_embeddings": 16, "rope_parameters": rotary})
    prompts = tiny.prompts(14, 5, 18)
    cache = es.record(model, prompts, generate=5)
    for i, prompt in enumerate(prompts):
        ids = ids_of(cache, i)
        assert ids == greedy(model, prompt, 5)
        x = es.activations(cache, "resid.post", prompt=i, layer=-1, position=range(len(prompt) - 1, len(ids)))
        expected = [model(torch.tensor([ids[:n]])).logits[0, -1].max() for n in range(len(prompt), len(ids) + 1)]
        assert_close(es.logit_lens(x, cache).logit[:, 0], expected)
