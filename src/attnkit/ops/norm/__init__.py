"""The norm operators. All lower to one `NormProblem`."""

from attnkit.ops.norm.flags import norm
from attnkit.ops.norm.functions import ada_layer_norm, gather_pre_rms_norm, layer_norm, rms_norm, rms_norm_backward

__all__ = ["ada_layer_norm", "gather_pre_rms_norm", "layer_norm", "norm", "rms_norm", "rms_norm_backward"]
