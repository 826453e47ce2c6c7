"""What an edit should do, by hooks on the plain `transformers` modules, one prompt at a time. No entoscope here.

Edits are a list of `(site, layer, change)`, and those at one place act in that order. `embed` is in layer 0. A change
takes and gives one prompt's activation: `[position, ...]`, or a pattern's `[head, query, key]`.
"""

import contextlib
import functools
from typing import NamedTuple
from unittest import mock

import torch
from torch.nn import functional

from tests import other_kinds
from tests.oracle import Oracle, child


class Pass(NamedTuple):
    logits: torch.Tensor  # [position, vocab]
    seen: dict  # by (site, layer), once edited. The model goes on from these, so autograd can differentiate by them.

    def site(self, name):
        """[(layer), ...]"""
        layers = [value for (site, _), value in self.seen.items() if site == name]
        return layers[0] if name == "embed" else torch.stack(layers)


def replaced(index, values):
    """A change that writes `values` at `index`."""

    def change(x):
        x = x.clone()
        x[index] = torch.as_tensor(values, dtype=x.dtype)
        return x

    return change


def added(index, values):
    return lambda x: replaced(index, x[index] + torch.as_tensor(values))(x)


def removed(index, *directions):
    """What is left of `x[index]` after its least-squares fit by the directions."""
    span = torch.stack([torch.as_tensor(each) for each in directions]).double()
    projector = (torch.linalg.pinv(span) @ span).float()
    return lambda x: replaced(index, x[index] - x[index] @ projector)(x)


def _visit(edits, seen, site, layer, x):
    before = x = x.view_as(x)  # a node of its own, where two sites hold one tensor
    for change in (change for *place, change in edits if place == [site, layer]):
        x = change(x)
    if not site.endswith("pattern"):
        return seen.setdefault((site, layer), x)
    seen[site, layer] = x.where(before > 0, 0)
    return seen[site, layer].where(before > 0, 0)  # so that masked keys have no gradient either


class EditOracle(Oracle):
    @functools.cached_property
    def site_names(self):
        """Those that the family has."""
        with torch.no_grad():
            return list(dict.fromkeys(site for site, _ in self.run([2, 3]).seen))

    def run(self, ids, edits=()):
        """One whole pass. A pattern's masked keys stay at zero, whatever a change gives."""
        seen = {}
        visit = functools.partial(_visit, edits, seen)
        with contextlib.ExitStack() as stack:
            hooks = _Hooks(stack, len(ids))
            if child(self.base, "project_in") is None:
                embedder = child(self.base, "word_embeddings_layernorm") or self.model.get_input_embeddings()
                scale = getattr(self.config, "embedding_multiplier", 1.0)
                hooks.after(embedder, lambda x: visit("embed", 0, x * scale) / scale)
            for layer in range(len(self.blocks)):
                self._hook_block(hooks, layer, lambda site, x, layer=layer: visit(site, layer, x), seen)
            logits = self.model(torch.tensor([list(ids)]), use_cache=False).logits[0]
        assert {(site, layer) for site, layer, _ in edits} <= set(seen)
        return Pass(logits, seen)

    def greedy(self, ids, count, edits=(), ends=(0,)):
        """Up to `count` new tokens, each by a whole pass. The last may be one of `ends`."""
        new = []
        while len(new) < count and not (new and new[-1] in ends):
            new.append(int(self.run([*ids, *new], edits).logits[-1].argmax()))
        return new

    def _hook_block(self, hooks, layer, visit, seen):
        modules = self._modules(layer)
        block = modules["block"]
        attention = child(block, "attn", "attention", "self_attn", "self_attention")
        is_summed = getattr(self.config, "do_layer_norm_before", True)
        is_parallel = self.kind in ("gptj", "phi", "cohere") or any(
            getattr(self.config, flag, False) for flag in ("use_parallel_residual", "parallel_attn")
        )

        def at(site):
            return functools.partial(visit, site)

        def part(site, name, x):
            index = self._part(name, torch.arange(x.shape[-1]))
            return replaced((slice(None), index), visit(site, x[:, index]))(x)

        def scaled(site):
            return lambda x: visit(site, x * self.multiplier) / self.multiplier

        def middle(x):
            """The stream is no module's output here, so attention gives whatever leads to the edited one."""
            before = seen["resid.pre", layer]
            return (visit("resid.mid", before + x * self.multiplier) - before) / self.multiplier

        hooks.before(block, at("resid.pre"))
        hooks.before(attention, at("attn.in"))
        hooks.at_softmax(attention, at("attn.pattern"))
        hooks.before(modules["o"], lambda x: visit("attn.z", x.unflatten(-1, (self.heads, -1))))
        hooks.before(modules["pre"] if modules["mlp"] is block else modules["mlp"], at("mlp.in"))
        for site in ("attn.q", "attn.k", "attn.v", "mlp.pre", "mlp.pre_linear"):
            if (name := site.partition(".")[2]) in modules:
                hooks.after(modules[name], functools.partial(part, site, name))
        if "down" in modules:
            hooks.before(modules["down"], at("mlp.post"))
        writers = {"attn": modules["o"], "mlp": modules.get("down", modules["mlp"])}
        for (sublayer, writer), norm in zip(writers.items(), ("after_attention", "after_mlp"), strict=True):
            hooks.after(writer, scaled(f"{sublayer}.out_pre_norm"))
            if is_summed:
                hooks.after(modules.get(norm, writer), scaled(f"{sublayer}.out"))
        if is_summed and not is_parallel:
            hooks.after(modules.get("after_attention", modules["o"]), middle)
        hooks.after(block, at("resid.post"))


