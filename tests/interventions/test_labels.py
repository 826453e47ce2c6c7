"""An edit goes where its labels say, and nowhere else. What they do not say is refused."""

import functools
import tracemalloc

import numpy as np
import pytest
import torch
import xarray as xr

import entoscope as es
from entoscope import place
from entoscope.interventions import labels
from tests import tiny
from tests.conftest import TEXTS

MARK = 7.0  # no activation is exactly this
RESID, Z, MLP, PATTERN = "resid.post", "attn.z", "mlp.post", "attn.pattern"
PROMPTS, EVEN = tiny.prompts(5, 3, 7), tiny.prompts(5, 5, 5, seed=1)
VECTOR = np.random.default_rng(0).normal(size=tiny.WIDTH).astype(np.float32)


def record(prompts=PROMPTS, site=RESID, **options):
    return es.activations(es.record(tiny.shared(), prompts, site, **options), site)


def patch(prompts=PROMPTS, **options):
    return es.patch(tiny.shared(), prompts, target=5, versus=9, **options)


@functools.cache
def source():
    """Other prompts of the same lengths."""
    return es.record(tiny.shared(), tiny.prompts(5, 3, 7, seed=2), [RESID, "embed", "mlp.out", Z, MLP, PATTERN])


def read(site=RESID, **selection):
    return es.activations(source(), site, **selection)


def along(dim, values, labels=None):
    return xr.DataArray(list(values), None if labels is None else {dim: list(labels)}, dim)


def ones(dim, count):
    return along(dim, [1.0] * count, range(count))


def marked(x):
    return xr.full_like(x, MARK).where(x.notnull()).assign_attrs(x.attrs)


def assert_lands(edit, site=RESID, where=lambda x: True, prompts=PROMPTS, **axes):
    """`MARK` is at these labels, and nowhere else."""
    x = record(prompts, site, replace=edit)
    expected = x.notnull() & where(x)
    for axis, wanted in axes.items():
        expected = expected & x[axis].isin(wanted)
    assert expected.any()
    np.testing.assert_array_equal(x == MARK, expected.transpose(*x.dims))


def is_last(x):
    return x.position == x.prompt_length - 1


def close(a, b):
    np.testing.assert_allclose(a, b, atol=2e-4)


OWN = along("prompt", [1, -1, 4], range(3))
LAYERS, HEADS = along("unit", [0, 2, 2]), along("unit", [3, 0, 1])


def is_own(x):
    return x.position == along("prompt", [1, 2, 4])


def is_listed(x):
    return ((x.layer == LAYERS) & (x["head"] == HEADS)).any("unit")


# ---- place


@pytest.mark.parametrize(
    "value",
    [
        7,
        np.float16(7),
        torch.tensor(7.0),
        [7] * tiny.WIDTH,
        np.full(tiny.WIDTH, 7, np.uint8),
        torch.full((tiny.WIDTH,), 7.0, dtype=torch.bfloat16, requires_grad=True),
        xr.DataArray(7),
        along("neuron", [MARK] * tiny.WIDTH),
        along("d_model", [MARK] * tiny.WIDTH),
    ],
)
def test_any_number_or_vector_can_be_placed(value):
    assert_lands(place(value, RESID, layer=1, position=2), layer=1, position=2)


def test_an_axis_that_is_not_told_means_all_of_it():
    assert_lands(place(MARK, RESID))
    assert_lands(place(MARK, "embed", neuron=[5, -1]), "embed", neuron=[5, 31])
    assert_lands(place(MARK, Z, layer=-1, head=range(2), position=-1), Z, is_last, layer=2, head=[0, 1])
    assert_lands(place(marked(read(prompt=1, layer=1, position=2)), RESID))
    assert_lands(place(MARK, RESID, position=6), position=6)  # which only the longest prompt has


def test_arguments_override_labels_and_keep_their_order():
    x = read(prompt=2, layer=[0, 1], position=[5, 6], neuron=[1, 2])
    edit = place(x, "mlp.out", layer=[2, 0], position=[1, 0], neuron=[9, 4])
    found = record(site="mlp.out", replace=edit).sel(layer=[2, 0], position=[1, 0], neuron=[9, 4])
    np.testing.assert_array_equal(found, np.broadcast_to(x, found.shape))


