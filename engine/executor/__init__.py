"""The device side of a step: the loaded model, the KV cache, the LM head and the sampler."""
