"""What a user of a masked model, an encoder-decoder or a hybrid is told."""

import copy

import pytest
import transformers

import entoscope as es
from entoscope.cli import main
from tests import other_kinds as kinds
from tests import tiny
from tests.model.test_more_decoders import built
from tests.text.test_encoder_text import setup


@pytest.mark.parametrize(("name", "own", "other"), [("cased", "[MASK]", "<mask>"), ("roberta", "<mask>", "[MASK]")])
def test_another_tokenizers_mask_is_refused(name, own, other):
    _, model, tokenizer = setup(name)
    with pytest.raises(ValueError, match="plain text") as error:
        es.record(model, ["the cat", f"the {other}"])
    assert f"own mask token, '{own}'" in str(error.value)
    for prompt, text in ((f"{own} {other}",) * 2, (tokenizer(other).input_ids, other)):
        assert es.record(model, prompt)["tokens"]["token"].values.tolist() == tokenizer(text).input_ids


def test_a_word_without_its_space_is_told_what_to_write():
    cache = es.record(setup("t5")[1], "the cat")
    with pytest.raises(ValueError, match="No token's exact text is 'dog'.*Write ' dog', or its id, 5"):
        es.logit_lens(es.activations(cache, "resid.post"), cache, targets="dog")


def test_positions_are_said_to_be_the_decoders():
    model = setup("t5")[1]
    message = "are its decoder's.*it has 1. Use 0, or -1.*answers= or generate="
    with pytest.raises(ValueError, match=message):
        es.record(model, "the cat is at", position=3)
    with pytest.raises(ValueError, match=message):
        es.activations(es.record(model, "the cat is at"), "resid.post", position=3)


def test_a_lone_encoder_is_told_to_bring_its_decoder():
    with pytest.raises(ValueError, match="encoder alone.*AutoModelForSeq2SeqLM"):
        es.record(transformers.T5EncoderModel(copy.deepcopy(kinds.shared("T5").config)), [5])


def test_a_masked_model_has_no_answer_tokens():
    with pytest.raises(ValueError, match="masked model.*Give targets= by name"):
        es.answer_tokens(es.record(setup("cased")[1], "the cat"))


def test_commands_name_the_parts_of_an_encoder_decoder(tmp_path, capsys):
    plain, _, tokenizer = setup("t5")
    for part in (plain, tokenizer):
        part.save_pretrained(tmp_path / "t5")
    (tmp_path / "p.txt").write_text("the cat is\n")
    model = ["--model", str(tmp_path / "t5")]
    main(["record", str(tmp_path / "p.txt"), str(tmp_path / "p.zarr"), *model])
    assert "holds 1 prompt, 4 encoder tokens, 1 decoder position." in capsys.readouterr().out
    main(["lens", "the cat", "--ablate", "0.1", *model])
    assert "self-attention head 0.1 zeroed" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("family", ["LFM2", "Jamba"])
def test_a_hybrid_says_which_layers_have_heads(family, tmp_path):
    model, prompts = built(family), tiny.prompts(4)
    with pytest.raises(ValueError, match="in layer 0. It is in layer 1. Choose among those"):
        es.record(model, prompts, "attn.z", layer=0)
    cache = es.record(model, prompts, ["embed", "attn.z", "mlp.out"], store=tmp_path / "h.zarr")
    with pytest.raises(ValueError, match="no attention heads to read in layer 0, 2.*with patch.$"):
        es.attribute(cache, 5)
    with pytest.raises(ValueError, match=r"lacks some or all of embed.*\]\).$"):
        es.attribute(es.record(tiny.shared(), prompts), 5)
