"""Every private name of torch and transformers that the package uses.

A release that lacks one fails where it is used, not on import. A name here is the library's own object, so it costs no
Python frame and torch.compile knows it.
"""

import functools
import importlib
import inspect
import operator
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module
from transformers import masking_utils
from transformers.utils import output_capturing


def _resolve(path: str) -> Any:
    package, *names = path.split(".")
    return functools.reduce(getattr, names, importlib.import_module(package))


class _Missing:
    """Stands for a function or a class that was not there on import."""

    def __init__(self, path: str) -> None:
        self.path = path

    def _found(self) -> Any:
        try:
            return _resolve(self.path)
        except AttributeError:
            package = self.path.partition(".")[0]
            version = importlib.import_module(package).__version__
            raise RuntimeError(f"optimum-attune needs {self.path} here, and {package} {version} lacks it") from None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._found()(*args, **kwargs)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self._found())


def _private(path: str) -> Any:
    try:
        return _resolve(path)
    except AttributeError:
        return _Missing(path)


# Modes and tracers
DisableAutocast = _private("torch._C._DisableAutocast")
DisableTorchDispatch = _private("torch._C._DisableTorchDispatch")
FakeTensor = _private("torch._subclasses.FakeTensor")
are_functorch_transforms_active = _private("torch._C._are_functorch_transforms_active")
get_deterministic_algorithms = _private("torch._C._get_deterministic_algorithms")
get_tracing_state = _private("torch._C._get_tracing_state")
is_any_autocast_enabled = _private("torch._C._is_any_autocast_enabled")
len_torch_dispatch_stack = _private("torch._C._len_torch_dispatch_stack")
len_torch_function_stack = _private("torch._C._len_torch_function_stack")
function_modes = _private("torch.overrides._get_current_function_mode_stack")

# Autograd
after_backward = _private("torch.autograd.Variable._execution_engine.queue_callback")
backward_keeps_graph = _private("torch._C._autograd._get_current_graph_task_keep_graph")
current_graph_task_id = _private("torch._C._current_graph_task_id")
_saved_tensors_hooks = _private("torch._C._autograd._top_saved_tensors_default_hooks")
version_of: Any = (
    operator.attrgetter("_version") if hasattr(torch.Tensor, "_version") else _Missing("torch.Tensor._version")
)

# Kernels
flash_attention_for_cpu = _private("torch._scaled_dot_product_flash_attention_for_cpu")
flash_attention_for_cpu_backward = _private(
    "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default"
)
flash_attention_forward = _private("torch.ops.aten._flash_attention_forward.default")
assert_async = _private("torch._assert_async")
foreach_copy = _private("torch._foreach_copy_")
foreach_mul = _private("torch._foreach_mul")
grouped_mm = _private("torch._grouped_mm")
is_avx512_bf16_supported = _private("torch.cpu._is_avx512_bf16_supported")
softmax_backward_data = _private("torch._softmax_backward_data")

# CUDA. A build for the CPU has none of these.
construct_storage_from_data_pointer = _private("torch._C._construct_storage_from_data_pointer")
cuda_begin_allocate_to_pool = _private("torch._C._cuda_beginAllocateCurrentThreadToPool")
cuda_current_device = _private("torch._C._cuda_getDevice")
cuda_current_raw_stream = _private("torch._C._cuda_getCurrentRawStream")
cuda_end_allocate_to_pool = _private("torch._C._cuda_endAllocateToPool")


def _is_transformed() -> bool:
    """Whether torch.func or forward-mode differentiation is at work. The level is a variable, so it is read here."""
    return are_functorch_transforms_active() or forward_ad._current_level >= 0


is_transformed: Any = (
    _is_transformed if hasattr(forward_ad, "_current_level") else _Missing("torch.autograd.forward_ad._current_level")
)


def unbacked_size(least: int) -> Any:
    """For a fake kernel. `new_dynamic_size` would break the graph unless fullgraph is set."""
    return _resolve("torch._library.fake_impl.allocate_size")(torch.library.get_ctx()._shape_env, min_val=least)


def is_torchs_linear(function: object) -> bool:
    return function is torch._C._nn.linear


# Modules
HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
COMPILED_CALL = "_compiled_call_impl"
DATA_PARALLEL_COPY = "_replicate_for_data_parallel"
CHECKPOINT_WRAPPERS = "torch.distributed.algorithms._checkpoint."
IS_REPLICA = "_is_replica"
HOOKED_FORWARD = "_old_forward"  # accelerate's
FORWARD_BEFORE_AUTOCAST = "_original_forward"  # accelerate's


def global_hooks() -> list[dict[int, Any]]:
    return [getattr(torch_module, f"_global{name}") for name in HOOKS]


def is_compiled_wrapper(module: object) -> bool:
    return isinstance(module, torch._dynamo.OptimizedModule)


# DistributedDataParallel
DDP_WILL_BROADCAST = "_check_sync_bufs_pre_fwd"  # Asked before each forward pass, and by a rank that has joined.


def active_ddp() -> Any:
    """The DistributedDataParallel whose forward pass is under way, or None."""
    return torch.nn.parallel.DistributedDataParallel._active_ddp_module


def ddp_broadcasts(ddp: Any) -> bool:
    return ddp.forward_sync_buffers if "forward_sync_buffers" in vars(ddp) else ddp.broadcast_buffers


def ddp_relist_buffers(ddp: Any) -> None:
    ddp._assign_modules_buffers()


# transformers
CHECKPOINT = "_gradient_checkpointing_func"
OWN_LOSS = "_loss_function"
DECODING_SETTINGS = "_optimize_model_for_decode"
STATE_COUNTERS = ("cumulative_length_linear",)  # of a recurrent layer in a cache
EXPERTS_GATE = "_apply_gate"
EXPERTS_IMPLEMENTATION = "_experts_implementation_internal"
EXPERT_PARALLEL = "_is_expert_parallel"
GENERATION_MODE_ARGUMENTS = "_extract_generation_mode_kwargs"
IMPLEMENTATION = "_attn_implementation_internal"  # of a config; the public name also sets those of its sub-configs
STOCK_SPLITS_ENCODERS = "position_ids" in inspect.signature(masking_utils.create_bidirectional_mask).parameters


def implementation_of(config: Any) -> str | None:
    return config._attn_implementation


def pad_token_of(generation_config: Any) -> Any:
    return generation_config._pad_token_tensor


def default_implementation(model: Any) -> str:
    return "sdpa" if model._supports_sdpa else "eager"


def collected_outputs() -> Any:
    """The names of the outputs that transformers' hooks are collecting in this call, or None."""
    collector = output_capturing._active_collector
    return collector.global_var if torch.compiler.is_compiling() else collector.get()


def checkpoints_in_forward(layer_class: type) -> bool:
    """Earlier versions of transformers checkpoint a layer in `__call__`, and so around any `forward`."""
    return layer_class.__call__ is torch.nn.Module.__call__


def saving_is_hooked() -> bool:
    """Whether hooks get the tensors that autograd saves, as under checkpointing or offloading."""
    return _saved_tensors_hooks(False) is not None
