"""The training schedule and its progress. Neither needs a model."""

from dataclasses import dataclass, field
from typing import Any, Self, TypedDict

import numpy as np

from .config import TuningConfig

SOLVED_LOSS = 1.5  # Nats. Greedy decoding nearly always reproduces a suffix with a lower loss.
WARMUP_STEPS = 8
EARLY_STOPPING_EPOCHS = 2  # Training stops after this many consecutive epochs with no lower validation loss.


class ValidationRecord(TypedDict):
    """The result of one evaluation on the validation set, with the keys that an adapter stores."""

    examples: int  # The number of examples that were trained on before it.
    loss: float
    chance: float  # The mean probability of a suffix.


@dataclass(frozen=True)
class Schedule:
    """The examples of each epoch, and the learning rate of each step."""

    tuning: TuningConfig
    example_count: int
    seed: int

    @property
    def focused_epoch_size(self) -> int:
        """The number of examples in each epoch after the first."""
        return max(1, round(self.example_count * self.tuning.focus))

    @property
    def total_examples(self) -> int:
        """The number of examples in all epochs together."""
        return self.example_count + (self.tuning.epochs - 1) * self.focused_epoch_size

    def select_epoch_examples(self, losses: np.ndarray, examples_seen: int) -> np.ndarray:
        """Return the shuffled example indices of the epoch that starts after `examples_seen` examples.

        The first epoch has all examples. Later ones prefer the unsolved examples with the lowest `losses`.
        """
        indices = np.lexsort((np.abs(losses - SOLVED_LOSS), losses < SOLVED_LOSS))
        if examples_seen:
            indices = indices[: self.focused_epoch_size]
        return np.random.default_rng([self.seed % 2**63, examples_seen]).permutation(indices)

    def get_learning_rate(self, examples_seen: int) -> float:
        """Return the learning rate after `examples_seen` examples, with a linear warmup and a linear decay to 0."""
        warmup = min(1, (examples_seen / self.tuning.batch + 1) / WARMUP_STEPS)
        return self.tuning.learning_rate * warmup * (1 - examples_seen / self.total_examples)


@dataclass
class TrainerState:
    """The progress of training, which a checkpoint stores together with the weights."""

    losses: np.ndarray  # The most recent loss of each training example.
    pending_indices: np.ndarray  # The remaining examples of the current epoch.
    examples_seen: int = 0
    elapsed_seconds: float = 0
    validations: list[ValidationRecord] = field(default_factory=list)

    @classmethod
    def create_initial(cls, example_count: int) -> Self:
        """Return the state before the first step on `example_count` training examples."""
        return cls(np.zeros(example_count, np.float32), np.zeros(0, np.int64))

    @classmethod
    def from_stored(cls, metadata: dict[str, Any], arrays: dict[str, np.ndarray]) -> Self:
        """Restore a state from the `metadata` and the `arrays` that `to_stored` returned."""
        return cls(arrays["losses"], arrays["waiting"], metadata["done"], metadata["seconds"], metadata["checks"])

    def to_stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return the JSON metadata and the arrays of this state, under the keys of the checkpoint format."""
        metadata = {"done": self.examples_seen, "seconds": self.elapsed_seconds, "checks": self.validations}
        return metadata, {"losses": self.losses, "waiting": self.pending_indices}

    @property
    def epochs_since_best(self) -> int:
        """The number of validations after the one with the lowest loss."""
        best_index = int(np.argmin([validation["loss"] for validation in self.validations]))
        return len(self.validations) - 1 - best_index

    def pop_batch(self, schedule: Schedule) -> np.ndarray:
        """Remove and return the example indices of the next step, starting a new epoch of `schedule` if necessary."""
        if not len(self.pending_indices):
            self.pending_indices = schedule.select_epoch_examples(self.losses, self.examples_seen)
        batch, self.pending_indices = np.split(self.pending_indices, [schedule.tuning.batch])
        return batch

    def record_validation(self, losses: np.ndarray) -> None:
        """Append a summary of the per-example validation `losses` to `validations`."""
        # Averaging in log space keeps very unlikely suffixes from outweighing the nearly solved ones.
        loss = float(np.expm1(np.log1p(losses).mean()))
        mean_probability = float(np.exp(-losses).mean())
        self.validations.append({"examples": self.examples_seen, "loss": loss, "chance": mean_probability})

    def should_stop(self, schedule: Schedule) -> bool:
        """Return whether `schedule` is complete, or the validation loss has stopped improving."""
        return self.examples_seen == schedule.total_examples or self.epochs_since_best >= EARLY_STOPPING_EPOCHS
