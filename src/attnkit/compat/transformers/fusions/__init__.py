"""Running a layer's many small operators in a few launches, where its code is known to do the same."""

from typing import Any

from torch.nn import Module
from transformers.modeling_layers import GradientCheckpointingLayer

from attnkit.compat.modules.mixins import Mixin, mix_in
from attnkit.compat.modules.report import Report
from attnkit.compat.transformers import bindings
from attnkit.compat.transformers.families import NAME
from attnkit.compat.transformers.fusions import attention, indexer, layers, mlp
from attnkit.compat.transformers.fusions.module import Fused
from attnkit.compat.transformers.fusions.recognition import code_of, find_original

ORIGINALS: dict[str, tuple[int, int, type[Fused]]] = {
    "llama.LlamaMLP": (0xA1EA7A0F, 0x2F9A5B99, mlp.LlamaMlp),
    "phi.PhiMLP": (0x3BE5D511, 0x9B5AD098, mlp.Mlp),
    "phi3.Phi3MLP": (0x2FB97A07, 0x8A6E34C2, mlp.Phi3Mlp),
    "gpt2.GPT2MLP": (0x8BAB2E02, 0xD5879F55, mlp.Gpt2Mlp),
    "distilbert.FFN": (0x82380E98, 0x2BC5FE2D, mlp.DistilBertMlp),
    "bert.BertIntermediate": (0xC1749733, 0xC5D62301, mlp.BertIntermediate),
    "bert.BertOutput": (0xCCE7F187, 0x0FE409C2, mlp.BertOutput),
    "llama.LlamaAttention": (0x6970488B, 0x068AABD5, attention.LlamaAttention),
    "qwen2.Qwen2Attention": (0x683530F4, 0x1C03F36B, attention.Qwen2Attention),
    "qwen3.Qwen3Attention": (0x072B94F1, 0xD31D5EE6, attention.Qwen3Attention),
    "mistral.MistralAttention": (0xE46461D4, 0xF10AAF39, attention.MistralAttention),
    "gemma2.Gemma2Attention": (0x5B22D6BF, 0xBAE1CE46, attention.Gemma2Attention),
    "gemma3.Gemma3Attention": (0x072B94F1, 0xD0F476BC, attention.Gemma3Attention),
    "phi.PhiAttention": (0xA68113CC, 0x4C2D0666, attention.PhiAttention),
    "phi3.Phi3Attention": (0x2587B927, 0x5203B7D9, attention.Phi3Attention),
    "gpt2.GPT2Attention": (0x01D3FBA7, 0x8DEDD103, attention.Gpt2Attention),
    "bert.BertSelfAttention": (0x53AB294A, 0x9416F8A2, attention.BertAttention),
    "distilbert.DistilBertSelfAttention": (0x0563F38B, 0x029F578B, attention.DistilBertAttention),
    "mpnet.MPNetSelfAttention": (0x1488B4F3, 0x69E67673, attention.MpnetAttention),
    "vit.ViTAttention": (0x116F8185, 0xEAC500DC, attention.Attention),
    "whisper.WhisperAttention": (0x5D83B241, 0xE726C24A, attention.WhisperAttention),
    "deepseek_v32.DeepseekV32Indexer": (0x5959BD2C, 0x60F72C06, indexer.DeepseekIndexer),
    "glm_moe_dsa.GlmMoeDsaIndexer": (0x2F14E3B2, 0x3FBC9851, indexer.GlmIndexer),
    "hy_v4.HYV4Indexer": (0x5FC92991, 0xBE82B10F, indexer.HyIndexer),
    "mistral_large4.MistralLarge4TextIndexer": (0xAB15A5DC, 0x3E0CEC88, indexer.MistralIndexer),
    "glm5_next.Glm5NextTextIndexer": (0x15DD4C3F, 0x3D3AC0B5, indexer.Glm5Indexer),
    "qwen4.Qwen4TextQSAIndexer": (0xCD945963, 0x79E32225, indexer.Qwen4Indexer),
    "deepseek_v4.DeepseekV4Indexer": (0x6C436AB2, 0x9F04BDBD, indexer.DeepseekV4Indexer),
    "llama.LlamaDecoderLayer": (0x555598AB, 0x0A27AAC1, layers.Layer),
    "mixtral.MixtralDecoderLayer": (0xE49D42C4, 0x028316B7, layers.Layer),
    "gemma2.Gemma2DecoderLayer": (0xB031295C, 0x71C19C27, layers.Gemma2Layer),
    "phi.PhiDecoderLayer": (0x4314BA46, 0xA13AB161, layers.PhiLayer),
    "phi3.Phi3DecoderLayer": (0x461B3FC6, 0xB9EC4716, layers.Phi3Layer),
    "gpt2.GPT2Block": (0xB6C648B7, 0x7893A0BA, layers.Gpt2Layer),
    "distilbert.TransformerBlock": (0xD456AAAF, 0xA21A5F77, layers.DistilBertLayer),
    "vit.ViTLayer": (0x827C38EB, 0xF5680372, layers.VitLayer),
    "whisper.WhisperEncoderLayer": (0x6CE94E81, 0xBBDA143B, layers.WhisperEncoderLayer),
    "whisper.WhisperDecoderLayer": (0x66894DBE, 0x84BC7B3C, layers.WhisperDecoderLayer),
}
"""transformers' classes, each with the two checksums of the code that its mixin was written for, and that mixin."""


def fuse(model: Module, report: Report) -> None:
    """Give a mixin to each of the model's modules that has the code of an original."""
    bindings.forget()  # or weights that have just been quantised would not be freed
    mixins: dict[type, type[Fused] | None] = {}
    for module in reversed(list(model.modules())):  # so a layer comes after its attention
        if not isinstance(module, Mixin) and next(module.children(), None) is not None:
            if (stock := type(module)) not in mixins:
                mixins[stock] = _mixin_for(stock)
            if (mixin := mixins[stock]) and _can_serve(mixin, module):
                mix_in(module, mixin)
                _pin(type(module), stock)
        if isinstance(module, GradientCheckpointingLayer) and _has_no_fusion(module):
            report.left[f"fusion: {type(module).__name__} (none is written for its code)"] += 1
        if isinstance(part := module._modules.get("indexer"), Module) and not isinstance(part, indexer.Indexer):
            report.left[f"indexer: {type(part).__name__} (its code is not known to be the lightning indexer)"] += 1
    report.swapped.update(f"{each._part}: {type(each).__name__}" for each in model.modules() if isinstance(each, Fused))


def _pin(mixed: Any, stock: type) -> None:
    """Remember the code. Methods are looked up on the mixed class, where a program may also replace them."""
    code = code_of(stock)
    mixed._stock_code = code._replace(owners=tuple(mixed if owner is stock else owner for owner in code.owners))


def _has_no_fusion(layer: Module) -> bool:
    return not any(isinstance(part, Fused) for part in layer.modules())


def _mixin_for(stock: type) -> type[Fused] | None:
    path = find_original(stock, ORIGINALS)
    return ORIGINALS[path][-1] if path else None


def _can_serve(mixin: type[Fused], module: Any) -> bool:
    if any(hasattr(module, name) for name in dir(mixin) if not name.startswith("__")):
        return False
    if issubclass(mixin, attention.Attention):
        return module.config._attn_implementation == NAME
    if issubclass(mixin, layers.Layer):
        return isinstance(getattr(module, mixin._attends, None), mixin._attention_kind)
    return True
