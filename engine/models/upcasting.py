"""Float32 computation on a transformers model whose matrices stay in their stored dtype.

Casting bfloat16 or float16 to float32 is exact, so the results are those of a model that was loaded in float32.
"""

import copy
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn


class UpcastingModule(nn.Module):
    """Stands in for `module`, whose matrices it copies to `device` in float32 only while they are used.

    A forward hook would not be enough, since some architectures read the weight of a submodule without calling it.
    """

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        super().__init__()
        # transformers takes a model's dtype and device from its parameters, so `module` must not be a submodule.
        self.__dict__.update(_stored_module=module, _compute_device=device)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return materialize_module(self._stored_module, self._compute_device)(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """Return the attribute `name` of the module. A parameter or a method is that of a float32 copy."""
        value = getattr(self._stored_module, name)
        if isinstance(value, nn.Parameter) or inspect.ismethod(value):
            return getattr(materialize_module(self._stored_module, self._compute_device), name)
        return value


def place_model(hf_model: Any, device: torch.device, capacities: dict[Any, float]) -> Any:
    """Prepare `hf_model`, from `Checkpoint.load_memory_mapped_model`, to compute in float32 on `device`, and return it.

    Its matrices are stored on the devices in `capacities`, each up to that many bytes. The rest stay on the CPU.
    """
    modules = list(hf_model.requires_grad_(False).modules())
    matrices = list(dict.fromkeys(weight for module in modules[1:] for weight in _get_matrices(module)))
    matrix_ids = set(map(id, matrices))
    reserved_bytes = max(map(_estimate_temporary_bytes, modules))
    for weight in hf_model.parameters():
        if id(weight) not in matrix_ids:
            weight.data = _upcast(weight.to(device))
            reserved_bytes += weight.nbytes
    for module in modules:
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, buffer.to(device))
            reserved_bytes += buffer.nbytes
        for lora_layer in getattr(module, "deferred_loras", ()):
            reserved_bytes += sum(weight.nbytes for weight in lora_layer.to(device).parameters())

    free_bytes = {target: capacity - reserved_bytes for target, capacity in capacities.items()}
    for weight in matrices:
        target = next((target for target in free_bytes if free_bytes[target] >= weight.nbytes), None)
        if target is not None:
            weight.data = weight.to(target)
            free_bytes[target] -= weight.nbytes
    _wrap_modules(hf_model, device)
    return hf_model


def _estimate_temporary_bytes(module: Any) -> int:
    """Return the peak bytes that `materialize_module` allocates for `module`."""
    # A matrix arrives in its stored dtype. A merge also holds the update and the sum.
    bytes_per_element = 14 if hasattr(module, "deferred_loras") else 6
    return bytes_per_element * sum(weight.numel() for weight in _get_matrices(module))


def materialize_module(module: Any, device: Any = None) -> Any:
    """Return a copy of `module` whose own parameters are float32 on `device`, with any deferred LoRA merged.

    The copy shares the submodules and the buffers of `module`. `device` defaults to that of each parameter.
    """
    materialized = copy.copy(module)
    materialized._parameters = {
        name: None if weight is None else nn.Parameter(_upcast(weight.to(device)), requires_grad=False)
        for name, weight in module._parameters.items()
    }
    for lora_layer in getattr(module, "deferred_loras", ()):
        lora_layer.base_layer = materialized
        try:
            lora_layer.merge(safe_merge=True)  # It allocates new weights, so `module` is not modified.
        finally:
            lora_layer.merged_adapters.clear()  # peft would skip the next merge.
            del lora_layer.base_layer
    return materialized


def _upcast(weight: Any) -> Any:
    """Return `weight` in float32, unless it holds integers, such as a routing table."""
    return weight.float() if weight.is_floating_point() else weight


def _get_matrices(module: Any) -> list[Any]:
    """Return the parameters with at least two dimensions that `module` holds itself, unless it is a container."""
    if isinstance(module, nn.ParameterList | nn.ParameterDict):  # They are indexed, so they cannot be wrapped.
        return []
    return [weight for weight in module.parameters(recurse=False) if weight.ndim >= 2]


@contextmanager
def upcast_during_forward(hf_model: Any) -> Iterator[None]:
    """Wrap the modules of the CPU model `hf_model` as `_wrap_modules` does, and unwrap them on exit."""
    originals = _wrap_modules(hf_model, "cpu")
    try:
        yield
    finally:
        for parent, name, module in originals:
            setattr(parent, name, module)


def _wrap_modules(hf_model: Any, device: Any) -> list[tuple[Any, str, Any]]:
    """Wrap each module of `hf_model` that has a matrix in half precision or on another device than `device`.

    Return the parent, the attribute name and the original of each wrapped module.
    """
    device = torch.empty(0, device=device).device  # It has an index.
    originals = [
        (parent, name, module)
        for parent in hf_model.modules()
        for name, module in parent._modules.items()
        if module is not None
        and any(weight.dtype != torch.float32 or weight.device != device for weight in _get_matrices(module))
    ]
    for parent, name, module in originals:
        setattr(parent, name, UpcastingModule(module, device))
    return originals
