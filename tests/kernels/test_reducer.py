"""The tiled reducer against a dense float64 computation, on every device at hand."""

import pytest
import torch

from entoscope.kernels import reducer, repeats, top_k
from entoscope.kernels.blocks import Blocks, block_columns
from entoscope.kernels.norms import Norm
from entoscope.kernels.product import linear, prepare_matrix
from entoscope.kernels.readout import Readout
from entoscope.kernels.reducer import Query, Reference, reduce_vocabulary
from entoscope.kernels.sets import Sets

pytestmark = pytest.mark.parametrize("device", ["cpu"] + ["cuda"] * torch.cuda.is_available())


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(reducer, "TILES", {"cpu": (16, 200), "cuda": (16, 200)})


def close(actual, expected, atol=2e-5):
    torch.testing.assert_close(actual.double(), expected.double(), atol=atol, rtol=2e-5)


@pytest.mark.parametrize("seed", range(12))
def test_every_answer_matches_the_dense_computation(device, seed):
    torch.manual_seed(seed)
    rows, vocab, width = (int(torch.randint(low, high, ())) for low, high in ((1, 60), (30, 1500), (3, 40)))
    k = [1, 5, 29, vocab][seed % 4]
    with torch.device(device):
        x, states, weight = torch.randn(rows, width) * 7, torch.randn(4, width), torch.randn(vocab, width)
        gain, shift, bias = torch.randn(width), torch.randn(width), torch.randn(vocab)
        targets, index = torch.randint(vocab, (rows, 300 if seed > 7 else 3)), torch.randint(4, (rows,))
        sets = (torch.rand(6, vocab) < torch.tensor([0.003, 0.1, 0.005, 0.5, 0.002, 0.004])[:, None]).float()
    members = Sets([row.nonzero()[:, 0].cpu().numpy() for row in sets], vocab, x.device)
    cap = 9.0 if seed % 3 == 0 else None
    readout = Readout(prepare_matrix(weight), Norm(True, 1e-5, gain, shift), bias, 0.5, cap)

    def dense(v):
        normed = torch.layer_norm(v.double(), (width,), gain.double(), shift.double())
        logits = (normed @ weight.double().T + bias) * 0.5
        return cap * torch.tanh(logits / cap) if cap else logits

    got = reduce_vocabulary(x, readout, Query(k, targets, members, True, Reference(readout, states, index)))
    logits = dense(x)
    log_p, log_final = logits.log_softmax(1), dense(states).log_softmax(1)[index]
    close(got["logit"], logits.topk(k).values)
    close(got["logit"], logits.gather(1, got["token"]))
    assert all(len(set(row)) == k for row in got["token"].tolist())
    close(got["probability"], log_p.exp().topk(k).values)
    close(got["target_log_probability"], log_p.gather(1, targets))
    gaps = logits[:, None] - logits.gather(1, targets)[..., None]
    assert ((gaps > 1e-5).sum(2) <= got["target_rank"]).all() and (got["target_rank"] < (gaps > -1e-5).sum(2)).all()
    close(got["set_probability"], log_p.exp() @ sets.double().T)
    close(got["entropy"], -(log_p.exp() * log_p).sum(1))
    close(got["kl"], (log_final.exp() * (log_final - log_p)).sum(1))


@pytest.mark.parametrize("k", [1, 7, 300])
@pytest.mark.parametrize("count", [4, 700])
def test_ties_go_to_the_lower_token(device, k, count):
    torch.manual_seed(0)
    weight = torch.randint(-1, 2, (900, 4), device=device).float()
    x = torch.cat([torch.randint(-2, 3, (20, 4)), torch.zeros(1, 4)]).to(device)
    targets = torch.randint(900, (21, count), device=device)
    got = reduce_vocabulary(x, Readout(prepare_matrix(weight)), Query(k, targets))
    order = (x @ weight.T + 0.0).argsort(dim=1, descending=True, stable=True)
    assert torch.equal(got["token"], order[:, :k])
    assert torch.equal(got["target_rank"].long(), order.argsort(1).gather(1, targets))


