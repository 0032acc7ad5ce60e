"""A tiny random model of any class of transformers, and inputs for it, from the names in its configuration."""

import copy
import inspect
import re
from contextlib import suppress

import torch
import transformers
from transformers import PreTrainedConfig
from transformers.models.auto import modeling_auto

LENGTH, VOCABULARY, WIDTH, HEADS, WINDOW = 11, 128, 64, 2, 4
_MOST_PARAMETERS, _LARGEST_IMAGE = 20_000_000, 256

_DEPTHS = """num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers depth
    num_encoder_layers encoder_num_hidden_layers decoder_num_hidden_layers"""
_INNER = """intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim moe_intermediate_size intermediate_size_mlp
    shared_expert_intermediate_size shared_intermediate_size ffn_hidden_size expert_ffn_hidden_size d_inner dff mlp_dim
    dense_intermediate_size"""
_WIDTHS = """hidden_size d_model n_embd embed_dim dim emb_dim embedding_size word_embed_proj_dim out_hidden_size
    projection_dim encoder_hidden_size decoder_hidden_size cross_attention_hidden_size text_hidden_size
    attention_hidden_size lru_width"""
_HEADS = """num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads
    encoder_num_attention_heads decoder_num_attention_heads attention_heads num_key_value_heads num_kv_heads
    encoder_num_key_value_heads decoder_num_key_value_heads"""
