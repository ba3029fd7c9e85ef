"""Fine-tuning of an adapter on examples with known suffixes. torch is imported only when training starts."""

from .config import TUNING_METHODS, Lora, SoftPrompt, TuningConfig, create_tuning_config
from .cost_model import estimate_tuning_flops, plan_tuning_memory
from .job import TuningJob, load_adapter_corpora, tune
