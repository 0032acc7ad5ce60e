"""Running a layer's many small operators in a few launches, where its code is known to do the same."""

from typing import Any

from torch.nn import Module
from transformers.modeling_layers import GradientCheckpointingLayer

from attnkit.compat.modules.mixins import Mixin, mix_in
from attnkit.compat.modules.report import Report
from attnkit.compat.transformers import bindings
from attnkit.compat.transformers.families import NAME
from attnkit.compat.transformers.fusions import attention, layers, mlp
from attnkit.compat.transformers.fusions.module import Fused
from attnkit.compat.transformers.fusions.recognition import code_of, has_code_of

ORIGINALS: dict[str, tuple[int, type[Fused]]] = {
    "llama.LlamaMLP": (0xA1EA7A0F, mlp.LlamaMlp),
    "phi.PhiMLP": (0x3BE5D511, mlp.Mlp),
    "phi3.Phi3MLP": (0x2FB97A07, mlp.Phi3Mlp),
    "gpt2.GPT2MLP": (0x8BAB2E02, mlp.Gpt2Mlp),
    "distilbert.FFN": (0x82380E98, mlp.DistilBertMlp),
    "bert.BertIntermediate": (0xC1749733, mlp.BertIntermediate),
    "bert.BertOutput": (0xCCE7F187, mlp.BertOutput),
    "llama.LlamaAttention": (0x6970488B, attention.LlamaAttention),
    "qwen2.Qwen2Attention": (0x683530F4, attention.Qwen2Attention),
    "qwen3.Qwen3Attention": (0x072B94F1, attention.Qwen3Attention),
    "mistral.MistralAttention": (0xE46461D4, attention.MistralAttention),
    "gemma2.Gemma2Attention": (0x5B22D6BF, attention.Gemma2Attention),
    "gemma3.Gemma3Attention": (0x072B94F1, attention.Gemma3Attention),
    "phi.PhiAttention": (0xA68113CC, attention.PhiAttention),
    "phi3.Phi3Attention": (0x2587B927, attention.Phi3Attention),
    "gpt2.GPT2Attention": (0x01D3FBA7, attention.Gpt2Attention),
    "bert.BertSelfAttention": (0x53AB294A, attention.BertAttention),
    "distilbert.DistilBertSelfAttention": (0x0563F38B, attention.DistilBertAttention),
    "mpnet.MPNetSelfAttention": (0x1488B4F3, attention.MpnetAttention),
    "vit.ViTAttention": (0x116F8185, attention.Attention),
    "whisper.WhisperAttention": (0x5D83B241, attention.WhisperAttention),
    "llama.LlamaDecoderLayer": (0x555598AB, layers.Layer),
    "mixtral.MixtralDecoderLayer": (0xE49D42C4, layers.Layer),
    "gemma2.Gemma2DecoderLayer": (0xB031295C, layers.Gemma2Layer),
    "phi.PhiDecoderLayer": (0x4314BA46, layers.PhiLayer),
    "phi3.Phi3DecoderLayer": (0x461B3FC6, layers.Phi3Layer),
    "gpt2.GPT2Block": (0xB6C648B7, layers.Gpt2Layer),
    "distilbert.TransformerBlock": (0xD456AAAF, layers.DistilBertLayer),
    "vit.ViTLayer": (0x827C38EB, layers.VitLayer),
    "whisper.WhisperEncoderLayer": (0x6CE94E81, layers.WhisperEncoderLayer),
    "whisper.WhisperDecoderLayer": (0x66894DBE, layers.WhisperDecoderLayer),
}
"""transformers' classes, each with the `checksum` of the code that its mixin was written for, and that mixin."""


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
    report.swapped.update(f"{each._part}: {type(each).__name__}" for each in model.modules() if isinstance(each, Fused))


def _pin(mixed: Any, stock: type) -> None:
    """Remember the code. Methods are looked up on the mixed class, where a program may also replace them."""
    code = code_of(stock)
    mixed._stock_code = code._replace(owners=tuple(mixed if owner is stock else owner for owner in code.owners))


def _has_no_fusion(layer: Module) -> bool:
    return not any(isinstance(part, Fused) for part in layer.modules())


def _mixin_for(stock: type) -> type[Fused] | None:
    return next((mixin for path, (checksum, mixin) in ORIGINALS.items() if has_code_of(stock, path, checksum)), None)


def _can_serve(mixin: type[Fused], module: Any) -> bool:
    if any(hasattr(module, name) for name in dir(mixin) if not name.startswith("__")):
        return False
    if issubclass(mixin, attention.Attention):
        return module.config._attn_implementation == NAME
    return not issubclass(mixin, layers.Layer) or isinstance(
        getattr(module, mixin._attends, None), mixin._attention_kind
    )
