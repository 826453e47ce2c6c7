import math

import numpy as np
import pytest
import torch
import xarray as xr
from torch import nn
from transformer_lens.model_bridge.sources import build_bridge_from_module

import entoscope as es
from entoscope.primer.transformer import TransformerModel
from tests import tiny
from tests.oracle import Oracle, assert_close, assert_reads_as


def test_gpt2s_parameters_with_the_tied_matrix_counted_once(real):
    table = es.anatomy(real("gpt2"))
    assert table.n_parameters.sum() == 124_439_808
    embedding = table.sel(parameter="transformer.wte.weight")
    assert (embedding["shape"].item(), embedding.tied_to.item()) == ((50257, 768), "lm_head.weight")
    by_role = table.n_parameters.groupby(table.role).sum().to_series().to_dict()
    attention, mlp = 12 * (4 * 768 * 768 + 4 * 768), 12 * (8 * 768 * 768 + 5 * 768)
    assert by_role == {"embedding": 50257 * 768, "position embedding": 1024 * 768, "norm": 50 * 768} | {
        "attention": attention,
        "mlp": mlp,
    }


@pytest.mark.parametrize("family", list(tiny.FAMILIES))
def test_every_parameter_of_a_language_model_has_a_role(family):
    table = es.anatomy(tiny.shared(family))
    assert table.n_parameters.sum() == tiny.shared(family).num_parameters()
    assert "other" not in table.role and (table.role == "embedding").sum() == 1


def test_views_of_a_fused_matrix_and_unusual_modules():
    model = tiny.fresh()
    count = model.num_parameters()
    assert (
        es.anatomy(build_bridge_from_module(model, "GPT2LMHeadModel", hf_config=model.config)).n_parameters.sum()
        == count
    )
    assert es.anatomy(nn.Linear(3, 4, device="meta")).n_parameters.values.tolist() == [12, 4]
    assert es.anatomy(nn.ReLU()).sizes["parameter"] == 0


def test_the_small_models_fused_matrix_splits_into_three():
    model = es.TransformerModel(128, 32, 1, 64, 3)
    assert es.anatomy(model)["shape"].sel(parameter="encoder.layers.0.self_attn.in_proj_weight").item() == (96, 32)
    assert es.split_qkv(model.encoder.layers[0].self_attn).shape == (3, 1, 32, 32)


@pytest.mark.parametrize("kind", ["torch", "gpt2"])
def test_attention_recomputed_from_the_split_equals_the_modules_own(kind):
    torch.manual_seed(0)
    x, future = torch.randn(5, 32), torch.full((5, 5), -math.inf).triu(1)
    if kind == "torch":
        module = nn.MultiheadAttention(32, 4).eval()
        module.in_proj_bias.normal_()
        expected, out = module(x, x, x, attn_mask=future)[0], module.out_proj
    else:
        module = tiny.shared().transformer.h[0].attn
        expected, out = module(x[None], attention_mask=future[None, None])[0][0], module.c_proj
    split = es.split_qkv(module)
    q, k, v = torch.einsum("pd,shnd->shpn", x, torch.tensor(split.values)) + torch.tensor(split.bias.values)[:, :, None]
    z = (q @ k.mT / math.sqrt(8) + future).softmax(-1) @ v
    assert_close(out(z.transpose(0, 1).flatten(1)), expected)


