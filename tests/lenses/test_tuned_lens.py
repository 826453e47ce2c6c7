import json
import zipfile

import pytest
import torch
import xarray as xr
from transformer_lens.model_bridge.sources import build_bridge_from_module

import entoscope as es
from entoscope.lenses.engine import loop
from tests import hub, other_kinds, tiny
from tests.oracle import Oracle, assert_close, assert_reads_as

READABLE = ["embed", "resid.pre", "resid.mid", "resid.post", "attn.v", "attn.z", "attn.out"]
READABLE += ["mlp.pre", "mlp.pre_linear", "mlp.post", "mlp.out"]


@pytest.fixture(scope="module")
def llama():
    return es.record(tiny.shared("Llama"), tiny.prompts(6), tiny.USUAL_SITES)


@pytest.fixture
def tensors(tmp_path):
    return hub.write_translators(tmp_path / "lens", tiny.WIDTH, tiny.LAYERS, "tiny", unembed_hash="stale", extra=1)


def named(name):
    model = tiny.fresh()
    model.config.name_or_path = name
    return model


@pytest.mark.parametrize("factored", [False, True])
@pytest.mark.parametrize("site", READABLE)
def test_states_take_the_whole_translator_and_components_its_linear_part(
    llama, tensors, tmp_path, site, factored, monkeypatch
):
    monkeypatch.setattr(loop, "factoring_pays", lambda *sizes: factored)
    x = es.activations(llama, site, prompt=0, per_query_head=True)
    vectors = es.to_residual(x, llama)
    expected = torch.tensor(vectors.values)
    for layer, h in enumerate([expected] if site == "embed" else expected):
        state = layer + (site not in ("embed", "resid.pre"))
        if state < tiny.LAYERS:
            h += h @ tensors[f"{state}.weight"].T + tensors[f"{state}.bias"] * site.startswith("resid")
    assert_close(es.translate(vectors, llama, tmp_path / "lens"), expected)
    assert_reads_as(es.tuned_lens(x, llama, tmp_path / "lens"), Oracle(tiny.shared("Llama")).logits(expected))


@pytest.mark.parametrize("family", other_kinds.FAMILIES)
@torch.no_grad()
def test_other_kinds_of_model_are_read_through_their_whole_readout(family, tensors, tmp_path):
    model, prompt, is_masked = other_kinds.shared(family), tiny.prompts(6)[0], family in other_kinds.MASKED
    names = ["resid.pre", "resid.post", "attn.z", "mlp.out"] + ["cross.z", "cross.out"] * (not is_masked)
    cache = es.record(model, [prompt], names, **{} if is_masked else {"answers": [[7, 8]]})
    sites = other_kinds.sites(model, prompt, [7, 8])
    for site in names:
        expected = sites[site].clone()
        if site.endswith(".z"):  # each head's part
            weights = torch.stack([other_kinds.weights(model, layer)[site] for layer in range(tiny.LAYERS)])
            expected = torch.einsum("lphn,lhnd->lphd", expected, weights)
        for layer, h in enumerate(expected):
            if (state := layer + (site != "resid.pre")) < tiny.LAYERS:
                h += h @ tensors[f"{state}.weight"].T + tensors[f"{state}.bias"] * site.startswith("resid")
        found = es.tuned_lens(es.activations(cache, site, prompt=0), cache, tmp_path / "lens")
        assert_reads_as(found.transpose("layer", "position", ...), other_kinds.logits(model, expected))


@pytest.mark.parametrize("site", [site for site in tiny.USUAL_SITES if site not in READABLE])
def test_other_sites_are_refused(llama, site):
    with pytest.raises(ValueError, match=f"'{site}'.*(logit lens|cannot be read out)"):
        es.tuned_lens(es.activations(llama, site), llama)


def test_saving_gives_the_published_format(llama, tensors, tmp_path):
    translators = es.load_translators(tmp_path / "lens", llama)
    es.save_translators(translators, tmp_path / "copy")
    torch.testing.assert_close(torch.load(tmp_path / "copy" / "params.pt"), tensors)
    keys = "base_model_name_or_path d_model num_hidden_layers bias base_model_revision unembed_hash lens_type"
    assert list(json.loads((tmp_path / "copy" / "config.json").read_text())) == keys.split()
    xr.testing.assert_identical(es.load_translators(str(tmp_path / "copy"), llama), translators)


def test_saving_spares_a_models_config(llama, tensors, tmp_path, folder):
    with pytest.raises(FileExistsError, match="something other than translators"):
        es.save_translators(es.load_translators(tmp_path / "lens", llama), folder)


