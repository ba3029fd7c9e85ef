"""The loss of a model with a trainable adapter, and the step of its Muon optimizer."""

import inspect
from typing import Any

import numpy as np
import peft
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from lmextract.base import split_range
from lmextract.data import Examples, RaggedArray
from lmextract.engine import Device, ModelDimensions
from lmextract.engine.executor.lm_head import LMHead
from lmextract.engine.executor.model import create_fastest_kernels

from .config import TuningConfig

WORST_TOKEN_COUNT = 5  # One incorrect token makes a suffix incorrect, so its highest losses get extra weight.
MIN_GRADIENT_LOSS = 0.01  # The gradient of a token with a lower loss is negligible, and is not computed.
MIN_LOGPROB = -60  # Lower values give denormal probabilities, which slow a matrix multiplication.
MAX_GRADIENT_NORM = 1.0
MOMENTUM = 0.8


def select_training_dtype(device: Device) -> Device:
    """Return `device` with bfloat16 as its half precision, or float32 if it lacks that. float16 gradients underflow."""
    return device if device.dtype == "float32" else device.with_half_dtype("bfloat16")


class Trainer:
    """Adds the adapter of `tuning` to `hf_model`, a float32 transformers causal LM, in place, and trains it."""

    def __init__(self, hf_model: Any, tuning: TuningConfig, device: Device, seed: int, micro_batch_size: int) -> None:
        self.tuning = tuning
        self.micro_batch_size = micro_batch_size
        self.device = torch.device(device.name)
        self.backbone = hf_model.base_model
        kernels = create_fastest_kernels(device)
        frozen_linears = [module for module in self.backbone.modules() if isinstance(module, nn.Linear | Conv1D)]
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed % 2**63)
            self.model = peft.get_peft_model(hf_model, tuning.create_peft_config(hf_model)).eval()
        for module in self.backbone.modules():
            if isinstance(getattr(module, "act", None), NewGELUActivation):
                module.act = nn.GELU("tanh")  # The same function, fused.
        # Only these run in half precision. Autocast would also round GPT-Neo's unscaled attention scores.
        for module in frozen_linears:
            module.to(kernels.dtype)
            module.register_forward_pre_hook(lambda layer, inputs: inputs[0].to(layer.weight.dtype))
            module.register_forward_hook(lambda layer, inputs, output: output.float())
        self.model.to(self.device)
        self.lm_head = LMHead(
            hf_model.get_output_embeddings().weight.detach(), ModelDimensions.from_config(hf_model.config), kernels
        )

        self.parameters = {name: value for name, value in self.model.named_parameters() if value.requires_grad}
        self.momentum_buffers = {name: torch.zeros_like(value) for name, value in self.parameters.items()}

    @property
    def adapter_config(self) -> dict[str, Any]:
        """The content of peft's `adapter_config.json`."""
        return self.model.active_peft_config.to_dict() | {"inference_mode": True}

    def copy_adapter_weights(self) -> dict[str, Tensor]:
        """Return a CPU copy of the adapter's state dict, with peft's tensor names."""
        state_dict = peft.get_peft_model_state_dict(self.model, save_embedding_layers=False)
        return {name: tensor.detach().to("cpu", copy=True) for name, tensor in state_dict.items()}

    @torch.no_grad()
    def evaluate_losses(self, examples: Examples) -> np.ndarray:
        """Return the total loss of each suffix in `examples`, in nats."""
        return self._run_micro_batches(examples)

    def train_step(self, examples: Examples, learning_rate: float) -> np.ndarray:
        """Take one optimizer step on `examples`, and return the total loss of each suffix before the step."""
        with torch.enable_grad():
            losses = self._run_micro_batches(examples)
        with torch.no_grad():
            nn.utils.clip_grad_norm_(self.parameters.values(), MAX_GRADIENT_NORM)
            for name, parameter in self.parameters.items():
                gradient = parameter.grad
                parameter.grad = None
                momentum = self.momentum_buffers[name].lerp_(gradient, 1 - MOMENTUM)
                update = gradient.lerp_(momentum, MOMENTUM)  # Nesterov momentum.
                step_size = learning_rate * 0.2 * max(parameter.shape) ** 0.5  # Gives the update an RMS of 0.2 * lr.
                parameter -= step_size * _orthogonalize_update(update)
        return losses

    def _run_micro_batches(self, examples: Examples) -> np.ndarray:
        """Return the total loss of each suffix in `examples`, and accumulate gradients if they are enabled."""
        suffix_losses = []
        for rows in split_range(len(examples), self.micro_batch_size):
            token_losses = self._compute_token_losses(examples.prefixes[rows], examples.targets[rows])
            suffix_losses += [losses.detach().sum() for losses in token_losses]
            if torch.is_grad_enabled():
                objectives = [self._compute_objective(losses) for losses in token_losses]
                (torch.stack(objectives).sum() / len(examples)).backward()
        result = torch.stack(suffix_losses).cpu().numpy()
        if not np.isfinite(result).all():
            raise FloatingPointError("the loss became NaN or infinity: lower `learning_rate`, or check the weights")
        return result

    def _compute_objective(self, token_losses: Tensor) -> Tensor:
        """Return the mean of one suffix's `token_losses`, plus `worst_weight` times the mean of the highest ones."""
        worst_mean = token_losses.topk(min(WORST_TOKEN_COUNT, len(token_losses))).values.mean()
        return token_losses.mean() + self.tuning.worst_weight * worst_mean

    def _compute_token_losses(self, prefixes: RaggedArray, suffixes: RaggedArray) -> tuple[Tensor, ...]:
        """Return, for each pair of `prefixes` and `suffixes`, a tensor of the cross-entropy of each suffix token."""
        sequences = [
            torch.from_numpy(np.concatenate(pair, dtype=np.int64)) for pair in zip(prefixes, suffixes, strict=True)
        ]
        token_ids = pad_sequence(sequences, batch_first=True).to(self.device)  # Right padding needs no attention mask.
        start = min(map(len, prefixes)) - 1
        hidden_states = self._compute_hidden_states(token_ids[:, :-1], start)

        suffix_lengths = list(map(len, suffixes))
        rows = np.repeat(np.arange(len(sequences)), suffix_lengths)
        positions = np.concatenate(
            [np.arange(len(prefix), len(sequence)) for prefix, sequence in zip(prefixes, sequences, strict=True)]
        )
        losses = self._compute_cross_entropy(hidden_states[rows, positions - 1 - start], token_ids[rows, positions])
        return losses.split(suffix_lengths)

    def _compute_hidden_states(self, token_ids: Tensor, start: int) -> Tensor:
        """Return the final [examples, positions, hidden size] states of `token_ids`, from position `start` on."""
        if virtual_token_count := self.tuning.virtual_token_count:
            token_embeddings = self.backbone.get_input_embeddings()(token_ids)
            embeddings = torch.cat([self.model.get_prompt(len(token_ids)), token_embeddings], dim=1)
            return self.backbone(inputs_embeds=embeddings, use_cache=False)[0][:, virtual_token_count + start :]
        # LoRA's gradient through the prefix makes no measurable difference, and would cost a fifth of the time.
        with torch.no_grad():
            kv_cache = self.backbone(token_ids[:, :start], use_cache=True)[1] if start else None
        keyword = "cache" if "cache" in inspect.signature(self.backbone.forward).parameters else "past_key_values"
        return self.backbone(token_ids[:, start:], **{keyword: kv_cache})[0]

    def _compute_cross_entropy(self, hidden_states: Tensor, targets: Tensor) -> Tensor:
        """Return the differentiable cross-entropy of `targets` under the LM head's logits for `hidden_states`.

        The gradient is computed in chunks during the forward pass, so that no logits are saved for the backward pass.
        """
        weight = self.lm_head.float32_weight  # [vocabulary, hidden size] in float32
        chunk_losses = []
        gradients = torch.zeros_like(hidden_states)
        for chunk in self.lm_head.split_rows(len(hidden_states)):
            logits = self.lm_head.linear(hidden_states[chunk].detach())
            summary = self.lm_head.kernels.summarize_logits(logits, 2)
            logsumexp = summary.values[:, :1] + summary.sums[:, :1].log()
            losses = (logsumexp - logits.gather(1, targets[chunk, None]))[:, 0].clamp(min=0)
            chunk_losses.append(losses)
            if hidden_states.requires_grad:
                rows = (losses > MIN_GRADIENT_LOSS).nonzero()[:, 0]
                logprobs = logits[rows, : len(weight)] - logsumexp[rows]
                probabilities = logprobs.clamp_(min=MIN_LOGPROB).exp_()
                gradients[chunk][rows] = probabilities @ weight - weight[targets[chunk][rows]]
        # The second term is zero, and its derivative with respect to `hidden_states` is `gradients`.
        return torch.cat(chunk_losses) + (gradients * (hidden_states - hidden_states.detach())).sum(dim=1)


def _orthogonalize_update(update: Tensor) -> Tensor:
    """Scale the singular values of the matrix `update` to about 1, as in Muon, so that rare tokens are learned quickly.

    `torch.optim.Muon` iterates in bfloat16, which most CPUs emulate. These matrices are narrow enough for `eigh`.
    """
    if update.shape[0] > update.shape[1]:
        return _orthogonalize_update(update.T).T
    update = update / (update.norm() + 1e-12)
    eigenvalues, eigenvectors = torch.linalg.eigh(update @ update.T)
    return (eigenvectors * (eigenvalues.clamp(min=0) + 1e-5).rsqrt()) @ eigenvectors.T @ update
