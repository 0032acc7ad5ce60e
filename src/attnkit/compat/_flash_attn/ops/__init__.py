from attnkit.compat._flash_attn.ops.layer_norm import dropout_add_norm
from attnkit.runtime.pickles import keep_loadable

__all__: list[str] = []

keep_loadable({f"{__name__}._fused_norm.dropout_add_norm": dropout_add_norm})
