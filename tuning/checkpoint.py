"""The safetensors file from which an interrupted tuning job resumes."""

from __future__ import annotations

import json
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmextract.base import atomic_write, wrap_errors
from lmextract.storage import Settings

from .trainer_state import TrainerState

if TYPE_CHECKING:
    from torch import Tensor

    from .trainer import Trainer

CHECKPOINT_FILE = "checkpoint.safetensors"


def save_checkpoint(
    path: Path, trainer: Trainer, state: TrainerState, best_weights: dict[str, Tensor], settings: Settings
) -> None:
    """Write the parameters and momentum buffers of `trainer`, `state`, `best_weights` and `settings` to `path`."""
    import safetensors.torch
    import torch

    state_metadata, state_arrays = state.to_stored()
    groups = {
        "weights": trainer.parameters,
        "momenta": trainer.momentum_buffers,
        "best": best_weights,
        "standing": {name: torch.tensor(array) for name, array in state_arrays.items()},
    }
    tensors = {
        f"{prefix}/{name}": tensor.detach().cpu() for prefix, group in groups.items() for name, tensor in group.items()
    }
    metadata = {"settings": json.dumps(settings), "standing": json.dumps(state_metadata)}
    with atomic_write(path) as file:
        file.write(safetensors.torch.save(tensors, metadata))


def load_checkpoint(path: Path, trainer: Trainer) -> tuple[TrainerState, dict[str, Tensor]]:
    """Load the parameters and momentum buffers in `path` into `trainer`, and return the state and the best weights."""
    import safetensors.torch

    with _wrap_read_errors(path):
        tensors = safetensors.torch.load(path.read_bytes())
        for name, parameter in trainer.parameters.items():
            parameter.data.copy_(tensors[f"weights/{name}"])
            trainer.momentum_buffers[name].copy_(tensors[f"momenta/{name}"])
        state_arrays = {
            key.removeprefix("standing/"): tensor.numpy()
            for key, tensor in tensors.items()
            if key.startswith("standing/")
        }
        best_weights = {name: tensors[f"best/{name}"] for name in trainer.copy_adapter_weights()}
        return TrainerState.from_stored(_read_metadata(path, "standing"), state_arrays), best_weights


def read_checkpoint_settings(path: Path) -> Settings:
    """Return the settings of the job that wrote the checkpoint `path`, without loading its tensors."""
    return _read_metadata(path, "settings")


def _read_metadata(path: Path, key: str) -> dict[str, Any]:
    """Parse the JSON under `key` in the header of the safetensors file `path`."""
    import safetensors

    with _wrap_read_errors(path), safetensors.safe_open(path, "np") as file:
        return json.loads(file.metadata()[key])


def _wrap_read_errors(path: Path) -> AbstractContextManager[None]:
    """Return a context manager that reports any failure to read the checkpoint `path` as an InputError."""
    return wrap_errors(f"cannot read {path} (delete it to restart tuning)", Exception)
