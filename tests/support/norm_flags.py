"""The table of `attnkit.norm`, as its manual has it."""

from typing import NamedTuple

import torch

from tests.support.norms import full_call


class Row(NamedTuple):
    norm_type: int
    flags: str
    inputs: str
    function: str
    options: dict
    modes: str = ""

    def tensors(self, shape=(40, 24), dtype=torch.float16):
        call = full_call(self.function, shape, dtype, "static")
        if (not self.flags and self.norm_type in (1, 3)) or "out_mean" in self.flags:
            call = {key: torch.randn(sizes).to(dtype) for key, sizes in TWO_AXES.items()}
        return {key: call[key] for key in self.inputs.split()}

    def keywords(self):
        flags = dict.fromkeys(["in_gamma", *self.flags.split()], True) if self.norm_type < 3 else {}
        return {"norm_type": self.norm_type, "begin_norm_axis": 1} | flags


TWO_AXES = {"x": (40, 3, 8), "weight": (3, 8), "bias": (3, 8)}
LN, RMS, QUANT = "layer_norm", "rms_norm", " quant_scale quant_offset"
STATIC, DYNAMIC, SUM = {"quant": "static"}, {"quant": "dynamic_asymmetric"}, {"return_sum": True}
NORMED, MOMENTS = STATIC | {"return_normed": True}, {"return_mean": True, "return_variance": True}
PRECISION, ZOOM = "precision_mode", "zoom_scale_value"
ROWS = {
    "Cohere": Row(1, "", "x weight", LN, {}),
    "Ada": Row(1, "in_beta", "x scale shift", "ada_layer_norm", {}),
    "moments": Row(1, "in_beta out_mean out_variance", "x weight bias", LN, MOMENTS | {"begin_norm_axis": 1}),
    "LN static": Row(1, "in_beta out_res_quant", "x weight bias" + QUANT, LN, STATIC),
    "LN dynamic": Row(1, "in_beta out_res_quant is_dynamic_quant", "x weight bias", LN, DYNAMIC),
    "LN post": Row(1, "in_beta in_res", "x residual weight bias", LN, {}, ZOOM),
    "LN pre": Row(1, "in_beta in_res out_res", "x residual weight bias", LN, SUM, ZOOM),
    "LN post static": Row(1, "in_beta in_res out_res_quant", "x weight bias residual" + QUANT, LN, NORMED, ZOOM),
    "RMS": Row(2, "", "x weight", RMS, {}, f"gemma_mode {PRECISION}"),
    "RMS static": Row(2, "in_beta", "x weight bias" + QUANT, RMS, STATIC),
    "RMS dynamic": Row(2, "in_beta is_dynamic_quant", "x weight bias", RMS, DYNAMIC),
    "RMS post": Row(2, "in_beta in_res", "x input_bias residual weight", RMS, {}, PRECISION),
    "RMS pre": Row(2, "in_beta in_res out_res", "x input_bias residual weight", RMS, SUM, PRECISION),
    "RMS post static": Row(2, "in_res out_res", "x residual weight" + QUANT, RMS, NORMED),
    "RMS pre static": Row(2, "in_res out_res in_norm_bias", "x residual weight bias" + QUANT, RMS, STATIC | SUM),
    "forward": Row(3, "", "x weight", RMS, {"begin_norm_axis": -2, "return_rstd": True}),
    "backward": Row(4, "", "grad_out x rstd weight", "rms_norm_backward", {}),
    "gather": Row(5, "", "x residual indices weight", "gather_pre_rms_norm", {}),
}
