"""Importing this package lets transformers models run with `attn_implementation="attnkit"`.

Example:
    import attnkit.compat.transformers

    model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", attn_implementation="attnkit")
"""

from transformers import AttentionInterface, AttentionMaskInterface

from attnkit.compat.transformers.attention import attend
from attnkit.compat.transformers.mask import build_mask

__all__: list[str] = []

AttentionInterface.register("attnkit", attend)
AttentionMaskInterface.register("attnkit", build_mask)  # without it, padding would never reach `attend`

del AttentionInterface, AttentionMaskInterface, attend, build_mask
