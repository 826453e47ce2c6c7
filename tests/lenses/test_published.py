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


def test_dar_et_al_2022_the_ov_table_of_head_18_2(medium):
    pairs = es.token_pairs(medium, "ov", layer=18, head=2, top_k=50)
    assert (pairs.score > 25).sum() == 45
    assert pairs.row_str_token.values[:10].tolist() == [" herself"] * 7 + [" himself", " herself", " itself"]
    written = [" her", " herself", " she", " hers", "She", "she", "Her", "his", " She", "Its"]
    assert pairs.column_str_token.values[:10].tolist() == written
    assert_close(pairs.score[[0, 9]], [49.9208, 35.8456], 0.01)


def test_the_indirect_object_attribution_of_transformer_lenss_demo():
    """Exploratory Analysis Demo, by Neel Nanda and contributors, on the task of Wang et al. 2022, arXiv:2211.00593"""
    prompts, right, wrong = [], [], []
    for opening, place, thing, first, second, givers in [
        ("When", "shops", "the bag", " John", " Mary", (0, 1)),
        ("When", "park", "the ball", " Tom", " James", (1, 0)),
        ("When", "shops", "an apple", " Dan", " Sid", (1, 0)),
        ("After", "park", "a drink", " Martin", " Amy", (1, 0)),
    ]:
        for giver in givers:
            wrong.append((first, second)[giver])
            right.append((first, second)[1 - giver])
            prompts.append(f"{opening}{first} and{second} went to the {place},{wrong[-1]} gave {thing} to")
    result = es.attribute(es.record("gpt2", prompts, ["embed", "attn.z", "mlp.out"]), right, wrong)
    assert_close(result.total, [3.337, 3.202, 2.709, 3.797, 1.72, 5.281, 2.601, 5.767], 1e-3)
    heads = result.attention.mean("prompt").values
    assert_close(heads[[9, 9, 10, 10, 11], [9, 6, 0, 7, 10]], [2.9854, 1.3845, 0.5609, -1.8986, -0.9702], 2e-3)
    layer_10 = [0.5609, 0.1708, -0.0336, 0.0582, -0.0025, 0.0019, 0.2883, -1.8986, -0.0015, -0.0351, 0.4802, -0.0009]
    assert_close(heads[10], layer_10, 5e-3)
