"""What programs do with a device. `attnkit run --device NAME -m pytest` runs this, since the set-up is for good."""

import copy
import cProfile
import importlib
import io
import json
import os
import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch_npu
import transformers
from torch import nn
from torch.testing import assert_close

import attnkit
from attnkit.compat._device.arguments import FACTORIES
from attnkit.runtime.torch_internals import is_watched

NAME = json.loads(os.environ["ATTNKIT_RUN"])["device"]
api = getattr(torch, NAME)
spellings = pytest.mark.parametrize("device", [NAME, f"{NAME}:1", torch.device(NAME, 0), torch.device(0), 0], ids=repr)


def moved(x):
    return getattr(x, NAME)()


@spellings
def test_tensors_and_modules_stay_on_the_cpu(device):
    x = torch.ones(2, device=device)
    tensors = [
        *(x, moved(x), getattr(x, NAME)(device, non_blocking=True), x.to(device), x.to(device=device)),
        *(x.new_ones(2, device=device), torch.ones_like(x, device=device), torch.tensor([1.0, 1], device=device)),
        *(x.pin_memory(), torch.ones(2, pin_memory=True), nn.LayerNorm(2, device=device).weight),
        *(moved(nn.LayerNorm(2)).weight, nn.LayerNorm(2).to(device).weight),
        ThreadPoolExecutor().submit(lambda: torch.ones(2, device=device)).result(),
    ]
    for tensor in tensors:
        assert (tensor.device.type, getattr(tensor, f"is_{NAME}"), tensor.tolist()) == ("cpu", True, [1, 1])
    assert x.to(device, torch.float16).dtype == x.to(torch.float16).dtype == torch.float16
    assert x.type(f"torch.{NAME}.HalfTensor").type() == x.type(api.HalfTensor).type() == "torch.HalfTensor"
    assert not getattr(x.to("meta"), f"is_{NAME}")
    assert moved(nn.LazyLinear(3).to(device))(x).shape == (3,)


@spellings
def test_a_move_between_host_and_device_copies(device):
    for move in (moved, lambda x: x.to(device), lambda x: x.to(device=device), partial(torch.as_tensor, device=device)):
        host = torch.zeros(2)
        there = move(host)
        fetched = [there.cpu(), there.to("cpu"), there[:].cpu()]
        there.add_(1).requires_grad_()
        assert not any(x.any() or x.requires_grad for x in (host, *fetched))
        move(host.requires_grad_()).sum().backward()
        assert host.grad.tolist() == [1, 1]
    for layer in (moved(nn.LayerNorm(2)), nn.LayerNorm(2).to(device), nn.LayerNorm(2, device=device)):
        best = layer.state_dict()["weight"].cpu()
        nn.init.zeros_(layer.weight)
        assert best.all()


def test_a_move_to_where_a_tensor_is_copies_nothing():
    host = torch.zeros(2)
    assert host.cpu() is host.to("cpu") is host
    for x in (moved(host), moved(host)[1:], torch.zeros(2, device=NAME), moved(nn.LayerNorm(2)).weight):
        assert moved(x) is x.to(NAME) is x.to(x.device) is x.to(host) is x
    torch.set_default_device(NAME)
    assert moved(x := torch.zeros(2)) is x
    torch.set_default_device(None)
    assert moved(host) is not host


def test_what_may_be_on_the_device_is_never_copied_to_it():
    """On a real device these moves return the tensor itself, and a write to a copy would be lost."""
    there, layer = moved(torch.zeros(2)), moved(nn.LayerNorm(2))
    with torch.device(NAME):
        in_context = torch.zeros(2)
    tensors = [
        there.half(),
        there + 1,
        torch.zeros_like(there),
        there.new_zeros(2),
        torch.zeros(2, device=there.device),
    ]
    tensors += [in_context, torch.zeros(2).to(there.device), torch.zeros(2).to(there), there.to(torch.float16)]
    for x in (*tensors, there.half(), copy.deepcopy(layer).weight, layer.half().weight):
        assert moved(x) is x.to(NAME) is x


def test_the_usual_inputs_of_a_test_are_copied():
    array = torch.zeros(2).numpy()
    for host in (torch.from_numpy(array), torch.zeros(2).to(torch.float16), moved(torch.zeros(2)).cpu()):
        moved(host).add_(1)
        assert not host.any()
    fetch = torch.compile(lambda array: torch.from_numpy(array) + 1, backend="eager", fullgraph=True)
    assert fetch(array).tolist() == [1, 1]


def test_tensors_without_plain_memory_move():
    x = torch.eye(2)
    assert_close(moved(x.to_sparse()).cpu().to_dense(), x)
    assert_close(torch.vmap(lambda row: moved(row).cpu())(x), x)
    assert_close(torch.func.grad(lambda x: x.to(NAME).cpu().trace())(x), x)


