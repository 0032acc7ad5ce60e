"""torch_npu's filter of logits before sampling."""

import math

from torch import Tensor

from attnkit.compat._shared import wrong_shape
from attnkit.compat._torch_npu._operator import operator, widened


@operator("npu")
def npu_top_k_top_p(logits: Tensor, p: Tensor | None = None, k: Tensor | None = None) -> Tensor:
    """Return the logits with -inf for those below each row's k-th largest, and then for those outside its top p.

    The largest always stays. A k outside 1 to V keeps all.
    """
    if logits.dim() != 2 or not logits.is_floating_point() or not logits.shape[1]:
        raise wrong_shape("logits", logits, "floats of (B, V)")
    batch, vocabulary = logits.shape
    for name, given, is_float in (("p", p, True), ("k", k, False)):
        if given is not None and (given.shape != (batch,) or given.is_floating_point() != is_float):
            raise wrong_shape(name, given, f"{'floats' if is_float else 'integers'} of ({batch},)")
    ascending, order = logits.sort(dim=-1, stable=True)
    if k is not None:
        kept = k.long().clamp(max=vocabulary).masked_fill(k < 1, vocabulary)
        ascending = ascending.masked_fill(ascending < ascending.gather(1, vocabulary - kept[:, None]), -math.inf)
    if p is not None:
        dropped = widened(ascending).softmax(-1).cumsum(-1) <= 1 - widened(p)[:, None]
        dropped[:, -1] = False
        ascending = ascending.masked_fill(dropped, -math.inf)
    return logits.scatter(1, order, ascending)
