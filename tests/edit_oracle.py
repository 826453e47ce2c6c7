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


class EditOracle(Oracle):
    @functools.cached_property
    def site_names(self):
        """Those that the family has."""
        with torch.no_grad():
            return list(dict.fromkeys(site for site, _ in self.run([2, 3]).seen))

    def run(self, ids, edits=()):
        """One whole pass. A pattern's masked keys stay at zero, whatever a change gives."""
        seen, count = {}, len(ids)

        def visit(site, layer, x):
            before = x = x.view_as(x)  # a node of its own, where two sites hold one tensor
            for change in (change for *place, change in edits if place == [site, layer]):
                x = change(x)
            if site != "attn.pattern":
                return seen.setdefault((site, layer), x)
            seen[site, layer] = x.where(before > 0, 0)
            return seen[site, layer].where(before > 0, 0)  # so that masked keys have no gradient either

        with contextlib.ExitStack() as stack:
            hooks = _Hooks(stack, count)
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

    def at_softmax(self, attention, function):
        softmax, inside = functional.softmax, self.stack.enter_context(contextlib.ExitStack())

        def tapped(*args, **kwargs):
            pattern = softmax(*args, **kwargs)
            return function(pattern.reshape(-1, self.count, self.count)).reshape(pattern.shape)

        def enter(*_):
            inside.enter_context(mock.patch.object(functional, "softmax", tapped))

        self.stack.enter_context(attention.register_forward_pre_hook(enter))
        self.stack.enter_context(attention.register_forward_hook(lambda *_: inside.close()))