def test_a_weight_is_placed_by_its_d_model():
    row = es.weights(source(), MLP, layer=1, neuron=3)
    added = record(add=place(row, RESID, layer=0)) - record()
    close(added.sel(prompt=2, layer=0), np.broadcast_to(row, (7, tiny.WIDTH)))


def test_a_heads_or_neurons_activations_keep_their_own_place():
    mean = place(marked(read(Z, layer=1, head=2)).mean(["prompt", "position"]), Z)
    assert_lands(mean, Z, layer=1, head=2)
    assert_lands(place(mean, Z, position=0), Z, layer=1, head=2, position=0)
    assert_lands(place(mean, Z, head=0), Z, layer=1, head=0)
    assert_lands(place(marked(read(MLP, prompt=0, position=1, layer=2, neuron=9)), MLP), MLP, layer=2, neuron=9)


@pytest.mark.parametrize("position", [OWN, OWN[::-1], OWN.drop_vars("prompt"), along("prompt", np.uint64([1, 2, 4]))])
def test_each_prompt_may_have_its_own_position(position):
    assert_lands(place(MARK, RESID, position=position), where=is_own)
    x = read(layer=1, position=0)
    found = record(replace=place(x, RESID, layer=1, position=position))
    np.testing.assert_array_equal(found.sel(layer=1, position=along("prompt", [1, 2, 4])), x)


def test_named_positions_are_written_together_or_swept():
    edit = place(MARK, RESID, layer=1, position={"subject": OWN[::-1], "first": 0})
    assert_lands(edit, where=lambda x: is_own(x) | (x.position == 0), layer=1)
    effect = patch(replace=edit, over="mark").effect
    assert effect.mark.values.tolist() == ["subject", "first"]
    close(effect.sel(mark="subject"), patch(replace=place(MARK, RESID, layer=1, position=OWN)).effect)


def test_each_prompt_may_have_several_positions():
    several = xr.DataArray([[0, 1], [0, 2], [0, 4]], dims=["prompt", "position"])
    assert_lands(place(MARK, RESID, position=several), where=lambda x: is_own(x) | (x.position == 0))
    with pytest.raises(ValueError, match="its own position labels. Rename"):
        patch(add=place(1, RESID, position=several), over="position")


def test_heads_may_be_listed_one_by_one():
    edit = place(MARK, Z, layer=LAYERS, head=HEADS)
    assert_lands(edit, Z, is_listed)
    effect = patch(replace=edit, over="unit").effect
    assert effect["head"].values.tolist() == [3, 0, 1]
    close(effect.isel(unit=1), patch(replace=place(MARK, Z, layer=2, head=0)).effect)

    stacked = marked(read(Z)).stack(unit=["layer", "head"]).isel(unit=[3, 8, 9])
    for same in (stacked, place(stacked, Z), place(MARK, Z, layer=stacked["layer"], head=stacked["head"])):
        assert_lands(same, Z, is_listed)


def test_placed_arrays_may_be_concatenated():
    parts = [place(MARK, RESID, layer=layer, position=1) for layer in (2, 0)]
    for dim in ("layer", "which"):
        assert_lands(xr.concat(parts, dim, coords="different", compat="equals"), layer=[0, 2], position=1)


def test_a_concatenation_that_keeps_only_its_first_parts_labels_is_refused():
    heads = [place(MARK, Z, layer=layer, head=layer, position=OWN) for layer in (2, 0)]
    lists = [place(MARK, Z, layer=[layer], head=layer) for layer in (2, 0)]
    with xr.set_options(use_new_combine_kwarg_defaults=True):
        by_layer, scaled = xr.concat(heads, "layer"), xr.concat([2 * x for x in heads], "layer")
        others = [xr.concat(heads, "which"), xr.concat(lists, "layer")]
    for x in (by_layer, 2 * by_layer, scaled, *others):
        with pytest.raises(ValueError, match="concatenated.*Pass a list"):
            patch(replace=x, over=x.dims[0])
    with pytest.raises(ValueError, match="concatenated.*Pass a list"):
        place(by_layer, Z)


# ---- Arithmetic