_SHALLOW = {
    **dict.fromkeys(_DEPTHS.split(), 2),
    **dict.fromkeys(_INNER.split(), WIDTH),
    **dict.fromkeys(("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"), 4),
    **dict.fromkeys(("num_experts_per_tok", "num_experts_per_token", "moe_k", "moe_topk", "top_k_experts"), 2),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace", "attn_layer_offset", "n_shared_experts"), 1),
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input", "src_vocab_size", "decoder_vocab_size"), VOCABULARY),
    **dict.fromkeys(("sliding_window", "attention_chunk_size", "local_attention", "index_topk"), WINDOW),
    **dict.fromkeys(("mamba_chunk_size", "chunk_size", "mamba_d_state", "state_size", "ssm_state_size"), 8),
    **{"num_kv_shared_layers": 0, "entity_vocab_size": VOCABULARY, "index_kpool": 2},
}
_NARROW = {
    **dict.fromkeys(_WIDTHS.split(), WIDTH),
    **dict.fromkeys(_HEADS.split(), HEADS),
    **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "rotary_dim"), 16),
    **{"mamba_n_heads": 8, "mamba_d_head": 16, "n_groups": 1, "image_size": None},
}
_SHRINKINGS = (
    _SHALLOW | _NARROW | {"head_dim": WIDTH // HEADS, "d_kv": 8},
    _SHALLOW | _NARROW | dict.fromkeys(_WIDTHS.split(), 128 * HEADS) | {"head_dim": 128},  # as M-RoPE's sections need
    _SHALLOW | _NARROW,
    _SHALLOW | _NARROW | dict.fromkeys(_DEPTHS.split(), 1000),
    _SHALLOW,
    dict.fromkeys(_DEPTHS.split(), 2),
)
"""The most that each setting may be. They are tried in order, until the stock model runs."""
_REQUIRED = """head_dim num_key_value_heads num_experts_per_tok n_routed_experts n_shared_experts vocab_size
    moe_intermediate_size num_experts top_k_experts"""
"""Settings that some configurations leave at None, although their models need them."""
_DERIVED = ("ignore_keys_at_rope_validation", "per_layer_config")


def class_names():
    mappings = [mapping for name, mapping in vars(modeling_auto).items() if re.fullmatch("MODEL.*_MAPPING_NAMES", name)]
    found = (names for mapping in mappings for names in mapping.values())
    return sorted({name for names in found for name in ([names] if isinstance(names, str) else names)})


def build(name):
    """An `eager` model and inputs on which it runs, or the reason why none was found."""
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    reason = "too large"
    for sizes in _SHRINKINGS:
        try:
            model_class = getattr(transformers, name)
            if (model := _model(model_class, _shrunk(model_class.config_class(), sizes))) is not None:
                return model, _inputs_that_run(model)
        except Exception as error:  # every model has its own way to refuse a configuration
            reason = f"{type(error).__name__}: {error}"[:200]
    return reason


def _model(model_class, config):
    with torch.device("meta"):
        outline = model_class._from_config(copy.deepcopy(config), attn_implementation="eager")
    if sum(tensor.numel() for tensor in (*outline.parameters(), *outline.buffers())) > _MOST_PARAMETERS:
        return None
    torch.manual_seed(0)
    model = model_class._from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
    for module in model.modules():
        # At the default scale, attention is nearly uniform and hides errors in the scores; a norm's ones hide a weight.
        if isinstance(module, torch.nn.Linear):
            module.weight.data.normal_(std=module.in_features**-0.5)
        elif "Norm" in type(module).__name__ and isinstance(getattr(module, "weight", None), torch.Tensor):
            module.weight.data += 0.2 * torch.randn_like(module.weight)
    return model


def _shrunk(config, sizes):
    settings = {name: value for name, value in vars(config).items() if name[0] != "_" and name not in _DERIVED}
    depths = {value for name, value in settings.items() if name in _DEPTHS.split() and isinstance(value, int)}
    for name, value in settings.items():
        if isinstance(value, PreTrainedConfig):
            settings[name] = _shrunk(value, sizes)
        elif type(value) is int and sizes.get(name) is not None:
            settings[name] = min(value, sizes[name])
        elif value is None and name in _REQUIRED.split():
            settings[name] = sizes.get(name)
        elif isinstance(value, list) and len(value) > 2 and len(value) in depths and sizes["depth"] == 2:
            # One layer of each of the first two kinds.
            settings[name] = [value[0], next((kind for kind in value if kind != value[0]), value[0])]
        elif type(value) is int and "vocab_size" in sizes and name.endswith(("token_id", "token_index")):
            settings[name] = value if value < VOCABULARY // 2 else VOCABULARY // 2 + len(name) + value % 32
        elif name in ("pad_token_id", "decoder_start_token_id") and value is None:
            settings[name] = 0
    if type(settings.get("patch_size")) is int and type(settings.get("image_size")) is int and "image_size" in sizes:
        settings["image_size"] = min(settings["image_size"], 4 * settings["patch_size"])
    return type(config)(**settings)


def _inputs_that_run(model):
    for inputs in _candidates(model):
        try:
            with torch.no_grad():
                model(**inputs)
            return inputs
        except Exception as error:
            failure = error
    raise failure


def _candidates(model):
    parameters, config, inputs = inspect.signature(model.forward).parameters, model.config, {}
    torch.manual_seed(0)
    if "decoder_input_ids" in parameters and "Classification" not in type(model).__name__:
        inputs["decoder_input_ids"] = torch.randint(5, 30, (2, 7))
    if model.main_input_name == "input_values":
        yield from ({"input_values": torch.randn(shape), **inputs} for shape in ((2, 4000), (2, 1, 4000)))
    if model.main_input_name == "input_features":
        audio = getattr(config, "encoder_config", None) or config
        bins = _first(audio, "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", default=80)
        frames = 2 * _first(audio, "max_source_positions", default=48)
        shapes = (2, 96, bins), (2, bins, frames), (2, 96, 128)
        yield from ({"input_features": torch.randn(shape), **inputs} for shape in shapes)
    if "grid_thw" in parameters:
        patches, grid = packed_images(config)
        yield {next(iter(parameters)): patches, "grid_thw": grid}
    if "input_ids" in parameters:
        ids = torch.randint(5, 30, (2, 3, LENGTH) if "MultipleChoice" in type(model).__name__ else (2, LENGTH))
        if type(eos := getattr(config, "eos_token_id", None)) is int and "Classification" in type(model).__name__:
            ids[:, -4] = eos  # where some pool
        inputs["input_ids"] = ids
    if "pixel_values" in parameters and _image_size(config)[0] <= _LARGEST_IMAGE:
        yield {"pixel_values": images(config), **inputs}
    yield inputs  # a model that generates from text and images would want a placeholder token for each patch


def images(config):
    vision = getattr(config, "vision_config", None) or config
    size = [min(side, _LARGEST_IMAGE) for side in _image_size(config)]
    frames = [vision.num_frames] if hasattr(vision, "num_frames") else []
    return torch.randn(2, *frames, _first(vision, "num_channels", default=3), *size)


def packed_images(config):
    """The patches of two images of different sizes in one row, and their grids, as Qwen-VL's towers take them."""
    vision = getattr(config, "vision_config", None) or config
    width = 3 * _first(vision, "temporal_patch_size", default=1) * vision.patch_size**2
    return torch.randn(4 * 4 + 4 * 8, width), torch.tensor([[1, 4, 4], [1, 4, 8]])


def _image_size(config):
    size = _first(getattr(config, "vision_config", None) or config, "image_size", default=64)
    return [size, size] if isinstance(size, int) else list(size.values() if isinstance(size, dict) else size)


def _first(config, *names, default):
    for name in names:
        with suppress(AttributeError):
            if value := getattr(config, name):
                return value
    return default
