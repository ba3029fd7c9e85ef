"""Scoring of a model that is being trained, with no copy of its weights and no effect on the training.

Importing this module imports torch.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lmextract.base import ProgressCallback

from .engine import Engine
from .job import ScoringRequest
from .models.checkpoint import LiveCheckpoint
from .outputs import ScoredBatch
from .sampling_params import SamplingParams
from .scoring.transformers_scorer import TransformersScorer

HALF_DTYPES = torch.float16, torch.bfloat16
# These access an attribute or select elements, so they round nothing. Upcasting their input would copy a whole weight.
EXACT_FUNCTION_NAMES = {
    "__get__",
    "__hash__",
    "__set__",
    "requires_grad_",
    "__getitem__",
    "__len__",
    "dim",
    "embedding",
    "numel",
    "size",
}


class LiveEngine(Engine):
    """Scores in float32 with the model of a `LiveCheckpoint`, or with its base model if `disable_adapter` is set."""

    checkpoint: LiveCheckpoint

    def __init__(self, checkpoint: LiveCheckpoint, disable_adapter: bool = False) -> None:
        super().__init__(checkpoint, str(checkpoint.hf_model.device), "float32")
        self._disable_adapter = disable_adapter

    def score_requests(
        self, requests: list[ScoringRequest], samplings: Sequence[SamplingParams], on_progress: ProgressCallback
    ) -> Iterator[ScoredBatch]:
        """Score validated `requests` with the current weights. The model is restored before any batch is returned."""
        hf_model = self.checkpoint.hf_model
        # The memory that training leaves free changes from step to step.
        device = self._resolve_device(self.device.name, "float32", None)
        with enter_scoring_mode(hf_model), _disable_adapter(hf_model) if self._disable_adapter else nullcontext():
            scorer = TransformersScorer(self.checkpoint, device, hf_model)
            return iter(list(scorer.score_requests(requests, samplings, on_progress)))


class Float32Mode(TorchFunctionMode):
    """Runs each torch function in float32, on temporary copies of its half-precision arguments."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", None) in EXACT_FUNCTION_NAMES:
            return func(*args, **kwargs)
        return func(*map(_upcast, args), **{name: _upcast(value) for name, value in kwargs.items()})


def has_adapter(hf_model: Any) -> bool:
    """Return whether `hf_model` has an adapter, through either peft or transformers' `add_adapter`."""
    return bool(getattr(hf_model, "peft_config", None))


def is_quantized(hf_model: Any) -> bool:
    """Return whether the weights of `hf_model` are quantized, so that its kernels require their own dtype."""
    return bool(getattr(hf_model.config, "quantization_config", None))


@contextmanager
def preserve_random_state(device: torch.device) -> Iterator[None]:
    """Restore the global generators of Python, NumPy and torch, on the CPU and on `device`, when the block ends."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        stack.enter_context(torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type))
        yield


@contextmanager
def enter_scoring_mode(hf_model: Any) -> Iterator[None]:
    """Make `hf_model` compute as its checkpoint would in float32, and undo every change when the block ends."""
    with ExitStack() as stack:
        stack.enter_context(_preserve_module_state(hf_model))
        hf_model.eval()
        for module in hf_model.modules():
            if "_original_forward" in vars(module):  # accelerate has wrapped `forward` in autocast.
                module.forward = module._original_forward

        config = hf_model.config.get_text_config()
        if config._attn_implementation not in ("eager", "sdpa"):  # FlashAttention has no float32 kernel.
            stack.callback(setattr, config, "_attn_implementation", config._attn_implementation)
            config._attn_implementation = "sdpa" if hf_model._supports_sdpa else "eager"

        stack.enter_context(torch.compiler.set_stance("force_eager"))  # Each new shape would be compiled.
        stack.enter_context(torch.autocast(hf_model.device.type, enabled=False))
        if not is_quantized(hf_model) and any(weight.dtype in HALF_DTYPES for weight in hf_model.parameters()):
            stack.enter_context(Float32Mode())
        yield


@contextmanager
def _preserve_module_state(hf_model: Any) -> Iterator[None]:
    """Restore the attributes and buffers of all modules of `hf_model`, and `requires_grad`, when the block ends.

    That covers the train or eval mode, and caches such as those of dynamic RoPE. No tensor is copied.
    """
    namespaces = [namespace for module in hf_model.modules() for namespace in (vars(module), module._buffers)]
    saved_namespaces = [dict(namespace) for namespace in namespaces]
    saved_flags = [(weight, weight.requires_grad) for weight in hf_model.parameters()]
    try:
        yield
    finally:
        for namespace, saved_namespace in zip(namespaces, saved_namespaces, strict=True):
            namespace.clear()
            namespace.update(saved_namespace)
        for weight, requires_grad in saved_flags:
            weight.requires_grad = requires_grad


@contextmanager
def _disable_adapter(hf_model: Any) -> Iterator[None]:
    """Run `hf_model` without its adapter until the block ends."""
    with ExitStack() as stack:
        if hasattr(hf_model, "disable_adapter"):
            stack.enter_context(hf_model.disable_adapter())
        else:
            hf_model.disable_adapters()
            stack.callback(hf_model.enable_adapters)
        yield


def _upcast(value: Any) -> Any:
    """Return `value` with float32 in place of each half-precision tensor or dtype, also inside a list or a tuple."""
    if isinstance(value, Tensor):
        return value.float() if value.dtype in HALF_DTYPES else value
    if isinstance(value, torch.dtype):
        return torch.float32 if value in HALF_DTYPES else value
    if type(value) in (list, tuple):
        return type(value)(map(_upcast, value))
    return value