WAYS = {
    "x * y": lambda x, y: x * y,
    "y * x": lambda x, y: y * x,
    "x.where": lambda x, y: x.where(y > 0),
    "xr.where": lambda x, y: xr.where(y > 0, x, np.nan),
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("labelled", [True, False])
def test_scaling_or_masking_never_widens(way, labelled):
    scale = ones("layer", 3) * ones("position", 7) * ones("head", 4) * ones("neuron", 8)
    scale = scale if labelled else scale.drop_vars(scale.dims)
    one = place(MARK, Z, layer=-2, position=-1, head=2, neuron=5)
    assert_lands(way(one, scale), Z, is_last, layer=1, head=2, neuron=5)
    assert_lands(way(place(MARK, Z, position=OWN), scale), Z, is_own)
    assert_lands(way(place(MARK, Z, layer=LAYERS, head=HEADS), scale), Z, is_listed)
    marks = place(MARK, Z, position={"own": OWN, "first": 0})
    assert_lands(way(marks, scale), Z, lambda x: is_own(x) | (x.position == 0))


def test_a_mask_narrows():
    some = along("position", [False, True, False, True, False, False, False])
    assert_lands(place(MARK, RESID).where(some), position=[1, 3])
    assert_lands(place(np.ma.masked_array([7, 7], [True, False]), RESID, neuron=[0, 1]), neuron=1)
    assert_lands((place(MARK, RESID, layer=-1) * ones("layer", 3)).sel(layer=2), layer=2)
    assert_lands(place(MARK, "embed").where(read().position == 1), "embed", position=1)
    assert_lands(place(place(MARK, RESID, position=1).where(some), RESID, layer=0), layer=0, position=1)
    assert_lands(place(MARK, RESID, layer=[0, 1]) * along("layer", [1, 1], [1, 2]), layer=1)
    marks = place(MARK, RESID, layer=0, position={"first": 0, "second": 1}).where(some)
    assert_lands(marks, layer=0, position=1)
    effect = patch(replace=marks, over="mark").effect
    close(effect, np.stack([[0] * 3, patch(replace=place(MARK, RESID, layer=0, position=1)).effect], 1))


def test_a_scale_from_elsewhere_does_not_move_an_edit():
    def scale(site, **selection):
        return (read(site, **selection) * 0 + 1).mean("neuron")

    edit = place(MARK, RESID, layer=1, position=0)
    assert_lands(scale(RESID, layer=2, position=-1) * edit, layer=1, position=0)
    assert_lands(edit * scale(RESID, layer=2, position=1) * scale(RESID, layer=0, position=2), layer=1, position=0)
    with pytest.raises(ValueError, match="'site' label"):
        record(replace=edit * scale("embed", position=0) * scale("mlp.out", layer=1, position=0))


def test_only_arrays_of_one_place_may_be_summed():
    assert_lands(place(3, RESID, layer=[1, 2]) + place(4, RESID, layer=[1, 2]), layer=[1, 2])
    for places in (
        [{"layer": 0}, {"layer": 1}],
        [{"layer": 0}, {"layer": 1}, {"layer": 2}],
        [{"layer": 0}, {}],
        [{"layer": [0, 1]}, {"layer": [1, 2]}],
        [{"layer": 0}, {"layer": [0, 1]}],
        [{"position": OWN}, {"position": OWN + 1}],
        [{"neuron": 0}, {"position": 0}],
    ):
        with pytest.raises(ValueError, match="different places. Pass a list"):
            record(add=sum(place(1, RESID, **each) for each in places))
    for mixed in (place(1, RESID) + place(1, "mlp.out"), read() + read("mlp.out") + read()):
        with pytest.raises(ValueError, match="different places"):
            record(add=mixed)


@pytest.mark.parametrize(
    ("label", "edit"),
    [
        ("site", lambda: along("neuron", VECTOR)),
        ("layer", lambda: read().mean("layer")),
        ("layer", lambda: read(layer=0) - read(layer=1)),
        ("layer", lambda: read(layer=0) + read(layer=1) + read(layer=2)),
        ("position", lambda: read().mean("position")),
        ("position", lambda: read(position=0) - read(position=1)),
        ("position", lambda: place(read(), RESID).sum("position")),
        ("head", lambda: read(Z).sum("head")),
        ("head", lambda: sum(read(Z, head=head) for head in range(3))),
        ("neuron", lambda: read().mean("neuron")),
        ("key_position", lambda: read(PATTERN).mean("key_position")),
    ],
)
def test_a_lost_label_is_not_all(label, edit):
    with pytest.raises(ValueError, match=f"no single '{label}' label.*place"):
        record(replace=edit())


# ---- Bad input


def at(position):
    return along("position", np.arange(7) == position, range(7))


@pytest.mark.parametrize(
    ("message", "edit"),
    [
        ("does not say where", lambda: VECTOR),
        ("empty list", list),
        ("is empty", lambda: read().isel(layer=[])),
        ("is empty", lambda: place(1, RESID, layer=2) * ones("layer", 2)),
        ("wholly NaN", lambda: place(np.nan, RESID)),
        ("wholly NaN", lambda: read().where(False)),
        ("wholly NaN", lambda: place(1, RESID, layer=2).where(along("layer", [True, True, False], range(3)))),
        ("wholly NaN", lambda: place(1, RESID, position=2).where(at(1))),
        ("wholly NaN", lambda: place(1, RESID).where(at(6) & along("prompt", [True, True, False]))),
        ("infinite", lambda: place(np.inf, RESID)),
        ("infinite", lambda: place(-1e39, RESID)),
        ("infinite", lambda: (read() / 0).chunk(layer=1)),
        ("holds bool", lambda: read() > 0),
        ("holds complex", lambda: read() * 1j),
        ("31 entries along neuron.* has 32", lambda: place(VECTOR[:31], RESID)),
        ("1 entries along neuron", lambda: place([1.0], RESID)),
        ("32 entries along neuron.* has 8", lambda: place(VECTOR, Z)),
        ("32 entries along neuron.* has 40", lambda: place(read(), MLP)),
        ("8 entries along neuron.* has 32", lambda: place(read(Z, head=0), RESID)),
        ("layer 3 is out of range", lambda: place(1, RESID, layer=3)),
        ("layer 4 is out of range", lambda: place(1, RESID, layer=4) * ones("layer", 3)),
        ("head -5 is out of range", lambda: place(1, Z, head=-5)),
        ("neuron 40 is out of range", lambda: place(1, MLP, neuron=[0, 40])),
        ("position 7 lies outside the longest", lambda: place(1, RESID, position=7)),
        ("position -8 lies outside", lambda: place(1, RESID, position=-8)),
        ("position 3 lies outside its prompt", lambda: place(1, RESID, position=along("prompt", [3, 3, 3]))),
        ("layer twice", lambda: place(1, RESID, layer=[2, -1])),
        ("position twice", lambda: place(1, RESID, position=[2, -1])),
        ("layer .* changes along prompt", lambda: place(1, RESID, layer=along("prompt", [0, 1, 2]))),
        ("dimension 'strength'.*over=", lambda: place(1, RESID) * ones("strength", 2)),
        ("for prompt 0, 1, and the run has prompt 0 to 2", lambda: read(prompt=[0, 1])),
        ("for prompt 0, and", lambda: read(prompt=0)),
        ("for prompt 0, 0, 1", lambda: read(prompt=[0, 0, 1])),
        ("for prompt 'a'", lambda: read().assign_coords(prompt=list("abc"))),
        ("for prompt 0, 1,", lambda: place(1, RESID, position=OWN[:2])),
        ("Unknown site", lambda: place(1, "resid")),
        ("no head axis", lambda: place(1, RESID, head=0)),
        ("no layer axis", lambda: place(1, "embed", layer=0)),
        ("not a selection", lambda: place(1, RESID, layer=1.0)),
        ("not a selection", lambda: place(1, RESID, layer=True)),
        ("selects nothing", lambda: place(1, RESID, position=[])),
        ("Give integers", lambda: place(1, RESID, position=at(1))),
        ("not understood", lambda: place(1, RESID, position={"a": [0, 1]})),
        ("cannot be placed", lambda: place(np.ones((2, 32)), RESID)),
        ("cannot be placed", lambda: place("cat", RESID)),
        ("cannot be placed", lambda: place(read().to_dataset(), RESID)),
        ("3 entries along layer", lambda: place(read(), RESID, layer=1)),
        ("such as 'resid.post'", lambda: place(along("d_model", VECTOR), MLP)),
        ("for prompt 0, 1, and the value", lambda: place(read(position=0), RESID, position=OWN[:2])),
    ],
)
def test_bad_edits_are_named(message, edit):
    with pytest.raises(ValueError, match=message):
        record(replace=edit())


def test_another_models_narrower_vector_is_not_a_part_of_this_ones():
    narrow = es.record(tiny.build("gpt2", {"n_embd": 16, "n_layer": 3, "n_head": 4}), PROMPTS)
    with pytest.raises(ValueError, match="16 entries along neuron"):
        record(replace=es.activations(narrow, RESID))


def test_per_query_head_is_refused():
    x = es.activations(es.record(tiny.shared("Llama"), PROMPTS, "attn.k"), "attn.k", per_query_head=True)
    with pytest.raises(ValueError, match="per_query_head"):
        es.record(tiny.shared("Llama"), PROMPTS, replace=x.sel(head=[0, 1]))
    with pytest.raises(ValueError, match="per_query_head"):
        place(x.mean("prompt"), "attn.k")


# ---- Prompts, positions and lengths


def test_prompts_are_matched_by_label():
    np.testing.assert_array_equal(record(replace=read(prompt=[2, 0, 1])), read())
    assert_lands(marked(read(position=-1)).mean("prompt"), where=is_last)
    assert_lands(marked(read(prompt=0, layer=1)), prompts=EVEN[:1], layer=1)


def test_all_includes_generated_tokens_and_a_negative_position_does_not():
    assert_lands(marked(read(position=-1)), where=is_last, prompts=EVEN)
    x = record(replace=place(MARK, RESID, layer=1, neuron=0), generate=3).sel(layer=1, neuron=0)
    assert x.generated.any() and ((x == MARK) == x.notnull()).all()
    x = record(replace=place(MARK, RESID, layer=1, neuron=0, position=-1), generate=3).sel(layer=1, neuron=0)
    assert ((x == MARK) == (x.position == x.given_length - 1)).all()


def test_positions_of_a_generated_run():
    cache = es.record(tiny.shared(), PROMPTS, generate=2)
    last, whole = (marked(es.activations(cache, RESID, layer=1, position=each)) for each in (-1, None))
    scaled = marked(es.activations(cache, RESID, layer=1, position=[-1])) * place(1, RESID, layer=1)
    for edit in (last, last.mean("prompt"), scaled):
        with pytest.raises(ValueError, match="position -1 of a run with generate=.*place"):
            record(replace=edit)
    assert_lands(place(last, RESID, layer=1, position=-1), where=is_last, layer=1)
    x = record(replace=whole, generate=2).sel(layer=1)
    assert ((x == MARK) == x.notnull()).all()
    assert_lands(whole, prompts=[ids[ids >= 0] for ids in whole.input_token.values], layer=1)


def test_other_lengths_are_refused_with_both_tokenizations(cache):
    x, others = es.activations(cache, RESID), ["the cat is at", "a cat", "the cat and the great"]
    for edit in (x, place(x, RESID), x * place(1, RESID), es.activations(cache, PATTERN)):
        with pytest.raises(ValueError, match=r"2 tokens: '<s>\|a'.*prompt 1 has 3: '<s>\|a\| cat'.*negative.*find"):
            record(others, replace=edit, tokenizer=tiny.tokenizer())
    with pytest.raises(ValueError, match="2 tokens, among them 'a'"):
        record(others, replace=x.sel(position=1), tokenizer=tiny.tokenizer())
    with pytest.raises(ValueError, match=r"prompt of 2 tokens: '<s>\|a'.*prompt 0 has 8"):
        record(TEXTS, replace=place(x.sel(prompt=1, position=[0, 1]), RESID), tokenizer=tiny.tokenizer())
    assert_lands(place(marked(read(position=1)), RESID, position=1), prompts=EVEN, position=1)


def test_a_mean_over_prompts_needs_prompts_of_one_length():
    mean = marked(read(position=[0, 1])).mean("prompt")
    assert_lands(mean, prompts=EVEN, position=[0, 1])
    for edit in (mean, mean.sel(position=1), place(mean, RESID), place(1, RESID) * mean):
        with pytest.raises(ValueError, match="lost its prompt_length.* 3 to 7 tokens"):
            record(replace=edit)


@pytest.mark.parametrize("kind", ["replace", "add"])
def test_nan_leaves_a_cell_alone(kind):
    clean, x = record().sel(layer=0), read(layer=0)
    edited = x if kind == "replace" else x + clean
    close(record(**{kind: x.where(x > 0)}).sel(layer=0), edited.where(x > 0, clean))


def test_a_patterns_masked_keys_are_never_written():
    assert_lands(place(MARK, PATTERN, layer=1), PATTERN, lambda x: x.key_position <= x.position, layer=1)
    assert_lands(place(MARK, PATTERN, key_position=-1), PATTERN, lambda x: is_last(x) & (x.key_position == x.position))


# ---- over and where


def test_over_orders_the_result_and_the_rest_is_written_together():
    edit = place(0, Z, layer=[2, 0])
    effect = patch(replace=edit, over=["head", "position", "layer"]).effect
    assert effect.dims == ("prompt", "head", "position", "layer") and effect.layer.values.tolist() == [2, 0]
    assert (effect.isnull() == (effect.position >= effect.prompt_length)).all()
    close(effect.sel(head=1, position=2, layer=0), patch(replace=place(0, Z, head=1, position=2, layer=0)).effect)
    close(patch(replace=edit, over="head").effect.sel(head=3), patch(replace=place(0, Z, layer=[0, 2], head=3)).effect)


def test_a_sweep_may_meet_one_token_from_both_ends():
    effect = patch(add=place(VECTOR, RESID, layer=0, position=[2, -1, -4]), over="position").effect.sel(prompt=1)
    assert effect[0] != 0 and effect[2].isnull()
    close(effect[0], effect[1])


def test_a_list_of_edits_is_swept_together_by_label():
    strength = along("strength", [0.0, 2.0], [0, 2])
    edits = [place(VECTOR, RESID, layer=[1, 0]) * strength, strength[::-1] * place(VECTOR, "mlp.out")]
    fixed = place(0, Z, layer=2, head=1)
    effect = patch(add=edits, replace=fixed, over=["strength", "layer"]).effect
    one = [place(2 * VECTOR, site, layer=0) for site in (RESID, "mlp.out")]
    close(effect.sel(strength=2, layer=0), patch(add=one, replace=fixed).effect)
    close(effect.sel(strength=0, layer=1), patch(replace=fixed).effect)
    with pytest.raises(ValueError, match="One edit has layer 1, 0, and another 1, 2"):
        patch(add=[place(1, RESID, layer=[1, 0]), place(1, RESID, layer=[1, 2])], over="layer")


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("over names 'layers'.*may name: 'layer', 'neuron'\\.", {"over": "layers"}),
        ("over names 'head'", {"over": "head"}),
        ("over names 'position'", {"over": "position"}),
        ("results need", {"over": "effect"}),
        ("Leave 'prompt' out", {"over": "prompt"}),
        ("distinct names", {"over": ["layer", "layer"]}),
        ("distinct names", {"over": {"layer"}}),
        ("where must be a boolean", {"over": "layer", "where": ones("layer", 3)}),
        ("where must be a boolean", {"over": "layer", "where": ones("head", 3) > 0}),
        ("where has 2 entries along layer", {"over": "layer", "where": along("layer", [True, False])}),
        ("where has layer -1, and the sweep 0 to 2", {"over": "layer", "where": along("layer", [True], [-1])}),
        ("where has layer -1, and", {"over": "layer", "where": along("layer", [True], [-1])[0]}),
    ],
)
def test_bad_sweeps_are_named(message, options):
    with pytest.raises(ValueError, match=message):
        patch(add=place(1, RESID, position=0), **options)


