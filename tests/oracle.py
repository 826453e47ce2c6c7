"""What each site and lens should give, worked out on the plain `transformers` modules. Nothing here uses entoscope."""

import numpy as np
import torch
from torch import nn


def assert_close(actual, expected, atol=2e-4):
    np.testing.assert_allclose(np.asarray(actual), np.asarray(expected), atol=atol, rtol=1e-4)


def child(module, *names):
    return next((found for name in names if (found := getattr(module, name, None)) is not None), None)


def matrix(linear):
    """[d_in, d_out], for nn.Linear and for GPT-2's Conv1D."""
    return linear.weight.T if isinstance(linear, nn.Linear) else linear.weight


class Oracle:
    def __init__(self, model):
        self.model, self.config, self.kind = model, model.config, model.config.model_type
        self.base = child(model.base_model, "decoder") or model.base_model
        self.blocks = child(self.base, "h", "layers")
        self.norm = child(self.base, "ln_f", "final_layer_norm", "final_layernorm", "norm") or nn.Identity()
        self.heads = self.config.num_attention_heads
        self.d_head = getattr(self.config, "head_dim", None) or self.config.hidden_size // self.heads
        self.multiplier = getattr(self.config, "residual_multiplier", 1.0)
        self.embedding = model.get_input_embeddings().weight
        self.unembedding = model.get_output_embeddings().weight

    def logits(self, states):
        states = (child(self.base, "project_out") or nn.Identity())(self.norm(states))
        logits = self.model.get_output_embeddings()(states)
        logits = logits * getattr(self.config, "logit_scale", 1.0) / getattr(self.config, "logits_scaling", 1.0)
        cap = getattr(self.config, "final_logit_softcapping", None)
        return cap * torch.tanh(logits / cap) if cap else logits

    def attention_scale(self, layer):
        if self.kind in ("gpt_neo", "granite"):
            return getattr(self.config, "attention_multiplier", 1.0)
        scale = getattr(self.config, "query_pre_attn_scalar", self.d_head) ** -0.5
        return scale / (layer + 1) if getattr(self.config, "scale_attn_by_inverse_layer_idx", False) else scale

    def _modules(self, layer):
        block = self.blocks[layer]
        attention = child(block, "attn", "attention", "self_attn", "self_attention")
        attention, mlp = child(attention, "attention") or attention, child(block, "mlp") or block
        fused = child(attention, "c_attn", "query_key_value", "qkv_proj")
        up = child(mlp, "c_fc", "dense_h_to_4h", "fc_in", "fc1", "up_proj", "gate_up_proj")
        found = {name: fused or getattr(attention, f"{name}_proj") for name in "qkv"}
        found |= {"o": child(attention, "c_proj", "dense", "out_proj", "o_proj"), "block": block, "mlp": mlp}
        found |= {
            "pre": child(mlp, "gate_proj") or up,
            "pre_linear": up if child(mlp, "gate_proj", "gate_up_proj") else None,
        }
        found["down"] = child(mlp, "c_proj", "dense_4h_to_h", "fc_out", "fc2", "down_proj")
        if after_mlp := child(block, "post_feedforward_layernorm"):
            found |= {"after_mlp": after_mlp, "after_attention": block.post_attention_layernorm}
        return {name: module for name, module in found.items() if module is not None}

    def _part(self, name, output):
        """The part of a projection's last axis that belongs to `name`, with heads split off."""
        if name in ("pre", "pre_linear"):
            return output.chunk(2, -1)[name == "pre_linear"] if self.kind == "phi3" else output
        by_head, index = output.unflatten(-1, (-1, self.d_head)), "qkv".index(name)
        if self.kind not in ("gpt2", "phi3", "gpt_neox", "bloom", "falcon"):
            return by_head
        shared = (by_head.shape[-2] - self.heads) // 2
        if self.kind in ("gpt2", "phi3"):
            return by_head.split([self.heads, shared, shared], -2)[index]
        groups = by_head.unflatten(-2, (shared, -1))
        return groups.split([self.heads // shared, 1, 1], -2)[index].flatten(-3, -2)

    def weights(self, layer):
        """{site: [(head), neuron, d_model]}"""
        modules = self._modules(layer)
        readers = {f"attn.{name}": name for name in "qkv"} | {f"mlp.{name}": name for name in ("pre", "pre_linear")}
        found = {site: self._part(n, matrix(modules[n])).movedim(0, -1) for site, n in readers.items() if n in modules}
        found["attn.z"] = matrix(modules["o"]).unflatten(0, (self.heads, -1))
        return found | ({"mlp.post": matrix(modules["down"])} if "down" in modules else {})

    def sites(self, ids, patterns=True):
        """{site: [(layer), position, ...]} for one prompt."""
        inputs, outputs, handles = {}, {}, []

        def keep(module, args, output):
            output = output[0] if isinstance(output, tuple) else output
            inputs[module], outputs[module] = (x.reshape(len(ids), -1).clone() for x in (args[0], output))

        watched = {module for layer in range(len(self.blocks)) for module in self._modules(layer).values()}
        embedder = child(self.base, "word_embeddings_layernorm") or self.model.get_input_embeddings()
        handles = [module.register_forward_hook(keep) for module in (*watched, embedder)]
        try:
            run = self.model(torch.tensor([ids]), output_attentions=patterns, use_cache=False)
        finally:
            for handle in handles:
                handle.remove()
        layers = [self._layer(self._modules(layer), inputs, outputs) for layer in range(len(self.blocks))]
        found = {site: torch.stack([layer[site] for layer in layers]) for site in layers[0]}
        found["embed"] = outputs[embedder] * getattr(self.config, "embedding_multiplier", 1.0)
        return found | ({"attn.pattern": torch.cat(run.attentions)} if patterns else {})

    def _layer(self, modules, inputs, outputs):
        def output(name):
            module = modules[name]
            if self.kind in ("falcon", "bloom") and name == "o":  # these may add the residual in place
                return inputs[module] @ matrix(module) + module.bias
            return outputs[module]

        found = {"resid.pre": inputs[modules["block"]], "resid.post": output("block"), "attn.in": inputs[modules["q"]]}
        found |= {f"attn.{name}": self._part(name, output(name)) for name in "qkv"}
        found |= {f"mlp.{name}": self._part(name, output(name)) for name in ("pre", "pre_linear") if name in modules}
        found["attn.z"] = inputs[modules["o"]].unflatten(-1, (self.heads, -1))
        found["mlp.in"] = inputs[modules.get("pre", modules["mlp"])]
        if "down" in modules:
            found["mlp.post"] = inputs[modules["down"]]
        for sublayer, writer, after in (("attn", "o", "after_attention"), ("mlp", "down", "after_mlp")):
            found[f"{sublayer}.out_pre_norm"] = output(writer if writer in modules else "mlp") * self.multiplier
            found[f"{sublayer}.out"] = output(after) if after in modules else found[f"{sublayer}.out_pre_norm"]
        flags = ("use_parallel_residual", "parallel_attn")
        if self.kind not in ("gptj", "phi", "cohere") and not any(getattr(self.config, flag, False) for flag in flags):
            found["resid.mid"] = found["resid.pre"] + found["attn.out"]
        return found

    def site_logits(self, site, values):
        """The logit lens on `values` ([layer, position, ...]), with each key or value head repeated for its queries."""
        if site.partition(".")[2] not in ("q", "k", "v", "z", "pre", "pre_linear", "post") or site.startswith("resid"):
            return self.logits(values)
        rows = []
        for layer, value in enumerate(values):
            weights = self.weights(layer)
            if site.startswith("mlp"):
                rows.append(self.logits(value @ weights["mlp.post"] * self.multiplier))
                continue
            through = weights[{"attn.q": "attn.k", "attn.k": "attn.q"}.get(site, "attn.z")]
            through = through.repeat_interleave(self.heads // len(through), 0)
            value = value.repeat_interleave(self.heads // value.shape[1], 1)
            vectors = torch.einsum("phn,hnd->phd", value, through)
            matches = site in ("attn.q", "attn.k")
            rows.append(
                vectors @ self.embedding.T * self.attention_scale(layer)
                if matches
                else self.logits(vectors * self.multiplier)
            )
        return torch.stack(rows)


def assert_reads_as(result, logits, atol=2e-4):
    """The result's tokens have these logits, and are the best. Near ties may come in either order."""
    best = logits.topk(result.sizes["top"]).values
    assert_close(result.logit, best, atol)
    assert_close(logits.gather(-1, torch.tensor(result.token.values)), best, atol)
    assert_close(result.probability, logits.softmax(-1).topk(result.sizes["top"]).values, atol)


def ids_of(cache, prompt=0):
    """Read straight from the documented layout."""
    lengths = cache["tokens/length"].values
    return cache["tokens/token"].values[lengths[:prompt].sum() :][: lengths[prompt]].tolist()