def _run_hooked(model, count, edits, hook_block, call):
    seen = {}
    visit = functools.partial(_visit, edits, seen)
    with contextlib.ExitStack() as stack:
        hooks = _Hooks(stack, count)
        decoder = model.get_decoder() if model.config.is_encoder_decoder else model
        hooks.after(decoder.get_input_embeddings(), functools.partial(visit, "embed", 0))
        for layer, block in enumerate(other_kinds.blocks(model)):
            hooks.before(block, functools.partial(visit, "resid.pre", layer))
            hook_block(hooks, layer, block, lambda site, layer=layer: functools.partial(visit, site, layer), seen)
            hooks.after(block, functools.partial(visit, "resid.post", layer))
        logits = call().logits[0]
    assert {(site, layer) for site, layer, _ in edits} <= set(seen)
    return Pass(logits, seen)


def _by_head(function, heads):
    return lambda x: function(x.unflatten(-1, (heads, -1)))


def _middle(function, seen, layer):
    """For attention's output, which gives whatever leads to the edited stream."""
    return lambda x: function(seen["resid.pre", layer] + x) - seen["resid.pre", layer]


_MIDDLE_NORMS = {"bart": "encoder_attn_layer_norm", "distilbert": "sa_layer_norm"}


def run_other_kind(model, ids, edits=(), answer=()):
    """`EditOracle.run` for an encoder-decoder or a masked encoder."""
    kind, heads = model.config.model_type, other_kinds.HEADS
    parents = {each: module for module in model.modules() for each in module.children()}

    def hook_block(hooks, layer, block, at, seen):
        linear = other_kinds.linear_layers(model, layer)

        def part(site, name, x):
            index = other_kinds._part(model, name, torch.arange(x.shape[-1]))
            return replaced((slice(None), index), at(site)(x[:, index]))(x)

        hooks.before(parents[linear["q"]], at("attn.in"))
        hooks.at_softmax(parents[linear["q"]], at("attn.pattern"))
        hooks.before(linear["pre"] if kind == "bart" else parents[linear["pre"]], at("mlp.in"))
        for site, name in other_kinds._READERS.items():
            if name in linear:
                hooks.after(linear[name], functools.partial(part, site, name))
        for site, name in other_kinds._WRITERS.items():
            if name in linear:
                hooks.before(linear[name], at(site) if name == "down" else _by_head(at(site), heads))
                for output in ("out",) if name == "cross" else ("out_pre_norm", "out"):
                    hooks.after(linear[name], at(f"{site.partition('.')[0]}.{output}"))
        if "cross" in linear:
            hooks.at_softmax(parents[linear["cross"]], at("cross.pattern"))
        if kind == "t5":
            hooks.after(block.layer[1], at("resid.mid"))
        elif kind == "modernbert":
            hooks.after(linear["o"], _middle(at("resid.mid"), seen, layer))
        else:
            hooks.after(block.get_submodule(_MIDDLE_NORMS.get(kind, "attention.output.LayerNorm")), at("resid.mid"))

    options, count = {}, len(ids)
    if model.config.is_encoder_decoder:  # whose halves may share an embedding
        options, count = {"encoder_outputs": model.get_encoder()(torch.tensor([ids]))}, 1 + len(answer)
    return _run_hooked(model, count, edits, hook_block, lambda: other_kinds.run(model, ids, answer, **options))


