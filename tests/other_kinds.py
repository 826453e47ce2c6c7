"""Tiny encoder-decoders and masked encoders, and what their sites hold on the plain `transformers` modules."""

import functools

import torch
import transformers

from tests import tiny
from tests.tiny import _PLAIN, CONTEXT, HEADS, LAYERS, NEURONS, WIDTH

START = 1
_T5 = {"d_model": WIDTH, "d_kv": 6, "d_ff": NEURONS, "num_layers": 4, "num_decoder_layers": LAYERS, "num_heads": HEADS}
_T5 |= {"decoder_start_token_id": START}
_GATED = _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
_BART = {"d_model": WIDTH, "encoder_layers": 2, "decoder_layers": LAYERS, "max_position_embeddings": CONTEXT}
_BART |= {"encoder_attention_heads": 2, "decoder_attention_heads": HEADS, "decoder_start_token_id": START}
_BART |= {"encoder_ffn_dim": 24, "decoder_ffn_dim": NEURONS, "scale_embedding": True, "forced_eos_token_id": None}
_DISTIL = {"dim": WIDTH, "n_layers": LAYERS, "n_heads": HEADS, "hidden_dim": NEURONS, "activation": "relu"}
_MODERN = _PLAIN | {"local_attention": 4, "global_attn_every_n_layers": 2, "cls_token_id": 2, "sep_token_id": 3}
_MODERN |= dict.fromkeys(("norm_bias", "mlp_bias", "attention_bias", "classifier_bias"), True)

SEQ2SEQ = {"T5": ("t5", _T5), "Flan-T5": ("t5", _GATED), "mT5": ("mt5", _GATED), "BART": ("bart", _BART)}
MASKED = {
    "BERT": ("bert", _PLAIN | {"hidden_act": "gelu_new"}),
    "RoBERTa": ("roberta", _PLAIN),
    "XLM-RoBERTa": ("xlm-roberta", _PLAIN),
    "DistilBERT": ("distilbert", _DISTIL | {"max_position_embeddings": CONTEXT}),
    "ModernBERT": ("modernbert", _MODERN),
}
FAMILIES = SEQ2SEQ | MASKED


def fresh(family, seed=0):
    auto = transformers.AutoModelForSeq2SeqLM if family in SEQ2SEQ else transformers.AutoModelForMaskedLM
    model = tiny.build(*FAMILIES[family], seed, auto)
    if family == "BART":
        model.final_logits_bias.normal_()
    if family == "Flan-T5":  # as its checkpoints have
        model.lm_head.weight = torch.nn.Parameter(0.2 * torch.randn_like(model.lm_head.weight))
    return model


shared = functools.cache(fresh)


def run(model, prompt, answer=(), **options):
    """The model's output for one prompt."""
    if model.config.is_encoder_decoder:
        options["decoder_input_ids"] = torch.tensor([[model.config.decoder_start_token_id, *answer]])
    return model(input_ids=torch.tensor([prompt]), **options)


def blocks(model):
    stack = model.get_decoder() if model.config.is_encoder_decoder else model.base_model
    return next(module for module in stack.modules() if isinstance(module, torch.nn.ModuleList))


def linear_layers(model, layer):
    """A block's, by what they do. They are told apart by the order in which `transformers` makes them."""
    found = [module for module in blocks(model)[layer].modules() if isinstance(module, torch.nn.Linear)]
    if model.config.model_type == "modernbert":
        return dict(zip(["q", "k", "v", "o", "pre", "pre_linear", "down"], [found[i] for i in (0, 0, 0, 1, 2, 2, 3)]))  # noqa: B905
    names = [*("kvqo" if model.config.model_type == "bart" else "qkvo")]
    names += ["", "", "", "cross"] * model.config.is_encoder_decoder
    names += ["pre", "pre_linear", "down"] if len(found) - len(names) == 3 else ["pre", "down"]
    return {name: module for name, module in zip(names, found, strict=True) if name}


def _part(model, name, tensor):
    """Of the last axis, with heads split off."""
    names = ["q", "k", "v"] if name in ("q", "k", "v") else ["pre", "pre_linear"]
    if model.config.model_type == "modernbert" and name in names:
        tensor = tensor.chunk(len(names), -1)[names.index(name)]
    return tensor.unflatten(-1, (HEADS, -1)) if name in ("q", "k", "v", "o", "cross") else tensor


_READERS = {"attn.q": "q", "attn.k": "k", "attn.v": "v", "mlp.pre": "pre", "mlp.pre_linear": "pre_linear"}
_WRITERS = {"attn.z": "o", "cross.z": "cross", "mlp.post": "down"}


def weights(model, layer):
    """{site: [(head), neuron, d_model]}"""
    layers = linear_layers(model, layer)
    found = {site: (name, layers[name].weight.T) for site, name in _READERS.items() if name in layers}
    found |= {site: (name, layers[name].weight) for site, name in _WRITERS.items() if name in layers}
    return {site: _part(model, *pair).movedim(0, -1) for site, pair in found.items()}


def sites(model, prompt, answer=()):
    """{site: [layer, position, ...]}"""
    inputs, outputs = {}, {}

    def keep(module, args, output):
        if args and isinstance(args[0], torch.Tensor):
            inputs[module], outputs[module] = args[0][0], (output[0] if isinstance(output, tuple) else output)[0]

    handles = [module.register_forward_hook(keep) for module in blocks(model).modules()]
    result = run(model, prompt, answer, output_attentions=True)
    for handle in handles:
        handle.remove()
    found = []
    for layer, block in enumerate(blocks(model)):
        layers = linear_layers(model, layer)
        each = {"resid.pre": inputs[block], "resid.post": outputs[block]}
        each |= {"attn.in": inputs[layers["q"]], "mlp.in": inputs[layers["pre"]]}
        each |= {site: _part(model, n, outputs[layers[n]]) for site, n in _READERS.items() if n in layers}
        each |= {site: _part(model, n, inputs[layers[n]]) for site, n in _WRITERS.items() if n in layers}
        each |= {site.split(".")[0] + ".out": outputs[layers[n]] for site, n in _WRITERS.items() if n in layers}
        each |= {f"{part}.out_pre_norm": each[f"{part}.out"] for part in ("attn", "mlp")}
        is_summed = model.config.model_type in ("t5", "mt5", "modernbert")
        found.append(each | {"resid.mid": each["resid.post"] - each["mlp.out"] if is_summed else each["mlp.in"]})
    stacked = {site: torch.stack([each[site] for each in found]) for site in found[0]}
    if not model.config.is_encoder_decoder:
        return stacked | {"attn.pattern": torch.cat(result.attentions)}
    return stacked | {
        "attn.pattern": torch.cat(result.decoder_attentions),
        "cross.pattern": torch.cat(result.cross_attentions),
    }


def logits(model, states):
    """What the model itself predicts once these are its last block's output."""

    def put(module, args, output):
        new = states.reshape(1, -1, states.shape[-1])
        return (new, *output[1:]) if isinstance(output, tuple) else new

    with blocks(model)[-1].register_forward_hook(put):
        return run(model, [5]).logits.view(*states.shape[:-1], -1)