def test_where_chooses_cells_by_label():
    sweep = functools.partial(patch, replace=place(0, Z), over=["layer", "head"])
    whole = sweep().effect
    mask = whole > 0
    close(sweep(where=mask.T.isel(layer=[2, 1, 0], prompt=[1, 2, 0])).effect, whole.where(mask))
    close(
        sweep(where=mask.sel(layer=1, head=[0, 1])).effect, whole.where(mask & (mask.layer == 1) & (mask["head"] < 2))
    )
    assert sweep(where=mask & False).effect.isnull().all()


def test_a_window_of_layers():
    x, centre = read("mlp.out"), along("centre", range(3), range(3))
    effect = patch(replace=x.where(abs(x.layer - centre) <= 1), over="centre").effect
    close(effect.sel(centre=0), patch(replace=x.sel(layer=[0, 1])).effect)
    close(effect.sel(centre=1), patch(replace=x).effect)


def test_patchscopes():
    states = read(prompt=2, position=4)
    edit = place(states.rename(layer="source"), RESID, position=-1)
    found = es.generate(tiny.shared(), EVEN[0], 2, replace=edit, over=["source", "layer"]).token
    assert found.dims == ("prompt", "source", "layer", "step")
    tokens = tiny.shared().lm_head(tiny.shared().transformer.ln_f(torch.tensor(states.values))).argmax(1)
    np.testing.assert_array_equal(found.sel(prompt=0, layer=2, step=0), tokens)
    one = es.generate(tiny.shared(), EVEN[0], 2, replace=place(states.sel(layer=2), RESID, layer=0, position=-1)).token
    np.testing.assert_array_equal(found.sel(source=2, layer=0), one)


