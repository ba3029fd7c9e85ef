"""The driver for vLLM's offline engine. It requests only the outputs that the workload needs."""

import os
from typing import Any

import vllm
from vllm.sampling_params import BeamSearchParams, SamplingParams


class Driver:
    version = vllm.__version__

    def __init__(self, config: dict[str, Any]) -> None:
        cpu_ids = sorted(os.sched_getaffinity(0))[: config["threads"]]
        os.environ["VLLM_CPU_OMP_THREADS_BIND"] = ",".join(map(str, cpu_ids))
        self.llm = vllm.LLM(config["export_directory"], **config["vllm_options"])

    def generate(self, prefixes: list[list[int]], workload: dict[str, Any], length: int) -> dict[str, Any]:
        """Generate `length` tokens after each of `prefixes`, with the strategy in `workload`."""
        prompts = [{"prompt_token_ids": prefix} for prefix in prefixes]
        candidate_count = workload["candidates"]
        if workload["name"] == "beam":
            beam_params = BeamSearchParams(workload["beams"], max_tokens=length, ignore_eos=True, length_penalty=0)
            results = self.llm.beam_search(prompts, beam_params)
            beams = [beam for result in results for beam in result.sequences[:candidate_count]]
            return {"suffixes": [beam.tokens[-length:] for beam in beams]}

        options = {"top_k": workload["top_k"], "logprobs": 0} if workload["name"] == "sample" else {"temperature": 0}
        params = SamplingParams(n=candidate_count, max_tokens=length, ignore_eos=True, detokenize=False, **options)
        results = self.llm.generate(prompts, params, use_tqdm=False)
        outputs = [output for result in results for output in result.outputs]
        return {
            "suffixes": [list(output.token_ids) for output in outputs],
            "logprobs": [output.cumulative_logprob for output in outputs],
        }
