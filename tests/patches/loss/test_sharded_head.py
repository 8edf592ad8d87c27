"""`fuse_loss=True` under FSDP2, in a group of one process. The examples' tests shard over two."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, distribute_tensor

from tests.patches.tiny import relative_error

from .test_models import labelled, pair, verdict

pytestmark = pytest.mark.usefixtures("_small_chunks")
UNITS = {
    "the root holds the head": lambda model: [],
    "the head alone": lambda model: [model.lm_head],
    "with the norm, as accelerate groups them": lambda model: [model.model.norm, model.lm_head],
    "with the norm and the embedding": lambda model: [model.model.norm, model.model.embed_tokens, model.lm_head],
}


@pytest.fixture
def mesh(device, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield DeviceMesh(device.type, [[0]], mesh_dim_names=("data", "tensor"))
    dist.destroy_process_group()


def shard(model, unit, mesh, **options):
    for part in (*model.model.layers, *([unit] if unit else [])):
        fully_shard(part, mesh=mesh, **options)
    fully_shard(model, mesh=mesh)


def whole_gradient(model):
    return torch.cat([getattr(it.grad, "_local_tensor", it.grad).flatten() for it in model.parameters()])


@pytest.mark.parametrize(
    ("family", "unit"), [*(("llama", unit) for unit in list(UNITS)[:3]), ("gemma2", "with the norm and the embedding")]
)
def test_two_accumulated_passes_match_stock(device, mesh, family, unit):
    stock, fused = pair(device, family)
    shard(fused, UNITS[unit](fused), mesh["data"])
    for padding in ("left", None):
        ours, theirs = (model(**labelled(stock, padding)) for model in (fused, stock))
        assert ours.logits is None
        assert relative_error(ours.loss, theirs.loss) < 1e-5
        (ours.loss + theirs.loss).backward()
    assert relative_error(whole_gradient(fused), whole_gradient(stock)) < 1e-4
    assert "forward" not in vars(fused.lm_head)


def test_the_loss_is_not_rounded_to_the_dtype_of_the_logits(device, mesh):
    stock, fused = pair(device)
    fully_shard(fused.lm_head, mesh=mesh["data"], mp_policy=MixedPrecisionPolicy(output_dtype=torch.bfloat16))
    shard(fused, [], mesh["data"])
    assert verdict(fused).applied
    ours, theirs = (model(**labelled(stock)).loss for model in (fused, stock))
    (ours + theirs).backward()
    assert relative_error(ours, theirs) < 1e-5
    assert relative_error(whole_gradient(fused), whole_gradient(stock)) < 1e-4


def test_a_sharded_head_with_a_hook_is_left_stock(device, mesh):
    stock, fused = pair(device)
    shard(fused, [fused.lm_head], mesh["data"])
    for model in (stock, fused):
        model.lm_head.register_forward_hook(lambda module, inputs, logits: 2 * logits)
    assert relative_error(fused(**labelled(stock)).logits[0], stock(**labelled(stock)).logits[0]) < 1e-4


def test_a_head_that_stays_distributed_when_gathered_is_left_stock(device, mesh):
    _, fused = pair(device)
    head = fused.lm_head
    head.weight = torch.nn.Parameter(distribute_tensor(head.weight.detach(), mesh["tensor"], [Replicate()]))
    fully_shard(head, mesh=mesh["data"])
    assert not verdict(fused).applied