def test_causal_tracing():
    states = record()
    subject = (states.position == along("prompt", [1, 0, 2], range(3))).assign_coords(
        prompt_length=states.prompt_length
    )
    noisy = es.record(tiny.shared(), PROMPTS, add=place(3 * VECTOR, "embed").where(subject))
    result = patch(noisy, replace=states, over=["layer", "position"])
    corrupted = patch(add=place(3 * VECTOR, "embed", position=subject.argmax("position")))
    close(result.baseline, corrupted.patched)
    close(result.patched.sel(layer=2).where(is_last(result)).sum("position"), corrupted.baseline)
    assert not result.effect.where(result.position < subject.argmax("position"), 0).any()


# ---- Size


def test_a_huge_sweep_is_refused_before_its_values_are_read(monkeypatch):
    monkeypatch.setattr(labels, "content_mark", None)
    edit = place(0, MLP).expand_dims(strength=40_000)
    with pytest.raises(ValueError, match="100,800,000 cells.*40,000 strength.*limit is 100,000,000. Name fewer"):
        patch(replace=edit, over=["layer", "position", "neuron", "strength"])


@pytest.mark.parametrize("chunks", [None, {"prompt": 1, "layer": 2}])
def test_values_may_come_from_a_store(tmp_path, chunks):
    es.record(tiny.shared(), source(), [RESID, Z], store=tmp_path)
    stored = es.open_cache(tmp_path, chunks=chunks)
    x = es.activations(stored, RESID, prompt=[1, 2, 0])
    close(record(replace=x), read())
    close(patch(replace=x, over=["position", "layer"]).effect, patch(replace=read(), over=["position", "layer"]).effect)
    assert not x.variable._in_memory
    means = (place(each.mean(["prompt", "position"]), Z) for each in (es.activations(stored, Z), read(Z)))
    close(*(patch(replace=mean, over="head").effect for mean in means))


