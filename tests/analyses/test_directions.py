"""Token directions, against autograd on the plain modules."""

import numpy as np
import pytest
import torch

import entoscope as es
from entoscope.translators.files import translator_dataset
from tests import tiny

NORMS = {"GPT-2": "transformer.ln_f", "Llama": "model.norm", "Gemma-2": "model.norm", "Cohere": "model.norm"}


def random_translators(states):
    weight = np.random.default_rng(0).normal(0, 0.2, (len(states), tiny.WIDTH, tiny.WIDTH)).astype(np.float32)
    return translator_dataset(weight, weight[..., 0], states, {"num_hidden_layers": tiny.LAYERS})


@pytest.mark.parametrize("family", NORMS)
def test_a_direction_is_the_gradient_where_the_norms_scale_is_flat(family):
    model, translators = tiny.shared(family), random_translators([0, 1, 2])
    cache = es.record(model, tiny.prompts(3))
    plain, by_layer = es.token_directions(cache, [7, 5]), es.token_directions(cache, [7, 5], translators)
    assert plain.dims == ("target", "d_model") and by_layer.dims == ("target", "layer", "d_model")
    for i, token in enumerate([7, 5]):
        for layer, weight in enumerate([*translators.weight.values[1:], np.zeros((tiny.WIDTH,) * 2, np.float32)]):
            with torch.enable_grad():
                x = torch.zeros(tiny.WIDTH, requires_grad=True)
                logits = model.lm_head(model.get_submodule(NORMS[family])(x + torch.tensor(weight) @ x))
                (gradient,) = torch.autograd.grad(logits[token] - logits.mean(), x)
            np.testing.assert_allclose(by_layer.sel(layer=layer)[i], gradient / gradient.norm(), atol=1e-5)
    np.testing.assert_allclose(plain, by_layer.sel(layer=2), atol=1e-6)


def test_directions_steer_the_output_of_their_layers(cache):
    model, (ids,) = tiny.fresh(), tiny.prompts(5)
    directions = es.token_directions(cache, [" cat", "a"], random_translators([0, 2])).sel(target=" cat")
    assert directions.layer.values.tolist() == [1, 2]
    found = es.patch(model, [ids], add=es.place(5 * directions, "resid.post"), target=directions.target_token.item())
    for layer in (1, 2):
        push = 5 * torch.tensor(directions.sel(layer=layer).values)
        model.transformer.h[layer].register_forward_hook(lambda _, __, x, push=push: x + push)
    expected = model(torch.tensor([ids])).logits[0, -1].log_softmax(0)[directions.target_token.item()]
    assert found.patched.item() == pytest.approx(expected.item(), abs=1e-4) and found.effect.item() > 0


def test_a_direction_of_no_length_is_refused(cache):
    translators = random_translators([1, 2])
    translators.weight[0] = -np.eye(tiny.WIDTH)
    with pytest.raises(ValueError, match="'a' has no direction"):
        es.token_directions(cache, "a", translators)
