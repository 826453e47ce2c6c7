"""Where the sites lie in masked encoders and encoder-decoders, which TransformerLens wraps in part, if at all."""

from collections.abc import Callable
from typing import Any, NamedTuple

from entoscope.sites import Kind


class At(NamedTuple):
    """What goes into or comes out of a block's module; or one of several equal parts of that."""

    path: str
    is_input: bool = False
    part: int = 0
    parts: int = 1


class Family(NamedTuple):
    """Paths in the `transformers` model. A site with a weight lies at the linear layer that holds it."""

    kind: Kind
    blocks: str
    embedding: str
    sites: dict[str, At]
    context: int
    is_summed: bool = False
    final_norm: str = ""
    head: tuple[str, str, str] | None = None  # a linear layer, the name of its activation, and a norm
    logit_scale: float = 1.0
    logit_bias: str = ""  # where it is not the unembedding's


def _sites(middle: At, attention: str, projections: str, mlp: str, neurons: str, cross: str = "") -> dict[str, At]:
    """`projections` are those of q, k, v and z, and `neurons` those of pre, any pre_linear, and post."""
    (*qkv, heads), (*pre, post) = projections.split(), neurons.split()
    sites = {"resid.pre": At("", True), "resid.mid": middle, "resid.post": At(""), "mlp.in": At(mlp, True)}
    sites |= {"attn.in": At(attention, True), "attn.pattern": At(attention)}
    for names, paths in ((("attn.q", "attn.k", "attn.v"), qkv), (("mlp.pre", "mlp.pre_linear"), pre)):
        for i, (name, path) in enumerate(zip(names, paths, strict=False)):
            sites[name] = At(path, False, paths[:i].count(path), paths.count(path))  # a repeated one is fused
    for sublayer, writer, path in (("attn", "attn.z", heads), ("mlp", "mlp.post", post)):
        sites |= {writer: At(path, True), f"{sublayer}.out_pre_norm": At(path), f"{sublayer}.out": At(path)}
    if cross:
        sites |= {"cross.pattern": At(cross.rpartition(".")[0]), "cross.z": At(cross, True), "cross.out": At(cross)}
    return sites


def _within(module: str, names: str) -> str:
    return " ".join(f"{module}.{name}" for name in names.split())


def _t5(config: Any) -> Family:
    attention, mlp = "layer.0.SelfAttention", "layer.2.DenseReluDense"
    neurons = _within(mlp, "wi_0 wi_1 wo" if config.is_gated_act else "wi wo")
    sites = _sites(
        At("layer.2", True), attention, _within(attention, "q k v o"), mlp, neurons, "layer.1.EncDecAttention.o"
    )
    scale = config.d_model**-0.5 if getattr(config, "scale_decoder_outputs", False) else 1.0
    blocks, embedding, norm = _within("decoder", "block embed_tokens final_layer_norm").split()
    return Family("encoder-decoder", blocks, embedding, sites, _UNBOUNDED, True, norm, logit_scale=scale)


def _bart(config: Any) -> Family:
    projections = _within("self_attn", "q_proj k_proj v_proj out_proj")
    sites = _sites(At("encoder_attn_layer_norm"), "self_attn", projections, "fc1", "fc1 fc2", "encoder_attn.out_proj")
    blocks, embedding = _within("model.decoder", "layers embed_tokens").split()
    context = config.max_position_embeddings
    return Family("encoder-decoder", blocks, embedding, sites, context, logit_bias="final_logits_bias")


def _like_bert(base: str, context: int, head: tuple[str, str, str]) -> Family:
    projections = _within("attention", "self.query self.key self.value output.dense")
    middle, neurons = At("attention.output.LayerNorm"), "intermediate.dense output.dense"
    sites = _sites(middle, "attention.self", projections, "intermediate", neurons)
    return Family("masked", f"{base}.encoder.layer", f"{base}.embeddings.word_embeddings", sites, context, head=head)


def _bert(config: Any) -> Family:
    head = "cls.predictions.transform.dense", config.hidden_act, "cls.predictions.transform.LayerNorm"
    return _like_bert("bert", config.max_position_embeddings, head)


def _roberta(config: Any) -> Family:
    context = config.max_position_embeddings - config.pad_token_id - 1  # its positions start after the pad's id
    return _like_bert("roberta", context, ("lm_head.dense", "gelu", "lm_head.layer_norm"))


def _distilbert(config: Any) -> Family:
    projections = _within("attention", "q_lin k_lin v_lin out_lin")
    sites = _sites(At("sa_layer_norm"), "attention", projections, "ffn", "ffn.lin1 ffn.lin2")
    blocks, embedding = _within("distilbert", "transformer.layer embeddings.word_embeddings").split()
    head = "vocab_transform", config.activation, "vocab_layer_norm"
    return Family("masked", blocks, embedding, sites, config.max_position_embeddings, head=head)


def _modernbert(config: Any) -> Family:
    sites = _sites(
        At("mlp_norm", True), "attn", _within("attn", "Wqkv Wqkv Wqkv Wo"), "mlp", _within("mlp", "Wi Wi Wo")
    )
    blocks, embedding, norm = _within("model", "layers embeddings.tok_embeddings final_norm").split()
    head = "head.dense", config.classifier_activation, "head.norm"
    return Family("masked", blocks, embedding, sites, config.max_position_embeddings, True, norm, head)


_UNBOUNDED = 4096  # the context given to relative positions, which set no limit
FAMILIES: dict[str, Callable[[Any], Family]] = {
    "t5": _t5,
    "mt5": _t5,
    "bart": _bart,
    "bert": _bert,
    "roberta": _roberta,
    "xlm-roberta": _roberta,
    "distilbert": _distilbert,
    "modernbert": _modernbert,
}


def kind_of(config: Any) -> Kind:
    from transformers.models.auto import modeling_auto as auto

    if getattr(config, "is_encoder_decoder", False):
        return "encoder-decoder"
    is_masked = config.model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False)
    return "masked" if is_masked else "decoder"


def is_lone_encoder(config: Any) -> bool:
    """Such as `T5EncoderModel`'s, which turns `is_encoder_decoder` off in a family that has no other form."""
    from transformers.models.auto import modeling_auto as auto

    paired = auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES.keys() - auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys()
    return config.model_type in paired and kind_of(config) == "decoder"


def auto_class(config: Any, name: str) -> Any:
    """The class of `transformers` that loads such a model with its head. A family that is not known is refused."""
    import transformers

    kind = kind_of(config)
    if kind != "decoder" and config.model_type not in FAMILIES:
        raise ValueError(
            f"{name!r} is {'a masked encoder' if kind == 'masked' else 'an encoder-decoder'} of the type "
            f"{config.model_type!r}, whose sites entoscope does not know. Use a decoder such as 'gpt2', or one of: "
            f"{', '.join(FAMILIES)}."
        )
    task = {"decoder": "CausalLM", "encoder-decoder": "Seq2SeqLM", "masked": "MaskedLM"}[kind]
    return getattr(transformers, f"AutoModelFor{task}")
