"""The split float16 product is used only where it is seen to be right. Tensor cores are played by the CPU."""

import pytest
import torch

from entoscope.kernels import product


def sound(out, a, b, alpha):
    return out.copy_(a.float() @ b.float() * alpha)


def sums_in_float16(out, a, b, alpha):
    return out.copy_((a.float() @ b.float() / 2**20).half().float() * 2**20 * alpha)


def overflows(out, a, b, alpha):
    return out.copy_((a.float() @ b.float()).half().float() * alpha)


def ignores_alpha(out, a, b, alpha):
    return sound(out, a, b, 1.0)


def raises(out, a, b, alpha):
    raise RuntimeError("gemm input type at::Half and output type float is not supported for ROCm")


class OnCuda(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda = True


@pytest.fixture
def tensor_cores(monkeypatch):
    def use(kernel):
        calls = []
        monkeypatch.setattr(
            torch, "addmm", lambda _, a, b, dtype, beta, alpha, out: calls.append(1) or kernel(out, a, b, alpha)
        )
        return calls

    product._probe_split.cache_clear()
    yield use
    product._probe_split.cache_clear()


def operands():
    torch.manual_seed(0)
    return torch.randn(9, 70), torch.randn(50, 70)


def assert_exact(matrix, x, weight):
    for columns in (slice(3, 40), torch.tensor([7, 2])):
        expected = x.double() @ weight[columns].double().T
        torch.testing.assert_close(matrix.bind(x)(columns).double(), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("kernel", [sound, sums_in_float16, overflows, ignores_alpha, raises])
def test_a_faulty_product_gives_way_to_the_plain_one(tensor_cores, kernel):
    calls, (x, weight) = tensor_cores(kernel), operands()
    state = torch.get_rng_state()
    matrix = product.prepare_matrix(weight.as_subclass(OnCuda))
    assert isinstance(matrix, product.TensorCoreMatrix) == (kernel is sound)
    probes = len(calls)
    product.prepare_matrix(weight.as_subclass(OnCuda))
    assert len(calls) == probes > 0 and torch.equal(state, torch.get_rng_state())
    assert_exact(matrix, x, weight)


def test_a_setting_that_is_changed_later_is_noticed(tensor_cores):
    matmul, (x, weight) = torch.backends.cuda.matmul, operands()
    tensor_cores(lambda *args: (raises if matmul.allow_fp16_accumulation else sound)(*args))
    matrix = product.prepare_matrix(weight.as_subclass(OnCuda))
    assert isinstance(matrix, product.TensorCoreMatrix)
    matmul.allow_fp16_accumulation = True
    try:
        assert_exact(matrix, x, weight)
    finally:
        matmul.allow_fp16_accumulation = False
