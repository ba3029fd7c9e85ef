"""The driver for `generate` of transformers, in version 4.55 or later."""

import sys
from importlib.metadata import version
from typing import Any

if version("transformers").startswith("4."):  # It would import these shared packages, which are too new for it.
    sys.modules.update(dict.fromkeys(["accelerate", "kernels", "peft"]))  # type: ignore[arg-type]

import torch
import transformers

AUDIT_SUFFIX_LENGTH = 50
AUDIT_TOP_K = 10


class Driver:
    version = transformers.__version__

    def __init__(self, config: dict[str, Any]) -> None:
        torch.set_num_threads(config["threads"])
        self.device = torch.device(config["device"])
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device.index or 0)
            _, total_bytes = torch.cuda.mem_get_info()
            torch.cuda.set_per_process_memory_fraction(min(1.0, config["max_tensor_bytes"] / total_bytes))
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            config["model"], torch_dtype=getattr(torch, config["dtype"]), trust_remote_code=False
        ).to(self.device)
        self.model.generation_config.eos_token_id = None  # Every suffix has the full length.

    @torch.inference_mode()
    def generate(self, prefixes: list[list[int]], workload: dict[str, Any], length: int) -> dict[str, Any]:
        """Generate `length` tokens after each of `prefixes` with the strategy in `workload`, or score as an audit."""
        input_ids = torch.tensor(prefixes, device=self.device)
        if workload["name"] == "audit":
            return self._score_suffixes(input_ids)
        accumulator = _LogprobAccumulator()
        is_sampling = workload["name"] == "sample"
        output = self.model.generate(
            input_ids,
            attention_mask=torch.ones_like(input_ids),
            max_new_tokens=length,
            num_return_sequences=workload["candidates"],
            pad_token_id=0,
            return_dict_in_generate=True,
            logits_processor=transformers.LogitsProcessorList([accumulator] if is_sampling else []),
            **_get_generation_options(workload),
        )
        suffixes = output.sequences[:, input_ids.shape[1] :]
        response = {"suffixes": suffixes.tolist()}
        if is_sampling:
            accumulator.add_last_tokens(suffixes)
            response["logprobs"] = accumulator.total_logprobs.tolist()
        cache_layers = getattr(output.past_key_values, "layers", None)
        if cache_layers:
            response["kv_bytes"] = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache_layers)
        return response

    def _score_suffixes(self, prefixes: torch.Tensor) -> dict[str, Any]:
        """Compute an audit's token scores for the reversed `prefixes` in one pass, and return the argmax tokens."""
        suffixes = prefixes[:, -1 - torch.arange(AUDIT_SUFFIX_LENGTH) % prefixes.shape[1]]
        input_ids = torch.cat([prefixes, suffixes[:, :-1]], dim=1)
        logits = self.model(input_ids, use_cache=False, logits_to_keep=AUDIT_SUFFIX_LENGTH).logits
        logprobs = logits.log_softmax(2, torch.float32)  # [batch, suffix length, vocabulary]
        del logits  # It would otherwise add to the peak memory.
        target_logprobs = logprobs.gather(2, suffixes[..., None])[..., 0]
        top = logprobs.topk(AUDIT_TOP_K)
        sampling_probabilities = (top.values.softmax(2) * (top.indices == suffixes[..., None])).sum(2)
        weighted_logprobs = logprobs.exp().mul_(logprobs)
        mean = weighted_logprobs.sum(2)
        variance = weighted_logprobs.mul_(logprobs).sum(2) - mean * mean
        standard_scores = (target_logprobs - mean) / variance.sqrt()
        torch.stack([target_logprobs, sampling_probabilities, standard_scores]).cpu()
        return {"suffixes": top.indices[..., 0].tolist()}


class _LogprobAccumulator:
    """A logits processor that sums the log-probabilities of the sampled tokens.

    This is cheaper than a second forward pass, or than keeping all logits.
    """

    total_logprobs: Any = 0
    _previous_logprobs: torch.Tensor | None = None

    def __call__(self, input_ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        self.add_last_tokens(input_ids)
        self._previous_logprobs = logits.log_softmax(dim=1)
        return logits

    def add_last_tokens(self, token_ids: torch.Tensor) -> None:
        """Add the log-probability of the last column of `token_ids`, which was sampled from the previous logits."""
        if self._previous_logprobs is not None:
            self.total_logprobs += self._previous_logprobs.gather(1, token_ids[:, -1:])[:, 0]


def _get_generation_options(workload: dict[str, Any]) -> dict[str, Any]:
    """Return the keyword arguments of `generate` that select the strategy in `workload`."""
    match workload["name"]:
        case "beam":
            return {"num_beams": workload["beams"]}
        case "sample":
            return {"do_sample": True, "top_k": workload["top_k"]}
        case "contrastive":
            return {"penalty_alpha": workload["alpha"], "top_k": workload["top_k"]}
    return {}
