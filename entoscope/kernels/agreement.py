"""Whether a readout gives a model's own logits."""

import torch
from jaxtyping import Float
from torch import Tensor

_TOLERANCE = 1e-3  # of a row's spread


def agrees(ours: Float[Tensor, "row vocab"], theirs: Float[Tensor, "row vocab"]) -> bool:
    """To within rounding. A model in half precision is known by its logits, which all lie on that coarser grid."""
    masked = (ours == -torch.inf) & (theirs == -torch.inf)
    ours, theirs = ours.masked_fill(masked, 0), theirs.masked_fill(masked, 0)
    grids = (dtype for dtype in (torch.bfloat16, torch.float16) if torch.equal(theirs.to(dtype).float(), theirs))
    rounding = 2 * torch.finfo(next(grids, torch.float32)).eps
    # A shift that all logits share changes no probability, and may dwarf their spread, so it excuses little.
    size, spread = theirs.norm(dim=1), (theirs - theirs.mean(1, keepdim=True)).norm(dim=1)
    allowed = _TOLERANCE * (spread + 0.02 * size) + rounding * size
    return bool(theirs.isfinite().all() and ((ours - theirs).norm(dim=1) <= allowed).all())
