"""Running transformers models on attnkit.

`patch(model)` does all that attnkit can. Importing this package is enough for `attn_implementation="attnkit"`, which
changes the attention alone.

Example:
    model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    attnkit.compat.transformers.patch(model)
"""

from transformers import AttentionInterface, AttentionMaskInterface

from attnkit.compat.transformers.attention import attend
from attnkit.compat.transformers.mask import build_mask
from attnkit.compat.transformers.patching import patch, unpatch
from attnkit.compat.transformers.report import Report

__all__ = ["Report", "patch", "unpatch"]

AttentionInterface.register("attnkit", attend)
AttentionMaskInterface.register("attnkit", build_mask)  # without it, padding would never reach `attend`

del AttentionInterface, AttentionMaskInterface, attend, build_mask