def test_rows_that_are_not_finite_or_overflow_read_as_nothing(device):
    torch.manual_seed(0)
    with torch.device(device):
        x = torch.randn(5, 8)
        x[0, 1], x[1, 2], x[2, 3] = torch.nan, torch.inf, 1e30
        readout = Readout(prepare_matrix(torch.randn(500, 8)), Norm(True, 1e-5, torch.ones(8), torch.ones(8)))
        got = reduce_vocabulary(x, readout, Query(3, torch.tensor([[1], [1], [1], [1], [-1]]), entropy=True))
    assert (got.pop("token") == -1).all(1).tolist() == [True] * 3 + [False] * 2
    assert all(values[:3].isnan().all() and values[3].isfinite().all() for values in got.values())
    assert got["target_rank"][4].isnan().all()


def test_rows_of_very_different_sizes_keep_their_precision(device):
    torch.manual_seed(0)
    weight = torch.randn(300, 24, device=device)
    sizes = torch.logspace(-12, 12, 9, device=device)[:, None]
    x = torch.randn(9, 24, device=device) * sizes
    got = reduce_vocabulary(x, Readout(prepare_matrix(weight)), Query(2))
    logits = x.double() @ weight.double().T
    close(got["logit"] / sizes, logits.topk(2).values / sizes)
    close(got["probability"], logits.softmax(1).topk(2).values)


@pytest.mark.parametrize("rank", [1, 6])
@pytest.mark.parametrize("centre", [True, False, None])
def test_a_factored_readout_gives_the_plain_logits(device, rank, centre):
    torch.manual_seed(0)
    with torch.device(device):
        norm = None if centre is None else Norm(centre, 1e-5, torch.randn(20), torch.randn(20))
        readout = Readout(prepare_matrix(torch.randn(333, 20)), norm, torch.randn(333), 0.7, 5.0)
        coefficients, basis = torch.randn(11, rank), torch.randn(rank, 20)
    rows, narrow = readout.factored(coefficients, basis)
    close(narrow.bind(rows)(slice(None)), readout.bind(coefficients @ basis)(slice(None)))


def test_equal_rows_are_read_once_unless_they_are_asked_different_things(device, monkeypatch):
    torch.manual_seed(0)
    with torch.device(device):
        row, states, readout = torch.randn(8), torch.randn(2, 8), Readout(prepare_matrix(torch.randn(50, 8)))
        x = torch.stack([row, row, row.flip(0), row, row])  # the flipped one has the same sum of bits
        reference = Reference(readout, states[[0, 0, 1]], torch.tensor([0, 1, 0, 0, 2]))
        query = Query(3, torch.tensor([[1], [1], [1], [2], [1]]), reference=reference)
    sizes = []
    monkeypatch.setattr(
        repeats, "reduce_vocabulary", lambda x, *rest: sizes.append(len(x)) or reduce_vocabulary(x, *rest)
    )
    torch.testing.assert_close(repeats.reduce_distinct(x, readout, query), reduce_vocabulary(x, readout, query))
    assert sizes == [4]


def test_linear_matches_torch_for_any_strides(device):
    torch.manual_seed(0)
    with torch.device(device):
        x, weight, bias = torch.randn(3, 10, 14), torch.randn(14, 14), torch.randn(28)[::2]
    for rows in (x, x[:, ::2], x[0, :1].expand(4, 14), x[0].T.contiguous().T, x[0, 0], x.repeat(9, 1, 1)):
        for matrix in (weight, weight.T, weight.repeat(1, 2)[:, ::2]):
            close(linear(rows, matrix, bias), rows @ matrix.T + bias)


def test_a_row_of_ties_adds_no_candidates(device, monkeypatch):
    by_row = top_k._by_row
    monkeypatch.setattr(top_k, "_by_row", lambda keys, *rest: pytest.fail("ties") if len(keys) else by_row(keys, *rest))
    readout = Readout(prepare_matrix(torch.randn(900, 4, device=device)))
    got = reduce_vocabulary(torch.zeros(2, 4, device=device), readout, Query(3))
    assert got["token"].tolist() == [[0, 1, 2]] * 2
    close(got["probability"], torch.full((2, 3), 1 / 900, device=device))