def test_a_file_saved_on_a_gpu_loads(llama, tensors, tmp_path):
    path = tmp_path / "lens" / "params.pt"
    with zipfile.ZipFile(path) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data.replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:0"))
    assert b"cuda:0" in path.read_bytes()
    assert_close(es.load_translators(tmp_path / "lens", llama).weight[1], tensors["1.weight"])


def test_a_file_that_would_run_code_is_not_loaded(llama, tensors, tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"0.weight": Payload()}, tmp_path / "lens" / "params.pt")
    with pytest.raises(ValueError, match="more than tensors"):
        es.load_translators(tmp_path / "lens", llama)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("width", "depth"), [(16, 3), (32, 4), (32, 2)])
def test_a_wrong_width_or_depth_is_an_error(llama, tmp_path, width, depth):
    hub.write_translators(tmp_path, width, depth, "tiny")
    with pytest.raises(ValueError, match=f"width {width} and depth {depth}.*width 32 and depth 3"):
        es.load_translators(tmp_path, llama)


def test_compatibility_mode_must_match(llama, tensors, tmp_path):
    model = tiny.fresh()
    bridge = build_bridge_from_module(model, "GPT2LMHeadModel", hf_config=model.config)
    bridge.enable_compatibility_mode(disable_warnings=True)
    with pytest.raises(ValueError, match="made outside compatibility mode"):
        es.load_translators(tmp_path / "lens", es.record(bridge, [3]))
    inside = es.load_translators(tmp_path / "lens", llama).assign_attrs(compatibility_mode=True)
    es.save_translators(inside, tmp_path / "inside")
    with pytest.raises(ValueError, match="made in compatibility mode"):
        es.load_translators(tmp_path / "inside", llama)


def test_the_hub_is_asked_by_name_on_first_use_only(tmp_path, monkeypatch):
    tensors = hub.write_translators(tmp_path / "small", tiny.WIDTH, tiny.LAYERS, "small")
    hub.write_translators(tmp_path / "someone" / "tuned", tiny.WIDTH, tiny.LAYERS, "small")
    options = {"prompts": [3, 4], "tokenizer": tiny.tokenizer()}
    caches = [es.record(named(name), **options) for name in ("openai-community/small", "someone/tuned", "unknown")]
    with hub.serve(tmp_path, monkeypatch) as requests:
        assert_close(es.load_translators(None, caches[0]).bias[2], tensors["2.bias"])
        assert hub.PREFIX + "small/params.pt" in requests
        requests.clear()
        es.tuned_lens(es.activations(caches[0], "resid.post"), caches[0])
        es.load_translators("small", caches[1])
        assert not requests
        with pytest.raises(ValueError, match="made for 'small', not 'someone/tuned'"):
            es.load_translators(None, caches[1])
        with pytest.raises(ValueError, match="No translators are published for 'unknown'.*entoscope fit"):
            es.load_translators(None, caches[2])


def test_a_sum_of_sites_is_not_taken_for_its_last_term(llama, tensors, tmp_path):
    pre, attn, mlp, post = (es.activations(llama, site) for site in ("resid.pre", "attn.out", "mlp.out", "resid.post"))
    assert_close(es.logit_lens(pre + attn + mlp, llama).logit, es.logit_lens(post, llama).logit)
    for mixed in (pre + attn + mlp, attn + mlp + pre):
        with pytest.raises(ValueError, match="mixes resid.pre, attn.out, mlp.out"):
            es.tuned_lens(mixed, llama, tmp_path / "lens")
    with pytest.raises(ValueError, match="no integer 'layer' label"):
        es.tuned_lens(sum(es.activations(llama, "resid.post", layer=i) for i in (0, 1, 0)), llama, tmp_path / "lens")
    with pytest.raises(ValueError, match="mixes"):
        es.translate(sum(es.to_residual(x, llama) for x in (pre, attn, mlp)), llama, tmp_path / "lens")


@pytest.mark.parametrize(("branch", "option"), [("main", ""), ("step 8", " --revision 'step 8'")])
def test_finding_no_translators_gives_the_command_that_fits_them(cache, tmp_path, branch, option):
    named = cache.copy()
    named.attrs = cache.attrs | {"model": "./my model", "tokenizer": "", "branch": branch}
    for source in (None, tmp_path / "absent"):
        with pytest.raises((ValueError, FileNotFoundError)) as error:
            es.load_translators(source, named)
        assert f"`entoscope fit translators/ --model './my model'{option}`" in str(error.value)
