import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from entoscope.text.encoder import Encoder
from entoscope.text.labels import TokenizerVocabulary
from tests.sampling import sample


@pytest.mark.parametrize(
    "name", sample(["gpt2", "EleutherAI/pythia-70m-deduped", "HuggingFaceTB/SmolLM2-135M"], ["gpt2"])
)
def test_labels_are_distinct_printable_and_the_tokenizers_own_text(real, name):
    size, tokenizer = real(name).config.vocab_size, transformers.AutoTokenizer.from_pretrained(name)
    vocabulary = Encoder(tokenizer).vocabulary
    labels = vocabulary.labels(range(size)).tolist()
    assert len(set(labels)) == size and all(label and label.isprintable() for label in labels)
    for token in range(0, len(tokenizer), 7):
        text = tokenizer.decode([token], clean_up_tokenization_spaces=False)
        if text.isprintable() and not {"\\", "\ufffd"} & set(text) and text.strip():
            assert (labels[token], vocabulary.token_id(text, size)) == (text, token)


def test_gpt2s_awkward_tokens():
    vocabulary = Encoder("gpt2").vocabulary
    labels = [r"\n", "\\\\", r"\u00a0", r"\xe6\x97", "<|endoftext|>", "<50300>", ""]
    assert vocabulary.labels([198, 59, 1849, 33768, 50256, 50300, -1]).tolist() == labels


def test_sentencepiece_keeps_spaces_and_tells_bytes_from_letters():
    pieces = ["▁Paris", "Paris", "A", "<0x41>", "<0x0A>", "<0xE6>", "▁"]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [], byte_fallback=True))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    vocabulary = TokenizerVocabulary(backend.to_str())
    assert vocabulary.labels(range(7)).tolist() == [" Paris", "Paris", "A", r"\x41", r"\n", r"\xe6", " "]
    assert [vocabulary.token_id(text, 7) for text in (" Paris", "Paris", "A", "\n")] == [0, 1, 2, 4]