def test_what_is_absent_says_so():
    with pytest.raises(AttributeError, match=r"attnkit's drop-in .* 'npu_grouped_matmul'"):
        torch_npu.npu_grouped_matmul  # noqa: B018
    with pytest.raises(AttributeError, match="'utils'$" if NAME == "npu" else "--device npu"):
        torch.npu.utils  # noqa: B018
    assert NAME != "npu" or torch_npu.npu.get_soc_version() == 220


def test_no_factory_is_forgotten():
    schemas = (schema for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("aten::"))
    names = {
        schema.name[6:]
        for schema in schemas
        if any(each.name == "device" and each.kwarg_only for each in schema.arguments)
    }
    public = {name for name in names if name[0] != "_" and (hasattr(torch, name) or hasattr(torch.Tensor, name))}
    assert public - set(" ".join(FACTORIES.values()).split()) <= {"to", "Generator", "empty_quantized"}


def test_default_devices_and_the_fast_path():
    with torch.device(NAME):
        assert torch.ones(1).is_cpu
    with torch.device("meta"):
        assert torch.ones(1).is_meta
    torch.set_default_device(NAME)
    assert torch.ones(1).is_cpu
    assert not is_watched()
    torch.set_default_device(None)
    assert attnkit.backends.checks_contents(torch.ones(1))
    with torch.autocast(NAME, torch.bfloat16):  # which widens norms on a real GPU alone
        assert attnkit.nn.RMSNorm(16)(torch.ones(2, 16)).dtype == torch.float32


@pytest.mark.filterwarnings("error")
def test_random_numbers():
    api.manual_seed_all(3)
    state, first = api.get_rng_state(), torch.rand(4, device=NAME)
    generator = torch.Generator(device=NAME).manual_seed(3)
    assert isinstance(generator, torch.Generator)
    assert_close(torch.rand(4, device=NAME, generator=generator), first)
    api.random.set_rng_state_all([state])
    assert_close(torch.rand(4, device=NAME), first)
    torch.manual_seed(3)
    with torch.random.fork_rng():
        assert_close(torch.rand(4, device=NAME), first)


def test_files(tmp_path):
    from safetensors.torch import load_file, save_file

    torch.save(x := torch.rand(3), file := io.BytesIO())
    for location in (NAME, torch.device(NAME, 0), {"cpu": f"{NAME}:0"}):
        assert_close(torch.load(io.BytesIO(file.getvalue()), map_location=location), x)
    assert_close(torch.load(io.BytesIO(file.getvalue()), map_location=lambda storage, _: moved(storage)), x)
    save_file({"x": x}, tmp_path / "x")
    assert_close(load_file(tmp_path / "x", device=f"{NAME}:0")["x"], x)
    assert pickle.loads(pickle.dumps(torch.zeros)) is torch.zeros


def test_streams_events_and_memory():
    assert (api.is_available(), api.device_count(), api.current_device()) == (True, 1, 0)
    start, end, stream = api.Event(enable_timing=True), api.Event(enable_timing=True), api.Stream()
    with pytest.raises(RuntimeError, match="must be recorded"):
        start.elapsed_time(end)
    with api.device(0), api.stream(stream), stream:
        start.record()
        time.sleep(0.01)
        api.current_stream().wait_event(stream.record_event(end))
    api.synchronize()
    torch.Stream().wait_stream(stream)
    assert isinstance(stream, torch.Stream)
    assert start.elapsed_time(end) >= 9
    assert api.max_memory_allocated() <= api.mem_get_info()[0] <= api.get_device_properties(0).total_memory
    if NAME == "cuda":
        api.memory.reset_peak_memory_stats()
        assert api.streams.Stream().query()


def test_a_graph_replays_on_new_contents():
    x, steps, gamma = torch.zeros(2, 16), torch.zeros(()), torch.rand(16)
    graph = getattr(api, f"{NAME.upper()}Graph")()
    with api.graph(graph):
        steps += 1
        y = torch_npu.npu_rms_norm(x + 1, gamma)[0].t().mul_(steps).unsqueeze_(0)
    for step in (1, 2):
        x.normal_()
        graph.replay()
        assert_close(y[0], step * nn.functional.rms_norm(x + 1, (16,), gamma, 1e-6).t())


@pytest.mark.filterwarnings("ignore:.*(deprecated|pin_memory)")
def test_training_under_autocast():
    model, scaler = moved(nn.Linear(4, 1)), api.amp.GradScaler(init_scale=4.0)
    optimiser, before = torch.optim.AdamW(model.parameters()), model.weight.clone()
    for x in torch.utils.data.DataLoader(torch.rand(4, 4), batch_size=2, pin_memory=True):
        with api.amp.autocast():
            assert torch.is_autocast_enabled(NAME)
            loss = torch.utils.checkpoint.checkpoint(model, moved(x), use_reentrant=False).sum()
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
    assert (loss.dtype, scaler.get_scale(), torch.is_autocast_enabled(NAME)) == (torch.float16, 4, False)
    assert not torch.equal(model.weight, before)
    with torch.autocast(device_type=NAME, dtype=torch.bfloat16):
        assert model(x).dtype == torch.get_autocast_dtype(NAME) == torch.bfloat16
        assert NAME != "cuda" or torch.get_autocast_gpu_dtype() == torch.bfloat16


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("custom_fwd", [api.amp.custom_fwd, partial(torch.amp.custom_fwd, device_type=NAME)])
def test_a_custom_function_casts_its_inputs(custom_fwd):
    class Square(torch.autograd.Function):
        @staticmethod
        @custom_fwd(cast_inputs=torch.float32)
        def forward(ctx, x):
            return x * x

    with torch.autocast(NAME):
        assert Square.apply(torch.tensor(1000, dtype=torch.float16)).item() == 1e6


