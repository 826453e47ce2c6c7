"""Results that others have published, from the saved outputs of their notebooks."""

import pytest

import entoscope as es
from tests.oracle import assert_close

pytestmark = pytest.mark.slow

MEDIUM = "openai-community/gpt2-medium"


@pytest.fixture(scope="module")
def medium(real):
    return es.record(real(MEDIUM), layer=[13, 14, 18, 21])


@pytest.mark.parametrize(
    ("site", "tokens", "best"),
    [
        ("mlp.post", " issues| issue| problems| problem| Issues|issues| Problems| Problem|Problem| trouble", 5.6808),
        (
            "mlp.pre",
            "problem| Problems|Problem| problem| problems| Problem| woes| Trouble| trouble| difficulties",
            4.8037,
        ),
    ],
)
def test_dar_et_al_2022_neuron_7_of_layer_21(medium, site, tokens, best):
    """arXiv:2209.02535, github.com/guyd1995/embedding-space"""
    result = es.parameter_lens(es.weights(medium, site, layer=21, neuron=7), medium, top_k=10)
    assert result.str_token.values.tolist() == tokens.split("|")
    assert_close(result.logit[0], best, 1e-3)


@pytest.mark.parametrize(
    ("layer", "neuron", "tokens", "probabilities"),
    [
        (
            13,
            1852,
            " transparency| disclosure| clearer| humility|parency|iquette| better| modesty| transparent| safer",
            [0.78042, 0.08604, 0.03126, 0.01802, 0.01392, 0.01306, 0.00632, 0.00627, 0.00417, 0.00385],
        ),
        (
            14,
            72,
            " reconc| respectful| healthy| taxp| gracious| decent| fair| modesty| peacefully| peaceful",
            [0.91820, 0.02980, 0.00875, 0.00701, 0.00398, 0.00341, 0.00319, 0.00182, 0.00161, 0.00144],
        ),
    ],
)
def test_geva_et_al_2022_value_vectors_through_the_final_norm(medium, layer, neuron, tokens, probabilities):
    """arXiv:2203.14680, github.com/aviclu/ffn-values"""
    result = es.readout(es.weights(medium, "mlp.post", layer=layer, neuron=neuron), medium, top_k=10)
    assert result.str_token.values.tolist() == tokens.split("|")
    assert_close(result.probability, probabilities, 1e-4)


def test_merullo_et_al_2023_poland_becomes_warsaw(real):
    """arXiv:2305.16130, github.com/jmerullo/lm_vector_arithmetic"""
    prompt = "Q: What is the capital of France?\nA: Paris\nQ: What is the capital of Poland?\nA:"
    cache = es.record(real(MEDIUM), prompt, prepend_bos=False, layer=range(15, 24))
    result = es.logit_lens(es.activations(cache, "resid.post", prompt=0, position=-1), cache).sel(top=0)
    assert result.str_token.values.tolist() == [" Poland"] * 4 + [" Warsaw"] * 5
    assert_close(result.probability, [0.8782, 0.9499, 0.9197, 0.7381, 0.859, 0.9741, 0.973, 0.9295, 0.6972], 1e-3)