@pytest.mark.parametrize("k", [1, 5, 100])
def test_tiles_of_many_blocks(device, k, monkeypatch):
    monkeypatch.setattr(reducer, "TILES", {"cpu": (8, 4096), "cuda": (8, 4096)})
    torch.manual_seed(0)
    x, weight = (torch.randint(-9, 10, (n, 3), device=device).float() for n in (19, 11_111))
    got = reduce_vocabulary(x, Readout(prepare_matrix(weight)), Query(k))
    assert torch.equal(got["token"], (x @ weight.T + 0.0).argsort(dim=1, descending=True, stable=True)[:, :k])
    close(got["probability"], (x @ weight.T).double().softmax(1).topk(k).values)


@pytest.mark.parametrize("allowed", [[3, 4, 700], [450], list(range(0, 900, 2))])
def test_a_bias_of_minus_infinity_masks_tokens(device, allowed):
    torch.manual_seed(0)
    with torch.device(device):
        x, weight, bias = torch.randn(20, 6), torch.randn(900, 6), torch.full((900,), -torch.inf)
        bias[allowed] = torch.randn(len(allowed))
        readout, targets = Readout(prepare_matrix(weight), bias=bias), torch.tensor([[allowed[0], 899]] * 20)
        reference = Reference(readout, x[:1], torch.zeros(20, dtype=torch.int64))
    got = reduce_vocabulary(x, readout, Query(5, targets, entropy=True, reference=reference))
    logits = x.double() @ weight.double().T + bias
    order, log_p = logits.argsort(dim=1, descending=True, stable=True), logits.log_softmax(1)
    assert torch.equal(got["token"], order[:, :5])
    assert torch.equal(got["target_rank"].long(), order.argsort(1).gather(1, targets))
    close(got["logit"], logits.topk(5).values)
    close(got["probability"], log_p.exp().topk(5).values)
    close(got["target_log_probability"], log_p.gather(1, targets))
    log_p = log_p[:, allowed]
    close(got["entropy"], -(log_p.exp() * log_p).sum(1))
    close(got["kl"], (log_p[:1].exp() * (log_p[:1] - log_p)).sum(1))


@pytest.mark.parametrize("scale", [1.0, 30.0, 1e12])
@pytest.mark.parametrize("best", [0, 1, 200, 599])
def test_the_first_token_of_a_tile_counts_as_any_other(device, scale, best):
    torch.manual_seed(0)
    with torch.device(device):
        weight, x = torch.randn(600, 1), torch.full((16, 1), scale)
        weight[best], weight[400] = 5.0, -5.0
        readout, targets = Readout(prepare_matrix(weight)), torch.tensor([[0, 200, 400]] * 16)
    sets = Sets([targets[0, i : i + 1].cpu().numpy() for i in range(3)], 600, x.device)
    got = reduce_vocabulary(x, readout, Query(2, targets, sets, entropy=True))
    log_p = (x @ weight.T).double().log_softmax(1)
    close(got["probability"], log_p.exp().topk(2).values, 1e-6)
    close(got["target_log_probability"], log_p.gather(1, targets))
    close(got["set_probability"], log_p.exp().gather(1, targets), 1e-30)
    close(got["entropy"], -(log_p.exp() * log_p).sum(1))
    assert got["probability"].max() <= 1 and got["entropy"].min() >= 0


def test_rising_logits_keep_few_candidates(device):
    """Each tile then beats all before it, which is the worst case for a bar that is raised late."""
    logits, k = torch.arange(20 * 2048.0, device=device).expand(4, -1), 3
    columns = block_columns(2048, 4 * k, logits.device)
    top = top_k.RunningTopK(k, columns)
    for start in range(0, logits.shape[1], 2048):
        top.update(Blocks(logits[:, start : start + 2048].contiguous(), columns), start)
    assert torch.equal(top.result()[1], logits.topk(k).indices)
    assert top._count <= 2 * k * len(logits) * 20