def test_distributed(tmp_path):
    backend, device = {"npu": "hccl", "cuda": "nccl"}[NAME], torch.device(NAME, 0)
    torch.distributed.init_process_group(backend, (tmp_path / "store").as_uri(), rank=0, world_size=1, device_id=device)
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1).to(device), [0], 0)
    model(torch.ones(2)).backward()
    torch.distributed.barrier(device_ids=[0])
    torch.distributed.destroy_process_group()
    assert model.module.weight.grad.tolist() == [[1, 1]]


def test_accelerate_finds_the_device():
    accelerator = pytest.importorskip("accelerate").Accelerator(mixed_precision="fp16")
    assert (accelerator.device.type, accelerator.native_amp) == (NAME, True)
    assert accelerator.prepare(nn.Linear(2, 1))(torch.ones(2, device=accelerator.device)).is_cpu
    assert torch.accelerator.current_accelerator(check_available=True) is None


def _scripted(x):
    return x.to(torch.float64) + torch.ones(2, device=x.device)


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_compilers():
    def function(x):
        assert x.is_cuda if NAME == "cuda" else x.is_npu
        api.synchronize()
        return (
            moved(x).to(NAME) + torch.ones(2, device=NAME) + x.new_ones(2, device=NAME) + torch.tensor(1, device=NAME)
        ).cpu()

    assert torch.compile(function, backend="aot_eager", fullgraph=True)(torch.ones(2)).tolist() == [4, 4]
    assert importlib.import_module("torch._inductor.codecache").CacheBase.get_system()["hash"]
    if hasattr(torch.jit, "script"):
        torch.jit.save(torch.jit.script(_scripted), file := io.BytesIO())
        assert torch.jit.load(io.BytesIO(file.getvalue()), NAME)(torch.ones(2)).tolist() == [2, 2]


@pytest.mark.parametrize("implementation", ["flash_attention_2", "patch"])
def test_transformers_matches_eager_with_a_window_and_softcap(implementation):
    assert getattr(transformers.utils, f"is_torch_{NAME}_available")()
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16, "vocab_size": 32}
    config = transformers.Gemma2Config(**sizes, sliding_window=3, attn_logit_softcapping=0.5, initializer_range=0.5)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").to(NAME).eval()
    tokens, masks = torch.randint(32, (2, 9), device=NAME), [None, torch.arange(9) >= torch.tensor([[0], [2]])]
    with torch.no_grad():
        wanted = [model(tokens, mask)[0][:, 2:] for mask in masks]
        attnkit.patch(model) if implementation == "patch" else model.set_attn_implementation(implementation)
        assert_close([model(tokens, mask)[0][:, 2:] for mask in masks], wanted, atol=1e-4, rtol=1e-4)


def test_transformers_fetches_no_kernels_for_the_device():
    from transformers.integrations.hub_kernels import get_device_type

    assert get_device_type(torch.device(NAME, 0)) == "cpu"


def test_patched_layers_stay_fused():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16, "vocab_size": 32}
    attnkit.patch(model := moved(transformers.LlamaModel(transformers.LlamaConfig(**sizes))).eval())
    with torch.no_grad(), cProfile.Profile() as profile:
        model(torch.ones(1, 1, dtype=torch.long, device=NAME))
    called = {getattr(entry.code, "co_name", None) for entry in profile.getstats()}
    assert "forward" in called
    assert "rotate_half" not in called


def test_transformers_keeps_an_additive_mask():
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    (q, k, v), bias = torch.randn(3, 1, 2, 4, 8), torch.randn(1, 1, 4, 4)
    out, _ = sdpa_attention_forward(nn.Module(), q, k, v, bias)
    assert_close(out.transpose(1, 2), (q @ k.mT / 8**0.5 + bias).softmax(-1) @ v)


def test_transfer_to_npu():
    import torch_npu.npu
    from torch_npu.contrib import transfer_to_npu  # noqa: F401

    assert torch_npu.npu is torch.npu
    assert torch.npu.is_available() == (NAME == "npu")
    assert torch.__version__.startswith(torch_npu.__version__)
    assert torch.cuda.is_available()
    assert torch.ones(1, device="cuda").cuda().is_cuda