def test_memory_does_not_grow_with_a_stored_edit_or_the_cells(tmp_path, monkeypatch):
    monkeypatch.setattr(labels, "_NUMBERS_AT_ONCE", 2**16)
    prompts = tiny.prompts(*[32] * 600)
    x = es.activations(es.record(tiny.shared(), prompts, MLP, store=tmp_path), MLP)
    patch(replace=read(MLP))
    tracemalloc.start()
    try:
        effect = patch(prompts, replace=x, over="layer", batch_size=40).effect
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes / 3 and abs(effect).max() < 1e-4


def test_no_argument_is_changed():
    vector, position = VECTOR.copy(), OWN[::-1].copy()
    arrays = [read(prompt=[2, 0, 1]), position, read(Z, layer=0), along("layer", [True, False, True])]
    arrays += [place(vector, RESID, position=position), place(arrays[2], Z, layer=-1)]
    before = [each.copy(deep=True) for each in arrays]
    edits = {"replace": [arrays[0], arrays[5]], "add": arrays[4], "remove": arrays[4]}
    record(**edits)
    patch(**edits, over="layer", where=arrays[3])
    es.generate(tiny.shared(), PROMPTS, 1, **edits)
    for now, then in zip(arrays, before, strict=True):
        xr.testing.assert_identical(now, then)
    assert len(edits["replace"]) == 2 and (vector == VECTOR).all()


def test_a_key_for_each_prompt():
    keys, prompts = xr.DataArray([3, 1], dims="prompt"), tiny.prompts(5, 3)
    edit = es.place(0, "attn.pattern", layer=1, position=-1, key_position=keys)
    x = es.activations(es.record(tiny.shared(), prompts, "attn.pattern", replace=edit), "attn.pattern", position=-1)
    assert np.argwhere((x == 0).all("head").values).tolist() == [[0, 1, 3], [1, 1, 1]]


def test_an_edit_that_can_change_nothing_is_refused():
    with pytest.raises(ValueError, match="to zero a place, use replace"):
        es.record(tiny.shared(), [1, 2, 3], remove=es.place(0, "attn.z", layer=1, head=3))
    with pytest.raises(ValueError, match="keys all come after its queries"):
        es.record(tiny.shared(), [1, 2, 3], replace=es.place(0, "attn.pattern", position=1, key_position=2))