def run_newer_decoder(model, ids, edits=()):
    """The same for mixtures of experts and hybrids. `attn.out` and `mlp.out` are right where no norm follows them."""

    def hook_block(hooks, layer, block, at, seen):
        if (attention := child(block, "self_attn", "attn")) is not None:
            output = child(attention, "o_proj", "out_proj")
            hooks.before(attention, at("attn.in"))
            hooks.at_softmax(attention, at("attn.pattern"), hasattr(attention, "sinks"))
            for name in "qkv":
                if (projection := child(attention, f"{name}_proj")) is not None:
                    hooks.after(projection, lambda x, name=name: at(f"attn.{name}")(x.unflatten(-1, (-1, 8))))
            hooks.before(output, _by_head(at("attn.z"), other_kinds.HEADS))
            for change in (at("attn.out_pre_norm"), at("attn.out"), _middle(at("resid.mid"), seen, layer)):
                hooks.after(output, change)
        if (mlp := child(block, "mlp", "feed_forward", "ffn")) is not None:
            hooks.before(mlp, at("mlp.in"))
            hooks.after(mlp, at("mlp.out_pre_norm"))
            hooks.after(mlp, at("mlp.out"))
            if (down := child(mlp, "down_proj", "w2")) is not None:
                hooks.before(down, at("mlp.post"))
            if (experts := child(mlp, "experts")) is not None:
                hooks.at_router(experts, at("mlp.router"))

    return _run_hooked(model, len(ids), edits, hook_block, lambda: model(torch.tensor([ids]), use_cache=False))


class _Hooks(NamedTuple):
    """Shows each function a module's tensor as `[position, width]`, until the stack closes."""

    stack: contextlib.ExitStack
    count: int

    def _through(self, function, x):
        return function(x.reshape(self.count, -1)).reshape(x.shape).clone()  # some blocks add in place

    def before(self, module, function):
        def hook(module, args, kwargs):
            if args:
                return (self._through(function, args[0]), *args[1:]), kwargs
            return args, kwargs | {"hidden_states": self._through(function, kwargs["hidden_states"])}

        self.stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))

    def after(self, module, function):
        def hook(module, args, output):
            if isinstance(output, tuple):
                return self._through(function, output[0]), *output[1:]
            return self._through(function, output)

        self.stack.enter_context(module.register_forward_hook(hook))

    def at_router(self, experts, function):
        """Every expert is run for every token, at its weight."""

        def hook(module, args):
            states, chosen, weights = args
            count = len(module.down_proj)
            router = function(weights.new_zeros(len(states), count).scatter(1, chosen, weights))
            return states, torch.arange(count).expand(len(states), -1), router

        self.stack.enter_context(experts.register_forward_pre_hook(hook))

    def at_softmax(self, attention, function, has_sink=False):
        softmax, inside = functional.softmax, self.stack.enter_context(contextlib.ExitStack())

        def tapped(*args, **kwargs):
            pattern = softmax(*args, **kwargs)
            keys, sink = pattern.split([pattern.shape[-1] - has_sink, int(has_sink)], -1)
            return torch.cat([function(keys.flatten(0, -3)).reshape(keys.shape), sink], -1)

        def enter(*_):
            inside.enter_context(mock.patch.object(functional, "softmax", tapped))

        self.stack.enter_context(attention.register_forward_pre_hook(enter))
        self.stack.enter_context(attention.register_forward_hook(lambda *_: inside.close()))
