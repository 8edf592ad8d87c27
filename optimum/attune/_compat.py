"""Every private name of torch and transformers."""

import inspect
from typing import Any

import torch
from torch.nn.modules import module as torch_module
from torch.overrides import _get_current_function_mode_stack as function_modes  # noqa: F401

function_mode_count = torch._C._len_torch_function_stack
dispatch_mode_count = torch._C._len_torch_dispatch_stack
graph_task_id = torch._C._current_graph_task_id
tracing_state = torch._C._get_tracing_state
any_autocast_enabled = torch._C._is_any_autocast_enabled

# Attributes of a module.
HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
COMPILED_CALL = "_compiled_call_impl"
DATA_PARALLEL_COPY = "_replicate_for_data_parallel"
HOOKED_FORWARD = "_old_forward"  # accelerate's
FORWARD_BEFORE_AUTOCAST = "_original_forward"  # accelerate's
CHECKPOINT = "_gradient_checkpointing_func"
OWN_LOSS = "_loss_function"
GENERATION_MODE_ARGUMENTS = "_extract_generation_mode_kwargs"
IMPLEMENTATION = "_attn_implementation_internal"  # of a config; the public name also sets those of its sub-configs


def global_hooks() -> list[dict[int, Any]]:
    return [getattr(torch_module, f"_global{name}") for name in HOOKS]


def has_global_hooks() -> bool:
    return any(global_hooks())


def is_torchs_linear(function: object) -> bool:
    return function is torch._C._nn.linear


def after_backward(callback: Any) -> None:
    """From inside a backward pass, have it call this when it ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def unbacked_size(least: int) -> Any:
    """For a fake kernel. `new_dynamic_size` would break the graph unless fullgraph is set."""
    from torch._library.fake_impl import allocate_size

    return allocate_size(torch.library.get_ctx()._shape_env, min_val=least)


def active_ddp() -> Any:
    """The DistributedDataParallel whose forward pass is under way, or None."""
    return torch.nn.parallel.DistributedDataParallel._active_ddp_module


DDP_SYNC_POINTS = ("_check_sync_bufs_pre_fwd",)  # Asked before each forward pass, and by a rank that has joined.


def ddp_wants_sync(ddp: Any) -> bool:
    return ddp.require_forward_param_sync and ddp_broadcasts(ddp)


def ddp_relist_buffers(ddp: Any) -> None:
    ddp._assign_modules_buffers()


def implementation_of(config: Any) -> str | None:
    return config._attn_implementation


def default_implementation(model: Any) -> str:
    return "sdpa" if model._supports_sdpa else "eager"


def collected_outputs() -> Any:
    """The names of the outputs that transformers' hooks are collecting in this call, or None."""
    return _active_collector.global_var if torch.compiler.is_compiling() else _active_collector.get()


from transformers.utils.output_capturing import _active_collector  # noqa: E402


def checkpoints_in_forward(layer_class: type) -> bool:
    """Earlier versions of transformers checkpoint a layer in `__call__`, and so around any `forward`."""
    return layer_class.__call__ is torch.nn.Module.__call__


def stock_splits_encoders() -> bool:
    from transformers.masking_utils import create_bidirectional_mask

    return "position_ids" in inspect.signature(create_bidirectional_mask).parameters


no_dispatch_modes = torch._C._DisableTorchDispatch


def version_of(tensor: torch.Tensor) -> int:
    return tensor._version


def ddp_broadcasts(ddp: Any) -> bool:
    return ddp.forward_sync_buffers if "forward_sync_buffers" in vars(ddp) else ddp.broadcast_buffers


def is_compiled_wrapper(module: object) -> bool:
    return isinstance(module, torch._dynamo.OptimizedModule)
