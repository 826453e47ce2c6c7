"""Low-rank products `left @ right.T`: their largest entries and singular vectors, without building them."""

import math

import torch
from einops import einsum, rearrange
from jaxtyping import Float, Int
from torch import Tensor

from entoscope.kernels.devices import in_float64, sized_for
from entoscope.kernels.product import linear

TILES = {"cpu": (256, 4096), "cuda": (8192, 16384)}
_SPARE = 8  # candidates beyond k, in case rounding has misordered the last few


def top_pairs(
    left: Float[Tensor, "row rank"], right: Float[Tensor, "column rank"], k: int
) -> tuple[Int[Tensor, " k"], Int[Tensor, " k"], Float[Tensor, " k"]]:
    """Rows, columns and values of the k largest entries, best first.

    No entry exceeds the product of its row's and column's norms. With both sorted by norm, the search stops as soon
    as that bound falls to the k-th best so far.
    """
    (a, a_norm, a_token), (b, b_norm, b_token) = map(_by_norm, _balanced(left, right))
    tile_rows, tile_columns = sized_for(left.device, TILES)
    keep, floor = k + _SPARE, -math.inf
    best, rows, columns = a.new_empty(0), a_token[:0], b_token[:0]
    for top in range(0, len(a), tile_rows):
        bounds = b_norm * (a_norm[top] * 1.0001)
        first = 0
        while first < (reach := int((bounds > floor).sum())):
            last = min(first + tile_columns, -(-reach // 256) * 256)  # few distinct shapes, since each is compiled
            tile = linear(a[top : top + tile_rows], b[first:last])
            peaks, row = tile.amax(1).topk(min(keep, len(tile)))
            if len(row := row[peaks > floor]):
                values, place = tile[row].flatten().topk(min(keep, len(row) * tile.shape[1]))
                best, order = torch.cat([best, values]).topk(min(keep, len(best) + len(values)))
                rows = torch.cat([rows, a_token[top + row[place // tile.shape[1]]]])[order]
                columns = torch.cat([columns, b_token[first + place % tile.shape[1]]])[order]
                floor = float(best[-1]) if len(best) == keep else floor
            first = last
        if not first:
            break
    by_token = (rows * len(right) + columns).argsort()
    rows, columns = rows[by_token], columns[by_token]
    scores = einsum(in_float64(left[rows]), in_float64(right[columns]), "pair rank, pair rank -> pair")
    order = scores.argsort(descending=True, stable=True)[:k]
    return rows[order], columns[order], scores[order].float().to(left.device)


def singular_pairs(
    left: Float[Tensor, "row rank"], right: Float[Tensor, "column rank"]
) -> tuple[Float[Tensor, "component row"], Float[Tensor, " component"], Float[Tensor, "component column"]]:
    """The SVD of `left @ right.T`, signed so that each right vector's largest entry is positive."""
    (q_left, r_left), (q_right, r_right) = torch.linalg.qr(in_float64(left)), torch.linalg.qr(in_float64(right))
    u, values, v = torch.linalg.svd(r_left @ r_right.T)
    inputs, outputs = rearrange(q_left @ u, "row component -> component row"), v @ q_right.T
    signs = outputs.gather(1, outputs.abs().argmax(1, keepdim=True)).sign()
    return (inputs * signs).float(), values.float(), (outputs * signs).float()


def _balanced(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """Factors of the same product that share its singular values evenly, which makes the norm bound tight."""
    (left_root, left_inverse), (right_root, right_inverse) = _gram_roots(left), _gram_roots(right)
    u, values, v = torch.linalg.svd(left_root @ right_root)
    to_left, to_right = left_inverse @ u * values.sqrt(), right_inverse @ v.T * values.sqrt()
    return linear(left, to_left.T.float().to(left.device)), linear(right, to_right.T.float().to(right.device))


def _gram_roots(x: Float[Tensor, "n rank"]) -> tuple[Tensor, Tensor]:
    """The square root of a slightly inflated `x.T @ x`, and its inverse. Any such pair keeps the product exact."""
    values, vectors = torch.linalg.eigh(in_float64(linear(x.T, x.T)))
    roots = (values.clamp(min=0) + 1e-4 * values[-1] + 1e-30).sqrt()
    return vectors * roots @ vectors.T, vectors / roots @ vectors.T


def _by_norm(x: Float[Tensor, "n rank"]) -> tuple[Float[Tensor, "n rank"], Float[Tensor, " n"], Int[Tensor, " n"]]:
    norms, order = torch.linalg.vector_norm(x, dim=1).sort(descending=True, stable=True)
    return x[order], norms, order
