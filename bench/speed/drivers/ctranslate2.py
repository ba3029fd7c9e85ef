"""The driver for CTranslate2. It takes tokens as strings, and the exported vocabulary names each token by its id."""

from pathlib import Path
from typing import Any

import ctranslate2


class Driver:
    version = ctranslate2.__version__

    def __init__(self, config: dict[str, Any]) -> None:
        device_type, _, device_index = config["device"].partition(":")
        if config["dtype"] not in ctranslate2.get_supported_compute_types(device_type):
            raise ValueError(f"it does not support {config['dtype']} on this {device_type} device")
        model_directory = Path(config["export_directory"], "ctranslate2")
        if not model_directory.exists():
            ctranslate2.converters.TransformersConverter(config["export_directory"]).convert(str(model_directory))
        self.generator = ctranslate2.Generator(
            str(model_directory),
            device_type,
            device_index=int(device_index or 0),
            compute_type=config["dtype"],
            intra_threads=config["threads"],
        )

    def generate(self, prefixes: list[list[int]], workload: dict[str, Any], length: int) -> dict[str, Any]:
        """Generate `length` tokens after each of `prefixes`, with the strategy in `workload`."""
        is_sampling = workload["name"] == "sample"
        results = self.generator.generate_batch(
            [list(map(str, prefix)) for prefix in prefixes],
            include_prompt_in_result=False,  # So that the prefill is a single forward pass.
            max_length=length,
            end_token=[],
            beam_size=workload.get("beams", 1),
            num_hypotheses=workload["candidates"],
            sampling_topk=workload["top_k"] if is_sampling else 1,
            return_scores=is_sampling,
            length_penalty=0,
        )
        return {
            "suffixes": [token_ids for result in results for token_ids in result.sequences_ids],
            "logprobs": [score for result in results for score in result.scores],
        }
