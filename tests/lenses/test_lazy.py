"""Every lens over dask arrays, in one process and on a cluster of worker processes."""

import pickle

import dask
import pytest
import xarray as xr
from distributed import Client, LocalCluster

import entoscope as es
from tests import hub, tiny

QUESTIONS = {"targets": [3, 9], "token_sets": {"low": range(50)}, "measures": ["entropy", "kl"]}
READINGS = {
    "stream": lambda c, t: es.logit_lens(es.activations(c, "resid.post"), c, **QUESTIONS),
    "next": lambda c, t: es.logit_lens(es.activations(c, "embed", position=-2), c, targets=es.next_tokens(c)),
    "groups": lambda c, t: es.logit_lens(es.activations(c, "attn.z"), c, groups={"head": {"a": [0, 3], "b": [1]}}),
    "keys": lambda c, t: es.logit_lens(es.activations(c, "attn.k", prompt=1, layer=0, per_query_head=True), c),
    "neurons": lambda c, t: es.logit_lens(es.activations(c, "mlp.post", neuron=[1, 5]), c, sum_over=()),
    "tuned": lambda c, t: es.tuned_lens(es.activations(c, "resid.post"), c, t),
    "weights": lambda c, t: es.parameter_lens(es.weights(c, "attn.z"), c, sum_over="neuron", scale=-1),
    "stages": lambda c, t: es.readout(es.translate(es.to_residual(es.activations(c, "attn.z"), c), c, t), c),
    "last": lambda c, t: es.at_position(es.logit_lens(es.activations(c, "resid.post"), c), -1),
    "logits": lambda c, t: es.unembed(es.to_residual(es.activations(c, "embed"), c), c).to_dataset(),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("lazy")
    sites = ["embed", "resid.post", "attn.z", "attn.k", "mlp.post"]
    es.record(tiny.shared("Gemma-2"), tiny.prompts(5, 9, 2, 7, 3), sites, store=root / "s", tokenizer=tiny.tokenizer())
    hub.write_translators(root / "lens", tiny.WIDTH, tiny.LAYERS, "tiny")
    return root


@pytest.fixture(scope="module")
def client():
    cluster = LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    with cluster, Client(cluster) as client:
        yield client


def assert_lazy_equals_eager(root, name, chunks):
    lazy = READINGS[name](es.open_cache(root / "s", chunks=chunks), root / "lens")
    assert all(variable.chunks is not None for variable in lazy.values())
    xr.testing.assert_allclose(
        lazy.compute(), READINGS[name](es.open_cache(root / "s"), root / "lens").compute(), atol=1e-5
    )


@pytest.mark.parametrize("name", READINGS)
def test_a_lazy_lens_gives_the_eager_result_in_one_process(root, name):
    with dask.config.set(scheduler="threads"):
        assert_lazy_equals_eager(root, name, {"prompt": 3})


@pytest.mark.slow
@pytest.mark.parametrize("chunks", [{}, {"prompt": 2, "layer": 2, "head": 3}])
@pytest.mark.parametrize("name", READINGS)
def test_a_lazy_lens_gives_the_eager_result(root, client, name, chunks):
    assert_lazy_equals_eager(root, name, chunks)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::xarray.SerializationWarning")
def test_a_lazy_result_saves_and_loads_back_equal(root, client, tmp_path):
    lazy = READINGS["stream"](es.open_cache(root / "s", chunks={"prompt": 2}), None)
    lazy.to_zarr(tmp_path / "result", consolidated=False)
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "result", engine="zarr", consolidated=False), lazy.compute())
    reopened = es.at_position(xr.open_zarr(tmp_path / "result", consolidated=False), [-1, 3])
    xr.testing.assert_equal(reopened.compute(), es.at_position(lazy.compute(), [-1, 3]))


@pytest.mark.slow
def test_workers_read_the_weights_once_and_not_through_the_graph(client, tmp_path):
    def count_reads():
        from zarr.storage import LocalStore

        keys, get = [], LocalStore.get
        LocalStore.get = lambda self, key, *rest: keys.append(key) or get(self, key, *rest)
        LocalStore.keys_read = keys

    def reads():
        from zarr.storage import LocalStore

        return LocalStore.keys_read.count("readout/unembedding/c/0/0")

    model = tiny.build("gpt2", tiny.FAMILIES["GPT-2"][1] | {"vocab_size": 50_000})  # 6 MB to unembed with
    es.record(model, tiny.prompts(*[4] * 8), store=tmp_path / "s")
    cache = es.open_cache(tmp_path / "s", chunks={"prompt": 1})
    lazy = es.logit_lens(es.activations(cache, "resid.post"), cache)
    assert len(pickle.dumps(dict(lazy.__dask_graph__()))) < 100_000
    client.run(count_reads)
    lazy.compute()
    assert max(client.run(reads).values()) == 1
