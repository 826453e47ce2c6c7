"""python -m benchmarks.gpu: the kernel on a CUDA device, against plain torch. It needs no model."""

from collections.abc import Callable

import torch
import xarray as xr

import entoscope as es
from benchmarks.harness import Work, header, medians, row, show
from entoscope.kernels.product import prepare_matrix
from entoscope.kernels.readout import Readout
from entoscope.kernels.reducer import Query, reduce_vocabulary


def finished(work: Callable[[], object]) -> Work:
    return lambda: (work(), torch.cuda.synchronize())


def compare(name: str, rows: int, width: int, vocab: int) -> None:
    x, weight = torch.randn(rows, width, device="cuda"), torch.randn(vocab, width, device="cuda") * 4 / width**0.5
    readout, host = Readout(prepare_matrix(weight)), xr.DataArray(x.cpu().numpy(), dims=("row", "d_model"))
    cache = es.cache_from_arrays({}, unembedding=weight.T)

    def plain(x: torch.Tensor) -> torch.Tensor:
        return torch.cat([(part @ weight.T).softmax(1).topk(5).values for part in x.split(8192)])

    works = [
        lambda: reduce_vocabulary(x, readout, Query(5))["probability"],
        lambda: plain(x),
        lambda: torch.tensor(es.readout(host, cache).probability.values),
        lambda: plain(torch.from_numpy(host.values).cuda()).cpu(),
    ]
    answers = [work().cpu() for work in works]
    error = max((answer - answers[1]).abs().max() for answer in answers)
    assert error < 1e-4, error
    times = medians(list(map(finished, works)), 7)
    for where, (ours, theirs) in {"on the device": times[:2], "from and to host memory": times[2:]}.items():
        row(
            f"{name}: {rows:,} rows, {width:,} x {vocab:,}",
            where,
            show(ours),
            show(theirs),
            f"{theirs / ours:.1f}x",
            f"{error:.0e}",
        )


torch.manual_seed(0)
title = f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
header(title, "shape", "rows and results", "entoscope", "plain torch", "speed-up", "largest difference")
compare("gpt2", 32768, 768, 50257)
compare("8B", 16384, 4096, 128256)
