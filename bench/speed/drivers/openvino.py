"""The driver for OpenVINO GenAI's continuous batching, with paged attention and prefix caching."""

import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

if find_spec("openvino_telemetry"):  # A user's environment may have it. Without it, the converter and NNCF use stubs.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import numpy as np
import openvino
import openvino_genai as genai

# OpenVINO's precision name and capability name for each dtype.
PRECISIONS = {"float32": ("f32", "FP32"), "bfloat16": ("bf16", "BF16"), "float16": ("f16", "FP16")}
UNUSED_TOKEN_ID = 2**30  # An EOS token is required, and beam search stops at it even with `ignore_eos`.


class Driver:
    version = genai.__version__.partition("-")[0]

    def __init__(self, config: dict[str, Any]) -> None:
        precision, capability = PRECISIONS[config["dtype"]]
        if capability not in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
            raise ValueError(f"it does not support {config['dtype']} on this CPU")
        model_directory = Path(config["export_directory"], "openvino")
        if not model_directory.exists():
            from optimum.intel import OVModelForCausalLM

            model = OVModelForCausalLM.from_pretrained(
                config["export_directory"], export=True, compile=False, load_in_8bit=False
            )
            model.save_pretrained(model_directory)
        scheduler_config = genai.SchedulerConfig()
        scheduler_config.enable_prefix_caching = True
        scheduler_config.max_num_batched_tokens = 4096
        properties = {
            "INFERENCE_PRECISION_HINT": precision,
            "KV_CACHE_PRECISION": precision,  # The default is 8 bits.
            "INFERENCE_NUM_THREADS": config["threads"],
        }
        self.pipeline = genai.ContinuousBatchingPipeline(model_directory, scheduler_config, "CPU", properties)

    def generate(self, prefixes: list[list[int]], workload: dict[str, Any], length: int) -> dict[str, Any]:
        """Generate `length` tokens after each of `prefixes`, with the strategy in `workload`."""
        generation_config = genai.GenerationConfig()
        generation_config.max_new_tokens = length
        generation_config.ignore_eos = True
        generation_config.set_eos_token_id(UNUSED_TOKEN_ID)
        generation_config.num_beams = workload.get("beams", 1)
        generation_config.num_return_sequences = workload["candidates"]
        if workload["name"] == "sample":
            generation_config.do_sample = True
            generation_config.top_k = workload["top_k"]
            generation_config.logprobs = 1
        inputs = [openvino.Tensor(np.array([prefix], np.int64)) for prefix in prefixes]
        results = self.pipeline.generate(inputs, [generation_config] * len(inputs))
        return {
            "suffixes": [token_ids for result in results for token_ids in result.m_generation_ids],
            "logprobs": [score for result in results for score in result.m_scores],
        }