@pytest.mark.parametrize("width", [1, 7, 8])
def test_sinusoidal_positions_follow_the_formula(width):
    expected = [
        [(math.sin, math.cos)[i % 2](p / 10000 ** (i // 2 * 2 / width)) for i in range(width)] for p in range(50)
    ]
    assert_close(es.sinusoidal_positions(50, width), expected, 1e-6)


def test_embed_takes_rows_of_a_matrix_or_a_cache(cache):
    matrix = np.arange(15.0).reshape(5, 3)
    assert es.embed(matrix, 2).values.tolist() == (np.eye(5)[2] @ matrix).tolist()
    x = es.activations(cache, "embed")
    assert_close(es.embed(cache, x.input_token), x)
    with pytest.raises(ValueError, match="0 to 4"):
        es.embed(matrix, [5])


def test_the_small_model_is_nn_transformer_with_causal_and_padding_masks():
    torch.manual_seed(0)
    model = TransformerModel(20, 16, 2, 24, 2, pad_token=0).eval()
    source, target = torch.randint(1, 20, (2, 5)), torch.randint(1, 20, (2, 4))
    logits = model(source, target)
    inputs = (
        model.input_emb(ids) * 4 + torch.tensor(es.sinusoidal_positions(ids.shape[1], 16).values)
        for ids in (source, target)
    )
    expected = nn.Transformer.forward(model, *inputs, tgt_mask=nn.Transformer.generate_square_subsequent_mask(4))
    assert_close(logits, expected @ model.input_emb.weight.T)
    padded = model(*(nn.functional.pad(ids, (2, 1)) for ids in (source, target)))
    assert_close(padded[:, 2:-1], logits)
    assert padded.isfinite().all()
    for arguments, message in [
        ((source * 0, target), "all padding"),
        ((source[:1], target), "a source for each"),
        ((source, target, None, torch.ones(4, 4)), "does not suit"),
    ]:
        with pytest.raises(ValueError, match=message):
            model(*arguments)


@pytest.mark.slow
def test_the_small_model_learns_to_reverse_and_a_lens_reads_its_decoder():
    torch.manual_seed(0)
    model = TransformerModel(11, 32, 4, 64, 2, dropout=0.0)

    def batch(size):
        source = torch.randint(10, (size, 5))
        return source, nn.functional.pad(source.flip(1)[:, :-1], (1, 0), value=10), source.flip(1)

    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    with torch.enable_grad():
        for _ in range(400):
            *inputs, answer = batch(64)
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(*inputs).mT, answer).backward()
            optimiser.step()
    *inputs, answer = batch(100)
    logits = model.eval()(*inputs)
    assert (logits.argmax(-1) == answer).float().mean() > 0.97
    states = xr.DataArray(model.decoder_states(*inputs), dims=("layer", "prompt", "position", "neuron"))
    cache = es.cache_from_arrays({"resid.post": states}, unembedding=model.input_emb.weight.T, norm=model.decoder.norm)
    assert_reads_as(es.logit_lens(es.activations(cache, "resid.post", layer=-1), cache), logits)


@pytest.mark.parametrize("family", ["GPT-J", "Llama"])
def test_a_cache_from_arrays_reads_as_a_recorded_one(family, tmp_path):
    oracle, sites = Oracle(tiny.shared(family)), ["resid.post", "embed", "attn.q", "attn.z", "attn.pattern", "mlp.post"]
    recorded, norm = es.record(oracle.model, tiny.prompts(4, 7), sites), oracle.norm
    if family == "Llama":
        norm = nn.RMSNorm(tiny.WIDTH, oracle.norm.variance_epsilon)
        norm.weight.copy_(oracle.norm.weight)
    given = {site: es.activations(recorded, site) for site in sites}
    made = es.cache_from_arrays(
        {site: x.transpose(*x.dims[::-1]) for site, x in given.items()},
        unembedding=oracle.unembedding.T,
        unembedding_bias=oracle.model.lm_head.bias,
        norm=norm,
        labels=[f"t{i}" for i in range(tiny.VOCAB)],
        weights={site: es.weights(recorded, site) for site in ("attn.k", "attn.z", "mlp.post")},
        embedding=oracle.embedding,
        tokens=given["embed"].input_token,
        final_state=given["resid.post"].isel(layer=-1),
    )
    es.save_cache(made, tmp_path)
    made = es.open_cache(tmp_path)
    assert_close(es.activations(made, "attn.pattern"), given["attn.pattern"], 0)
    for site in set(sites) - {"attn.pattern"}:
        ours = es.logit_lens(es.activations(made, site), made, measures="kl", targets="t9")
        theirs = es.logit_lens(given[site], recorded, measures="kl", targets=9)
        for name in ("logit", "kl", "target_logit"):
            assert_close(ours[name], theirs[name])
        assert ours.str_token.values.flat[0] == f"t{theirs.token.values.flat[0]}"


def test_a_cache_from_arrays_names_what_it_lacks():
    x = xr.DataArray(np.ones((2, 3, 4)), dims=("layer", "position", "neuron"))
    cache = es.cache_from_arrays({"resid.pre": x, "mlp.post": x}, unembedding=np.eye(4, 9))
    stream = es.activations(cache, "resid.pre")
    assert es.plot_lens(es.logit_lens(stream, cache)).data[0].x == ("0", "1", "2")
    for call, message in [
        (lambda: es.logit_lens(stream, cache, measures="kl"), "final_state="),
        (lambda: es.logit_lens(es.activations(cache, "mlp.post"), cache), "weights="),
        (lambda: es.embed(cache, [1]), "embedding="),
        (lambda: es.next_tokens(cache), "tokens="),
        (lambda: es.cache_from_arrays({"resid.pre": x}, unembedding=np.eye(9, 4)), r"\[d_model, vocab\]"),
        (lambda: es.cache_from_arrays({"embed": x}, unembedding=np.eye(4)), "dimensions"),
        (lambda: es.cache_from_arrays({"resid.pre": x}, unembedding=np.eye(4), tokens=[1, 2]), "prompts and positions"),
        (lambda: es.cache_from_arrays({}, unembedding=np.eye(4), norm=nn.Tanh()), "Tanh is not a norm"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
