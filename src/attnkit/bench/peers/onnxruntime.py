"""The adapter for ONNX Runtime's attention nodes. They lack bfloat16, so inputs become float32 outside the timing."""

from functools import lru_cache, partial

import onnx
import onnxruntime
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from attnkit.bench.workloads import Forms, TimedCall
from attnkit.bench.workloads.attention import AttentionInputs, AttentionWorkload
from attnkit.samples import heads_first, int32

_DOMAIN = "com.microsoft"


def attention(work: AttentionWorkload) -> Forms:
    if work.latent_size:
        return {}
    if work.decode or work.causal:  # it continues a sequence by several tokens only if that is alone
        return {} if work.new_tokens and work.batch > 1 else {"GroupQueryAttention, float32": partial(_grouped, work)}
    return {} if work.ragged else {"MultiHeadAttention, float32": partial(_multi_head, work)}


def _multi_head(work: AttentionWorkload, inputs: AttentionInputs) -> TimedCall:
    q, k, v = (work.batched(tokens).flatten(2).float() for tokens in inputs)
    out = torch.empty_like(q)
    return _node("MultiHeadAttention", {"q": q, "k": k, "v": v}, {"out": out}, num_heads=work.heads)


def _grouped(work: AttentionWorkload, inputs: AttentionInputs) -> TimedCall:
    """Run GroupQueryAttention, which appends the new keys to its cache. Past and present share it, to save a copy."""
    q, k, v = (tokens.float() for tokens in inputs)
    added = {"q": q, "k": k[work.new_keys], "v": v[work.new_keys]}
    new = {name: pad_sequence(x.flatten(1).split(work.queries), batch_first=True) for name, x in added.items()}
    k_cache, v_cache = (heads_first(pad_sequence(x.split(work.keys), batch_first=True)) for x in (k, v))
    lengths = {"last": int32(work.keys) - 1, "longest": int32([max(work.keys)])}
    call = _node(
        "GroupQueryAttention",
        {**new, "past_k": k_cache, "past_v": v_cache, **lengths},
        {"out": torch.empty_like(new["q"]), "present_k": k_cache, "present_v": v_cache},
        num_heads=work.heads,
        kv_num_heads=work.kv_heads,
        local_window_size=work.window or -1,
    )
    return TimedCall(
        call.run, lambda ran: torch.cat([r[:n] for r, n in zip(call.result(ran), work.queries, strict=True)])
    )


def _node(kind: str, inputs: dict[str, Tensor], outputs: dict[str, Tensor], **attributes: int) -> TimedCall:
    """Return a call that runs one node on the tensors' own memory."""
    make = onnx.helper

    def declared(tensors: dict[str, Tensor]) -> list[onnx.ValueInfoProto]:
        types = {name: make.np_dtype_to_tensor_dtype(tensor.numpy().dtype) for name, tensor in tensors.items()}
        return [make.make_tensor_value_info(name, element, None) for name, element in types.items()]

    node = make.make_node(kind, list(inputs), list(outputs), domain=_DOMAIN, **attributes)
    graph = make.make_graph([node], kind, declared(inputs), declared(outputs))
    opsets = [make.make_opsetid("", 21), make.make_opsetid(_DOMAIN, 1)]
    session = _session(make.make_model(graph, ir_version=10, opset_imports=opsets).SerializeToString())
    binding = session.io_binding()
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(t.numpy()) for name, t in (inputs | outputs).items()}
    for name, value in values.items():
        (binding.bind_ortvalue_input if name in inputs else binding.bind_ortvalue_output)(name, value)
    # `values` keeps the memory alive.
    return TimedCall(partial(session.run_with_iobinding, binding), lambda _: torch.from_numpy(values["out"].numpy()))


@lru_cache(maxsize=1)  # each session has a thread pool, so rotated inputs must share one
def _session(model: bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
