"""The driver for lmextract's own engine."""

from importlib.metadata import version
from typing import Any

import numpy as np
import torch

from lmextract.bench.speed.profiling import profile_generation
from lmextract.engine import (
    DEFAULT_SUFFIX_LENGTH,
    Candidates,
    Engine,
    EngineStats,
    make_strategy,
    measure_peak_throughput,
)


class Driver:
    version = version("lmextract")

    def __init__(self, config: dict[str, Any]) -> None:
        torch.set_num_threads(config["threads"])
        self.engine = Engine(config["model"], config["device"], config["dtype"], config["memory"])
        self.seed = config["seed"]

    def generate(self, prefixes: list[list[int]], workload: dict[str, Any], length: int) -> dict[str, Any]:
        """Run `workload` on `prefixes`, and return the engine's statistics, its memory usage and any greedy output."""
        if workload["name"] == "audit":
            return self._score_suffixes(np.array(prefixes))
        strategy = make_strategy(**workload)
        batches = list(self.engine.generate(prefixes, strategy, length, self.seed))
        stats = EngineStats.sum_batches(batch.work for batch in batches)
        plan = self.engine.plan(prefixes, strategy, length)
        response = {
            "stats": stats.to_dict(),
            "batch_size": plan.batch_size,
            "planned_bytes": plan.peak_bytes,
            "kv_bytes": stats.peak_live_slots
            * self.engine.checkpoint.dimensions.kv_elements_per_token
            * self.engine.device.dtype_bytes,
        }
        if strategy.name == "greedy":
            candidates = Candidates.concatenate([batch.candidates for batch in batches]).sort_by_score()
            response["suffixes"] = candidates.tokens.tolist()
        return response

    def measure_peak_throughput(self) -> dict[str, Any]:
        """Return the device's peak FLOP/s and memory bandwidth."""
        return {"peak_throughput": measure_peak_throughput(self.engine.device).to_dict()}

    def profile(self, prefixes: list[list[int]], workload: dict[str, Any]) -> dict[str, Any]:
        """Return the seconds that `workload` on `prefixes` spends in each stage of the engine."""
        return {"seconds_by_stage": profile_generation(self.engine, prefixes, make_strategy(**workload))}

    def _score_suffixes(self, prefixes: np.ndarray) -> dict[str, Any]:
        """Score the reversed tokens of `prefixes` as their suffixes, and return the argmax token at each position."""
        suffixes = prefixes[:, -1 - np.arange(DEFAULT_SUFFIX_LENGTH) % prefixes.shape[1]]
        batches = list(self.engine.read(prefixes, suffixes))
        input_order = np.concatenate([batch.example_ids for batch in batches]).argsort()
        argmax_tokens = np.concatenate([batch.verdicts.likeliest for batch in batches]).reshape(len(prefixes), -1)
        return {
            "stats": EngineStats.sum_batches(batch.work for batch in batches).to_dict(),
            "batch_size": len(batches[0].example_ids),
            "suffixes": argmax_tokens[input_order].tolist(),
        }
