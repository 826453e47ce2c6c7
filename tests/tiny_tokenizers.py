"""Tiny tokenizers of BERT's, RoBERTa's and T5's kinds, with their special tokens. All ids are below 300.

Each has "the", "cat", "dog", "is", "at" and "Paris" as whole words, and spells any other ASCII word.
"""

import functools
import string

import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

_WORDS = ["the", "cat", "dog", "is", "at", "Paris"]
_LETTERS = string.ascii_letters + string.digits + "é"
_MARKS = ".,:!?'-#"


@functools.cache
def wordpiece(lowercase=False):
    """[PAD] 0, [UNK] 1, [CLS] 2, [SEP] 3, [MASK] 4."""
    roles = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")}
    pieces = [*_WORDS, "cafe", *_LETTERS, *_MARKS, "東", "京", *(f"##{each}" for each in [*_LETTERS, "cat", "at"])]
    pieces = [piece.lower().replace("é", "e") for piece in pieces] if lowercase else pieces
    ids = {piece: i for i, piece in enumerate(dict.fromkeys([*roles.values(), *pieces]))}
    backend = Tokenizer(models.WordPiece(ids, unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    backend.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]", pair="[CLS] $A [SEP] $B:1 [SEP]:1", special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
    )
    names = ["input_ids", "token_type_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=names, **roles)


@functools.cache
def roberta():
    """Also BART's. <s> 0, <pad> 1, </s> 2, <unk> 3, and <mask> 4, which swallows the space before it."""
    merges = [(word[:i], word[i]) for word in reversed(_WORDS) for i in range(1, len(word))]
    merges.sort(key=lambda pair: pair == ("a", "t"))  # or it would split "cat"
    merges = [*dict.fromkeys(merges), *(("Ġ", word) for word in _WORDS)]
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    pieces = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), add_prefix_space=False)
    roles = {"bos_token": "<s>", "cls_token": "<s>", "eos_token": "</s>", "sep_token": "</s>", "pad_token": "<pad>"}
    mask = AddedToken("<mask>", lstrip=True, special=True)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", mask_token=mask, **roles)


@functools.cache
def unigram():
    """<pad> 0, </s> 1, <unk> 2, and <extra_id_0> and <extra_id_1> last. "cat" is a token with and without its space."""
    sentinels = ["<extra_id_1>", "<extra_id_0>"]
    scored = [(piece, 0.0) for piece in ("<pad>", "</s>", "<unk>")] + [(f"▁{word}", -2.0) for word in _WORDS]
    scored += [(piece, -4.0) for piece in ("▁", "cat", *_LETTERS, *_MARKS)] + [(piece, 0.0) for piece in sentinels]
    backend = Tokenizer(models.Unigram(scored, unk_id=2))
    backend.normalizer, backend.decoder = normalizers.NFKC(), decoders.Metaspace()
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    backend.post_processor = processors.TemplateProcessing(
        single="$A </s>", pair="$A </s> $B </s>", special_tokens=[("</s>", 1)]
    )
    roles = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=sentinels, **roles)
