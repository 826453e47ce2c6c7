"""Tiny random models of 20 families, with norms, biases and caps that all matter."""

import functools

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from entoscope import SITES

# Those that a gated decoder with no experts has.
USUAL_SITES = [site for site in SITES if not site.startswith("cross.") and site != "mlp.router"]
VOCAB, WIDTH, LAYERS, HEADS, NEURONS, CONTEXT = 300, 32, 3, 4, 40, 64

_SIZES = {"hidden_size": WIDTH, "num_hidden_layers": LAYERS, "num_attention_heads": HEADS}
_PLAIN = _SIZES | {"intermediate_size": NEURONS, "max_position_embeddings": CONTEXT}
_GROUPED = _PLAIN | {"num_key_value_heads": 2}
_GPT = {"n_embd": WIDTH, "n_layer": LAYERS, "n_head": HEADS, "n_inner": NEURONS, "n_positions": CONTEXT}
_GEMMA = _GROUPED | {"head_dim": 6, "query_pre_attn_scalar": 11, "sliding_window": 4, "final_logit_softcapping": 3.0}
_OPT = _SIZES | {"ffn_dim": NEURONS, "max_position_embeddings": CONTEXT}
_FALCON = _SIZES | {"ffn_hidden_size": NEURONS, "max_position_embeddings": CONTEXT, "bias": True}

FAMILIES = {
    "GPT-2": ("gpt2", _GPT | {"scale_attn_by_inverse_layer_idx": True}),
    "GPT-NeoX": ("gpt_neox", _PLAIN),
    "GPT-J": ("gptj", _GPT | {"rotary_dim": 4}),
    "GPT-Neo": (
        "gpt_neo",
        {"hidden_size": WIDTH, "num_layers": LAYERS, "num_heads": HEADS, "intermediate_size": NEURONS}
        | {"max_position_embeddings": CONTEXT, "attention_types": [[["global", "local", "global"], 1]]}
        | {"window_size": 4},
    ),
    "OPT": ("opt", _OPT | {"word_embed_proj_dim": WIDTH}),
    "Bloom": ("bloom", {"hidden_size": WIDTH, "n_layer": LAYERS, "n_head": HEADS}),
    "Falcon": ("falcon", _FALCON),
    "Phi": ("phi", _PLAIN),
    "Phi-3": ("phi3", _GROUPED),
    "Llama": ("llama", _GROUPED | {"attention_bias": True, "mlp_bias": True}),
    "Mistral": ("mistral", _GROUPED | {"sliding_window": 4}),
    "Qwen2": ("qwen2", _GROUPED),
    "Qwen3": ("qwen3", _GROUPED | {"head_dim": 6}),
    "Gemma-2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 2.0, "attention_bias": True}),
    "Gemma-3": ("gemma3_text", _GEMMA),
    "OLMo-2": ("olmo2", _PLAIN),
    "Cohere": ("cohere", _GROUPED | {"logit_scale": 0.25}),
    "Granite": (
        "granite",
        _GROUPED
        | {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.2, "logits_scaling": 2.5}
        | {"attention_bias": True, "mlp_bias": True},
    ),
    "StableLM": ("stablelm", _GROUPED | {"use_qkv_bias": True}),
    "Mixtral": ("mixtral", _GROUPED | {"num_local_experts": 3, "num_experts_per_tok": 2}),
}
VARIANTS = {
    "GPT-2, square MLP": ("gpt2", _GPT | {"n_inner": WIDTH}),
    "Llama, square MLP": ("llama", _PLAIN | {"intermediate_size": WIDTH}),
    "GPT-NeoX, sequential": ("gpt_neox", _PLAIN | {"use_parallel_residual": False}),
    "Falcon, grouped": ("falcon", _FALCON | {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "Falcon, ALiBi": ("falcon", _FALCON | {"alibi": True, "multi_query": False, "parallel_attn": False}),
    "StableLM, parallel": ("stablelm", _GROUPED | {"use_parallel_residual": True}),
}
OPT_350M = ("opt", _OPT | {"word_embed_proj_dim": 16, "do_layer_norm_before": False})


def build(model_type, settings, seed=0, auto=transformers.AutoModelForCausalLM):
    ids = {"vocab_size": VOCAB, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 1}
    config = transformers.AutoConfig.for_model(model_type, **ids | settings)
    torch.manual_seed(seed)
    model = auto.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.3 * torch.randn_like(parameter))
            else:
                parameter.normal_(std=0.2)
    return model


def fresh(family="GPT-2", seed=0):
    """A model that a test may change."""
    return build(*(FAMILIES | VARIANTS)[family], seed)


shared = functools.cache(fresh)


@functools.cache
def tokenizer():
    """Byte-level, with a few merges. Its ids stop short of the models', as on Pythia."""
    merges = [("t", "h"), ("th", "e"), ("Ġ", "the"), ("a", "t"), ("c", "at"), ("Ġ", "cat"), ("<", "b"), ("<b", ">")]
    pieces = ["<s>", "<pad>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="<s>")


def prompts(*lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(2, VOCAB, (length,), generator=generator).tolist() for length in lengths]


def with_lora(model, targets, scale=0.1, name="default", **options):
    """A PeftModel whose adapter changes something."""
    import peft

    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets, **options), name).eval()
    generator = torch.Generator().manual_seed(1)
    for key, parameter in adapted.named_parameters():
        if "lora_" in key or "modules_to_save" in key:
            parameter.data += scale * torch.randn(parameter.shape, generator=generator).to(parameter.dtype)
    return adapted


def bridged(model):
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    return build_bridge_from_module(model, type(model).__name__, hf_config=model.config)
