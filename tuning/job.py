"""A resumable job that tunes an adapter into an output directory."""

from __future__ import annotations

import logging
import time
from pathlib import Path
from typing import TYPE_CHECKING

from lmextract.base import ProgressCallback, ProgressFactory, atomic_write, ignore_progress, require, require_extra
from lmextract.data import Corpus, Examples, check_token_ids, hash_sequences
from lmextract.engine import Adapter, Checkpoint, Engine, GenerationJob, Greedy, compute_model_fingerprint
from lmextract.storage import DirectoryLock, Settings, get_stored_fields

from .checkpoint import CHECKPOINT_FILE, load_checkpoint, read_checkpoint_settings, save_checkpoint
from .config import Lora, TuningConfig
from .cost_model import plan_tuning_memory
from .trainer_state import Schedule, TrainerState

if TYPE_CHECKING:
    from torch import Tensor

    from .trainer import Trainer

log = logging.getLogger(__name__)

SAVE_SECONDS = 20  # The interval between checkpoints.
MAX_VALIDATION_EXAMPLES = 256


def tune(
    engine: Engine,
    examples: Examples,
    out: str | Path,
    tuning: TuningConfig | None = None,
    seed: int = 0,
    progress: ProgressFactory = ignore_progress,
) -> Adapter:
    """Tune an adapter for the model of `engine` on `examples`, and write it to the directory `out`.

    `tuning` defaults to `Lora()`. Repeating an interrupted call resumes it from its last checkpoint.
    """
    return TuningJob(engine, examples, out, tuning or Lora(), seed).run(progress)


def load_adapter_corpora(checkpoint: Checkpoint) -> dict[str, Corpus]:
    """Load the training ("tuned") and validation ("held_out") examples of the adapter of `checkpoint`.

    The result is empty if there is no adapter, or if another tool created it.
    """
    adapter = checkpoint.adapter
    if adapter is None or not adapter.metadata:
        return {}
    return {name: Corpus.read(adapter.path / f"{name}.npz") for name in ("tuned", "held_out")}


class TuningJob:
    """A tuning job. The constructor validates the inputs and the output directory, and only `run` writes."""

    def __init__(
        self, engine: Engine, examples: Examples, out: str | Path, tuning: TuningConfig, seed: int = 0
    ) -> None:
        self.engine = engine
        self.examples = examples
        self.output_directory = Path(out)
        self.tuning = tuning
        self._checkpoint_path = self.output_directory / CHECKPOINT_FILE
        self._is_held_out = examples.get_holdout_mask()
        self._validate_inputs()

        self._training_examples = examples[~self._is_held_out].drop_duplicates()
        self._validation_examples = examples[self._is_held_out].drop_duplicates()[:MAX_VALIDATION_EXAMPLES]
        self._schedule = Schedule(tuning, len(self._training_examples), seed)
        self.settings = {
            "model": engine.checkpoint.name,
            "revision": engine.checkpoint.revision,
            "examples": hash_sequences(examples.prefixes + examples.targets),
            "method": tuning.name,
            **get_stored_fields(tuning),
            "seed": seed,
        }
        self._lock = DirectoryLock(self.output_directory, "adapter", self.settings, self._read_stored_settings)
        self._lock.check_contents()

    @property
    def is_finished(self) -> bool:
        """Whether the output directory contains a complete adapter."""
        return Adapter.exists_in(self.output_directory)

    def run(self, progress: ProgressFactory = ignore_progress) -> Adapter:
        """Start or resume training unless it is finished, and return the adapter with the lowest validation loss."""
        if self.is_finished:
            self._checkpoint_path.unlink(missing_ok=True)  # A killed process may have left it.
            return Adapter(self.output_directory)
        from .trainer import Trainer, select_training_dtype

        self.engine.unload_model()
        device = select_training_dtype(self.engine.get_local_engine().device)
        memory_plan = plan_tuning_memory(self.engine.checkpoint.dimensions, device, self.examples, self.tuning)
        hf_model = self.engine.checkpoint.load_model()
        base_fingerprint = compute_model_fingerprint(hf_model)  # The trainer modifies the model.
        with device.limit_memory():
            trainer = Trainer(hf_model, self.tuning, device, self._schedule.seed, memory_plan.micro_batch_size)
            with self._lock.acquire_lock():
                if not self._checkpoint_path.exists():
                    self._save_initial_checkpoint(trainer)
                state, best_weights = load_checkpoint(self._checkpoint_path, trainer)
                label = f"tune {self.tuning.name}"
                with progress(label, self._schedule.total_examples, state.examples_seen) as on_progress:
                    best_weights = self._train_epochs(trainer, state, best_weights, on_progress)
                record = {
                    "model": self.settings["model"],
                    "fingerprint": base_fingerprint,
                    "source": self.examples.source,
                    "settings": self.settings,
                    "checks": state.validations,
                    "seconds": state.elapsed_seconds,
                }
                self._write_adapter(Adapter.serialize_files(trainer.adapter_config, best_weights, record))
        return Adapter(self.output_directory)

    def _validate_inputs(self) -> None:
        """Raise an InputError if the model, the device or the examples cannot be used for tuning."""
        checkpoint = self.engine.checkpoint
        examples = self.examples
        require_extra("tuning", "tuning", "peft")
        require(not checkpoint.adapter, "tuning starts from the base model, so `adapter` must not be given")
        require(examples.suffixes, f"tuning needs examples with suffixes, but {examples.source} has none")
        require(
            not self._is_held_out.all(),
            f"tuning needs two distinct prefixes to hold one out for validation, but {examples.source} has one",
        )
        # Constructing a job validates the token ids of the prefixes, and the total length.
        GenerationJob.from_prefixes(
            checkpoint, examples.prefixes, Greedy(), examples.resolve_suffix_length() + self.tuning.virtual_token_count
        )
        check_token_ids(examples.targets, checkpoint.vocab_size, "a suffix")
        require(self.engine.device.device_type != "mps", "tuning needs an eigendecomposition, which `device=mps` lacks")

    def _save_initial_checkpoint(self, trainer: Trainer) -> None:
        """Validate the untrained adapter of `trainer`, and save it as the first checkpoint and the best so far."""
        state = TrainerState.create_initial(len(self._training_examples))
        state.record_validation(trainer.evaluate_losses(self._validation_examples))
        log.info("Before tuning, the validation loss is %(loss).2f.", state.validations[-1])
        save_checkpoint(self._checkpoint_path, trainer, state, trainer.copy_adapter_weights(), self.settings)

    def _train_epochs(
        self, trainer: Trainer, state: TrainerState, best_weights: dict[str, Tensor], on_progress: ProgressCallback
    ) -> dict[str, Tensor]:
        """Train from `state` until the schedule ends or stops early, and return the updated `best_weights`."""
        last_save_time = time.perf_counter()
        while not state.should_stop(self._schedule):
            indices = state.pop_batch(self._schedule)
            batch = self._training_examples[indices]
            state.losses[indices] = trainer.train_step(batch, self._schedule.get_learning_rate(state.examples_seen))
            state.examples_seen += len(indices)
            on_progress(len(indices), int(batch.prefixes.lengths.sum() + batch.targets.lengths.sum()))

            if not len(state.pending_indices):  # The epoch has ended.
                state.record_validation(trainer.evaluate_losses(self._validation_examples))
                log.info("After %(examples)d examples, the validation loss is %(loss).2f.", state.validations[-1])
                if state.epochs_since_best == 0:
                    best_weights = trainer.copy_adapter_weights()

            now = time.perf_counter()
            if now - last_save_time >= SAVE_SECONDS:
                state.elapsed_seconds += now - last_save_time
                last_save_time = now
                save_checkpoint(self._checkpoint_path, trainer, state, best_weights, self.settings)
        state.elapsed_seconds += time.perf_counter() - last_save_time
        if state.epochs_since_best == len(state.validations) - 1:
            log.warning("Tuning did not lower the validation loss, so the adapter keeps its initial weights.")
        return best_weights

    def _write_adapter(self, adapter_files: dict[str, bytes]) -> None:
        """Write the examples, then `adapter_files`, which mark the directory as finished, and delete the checkpoint."""
        Corpus.from_examples(self.examples[~self._is_held_out]).write(self.output_directory / "tuned.npz")
        Corpus.from_examples(self.examples[self._is_held_out]).write(self.output_directory / "held_out.npz")
        for name, content in adapter_files.items():
            with atomic_write(self.output_directory / name) as file:
                file.write(content)
        self._checkpoint_path.unlink()

    def _read_stored_settings(self) -> Settings | None:
        """Return the settings of the finished or unfinished adapter in the output directory, or None if it has none."""
        if self.is_finished:
            return Adapter(self.output_directory).metadata.get("settings", {"method": "of another tool"})
        return read_checkpoint_settings(self._checkpoint_path) if self._checkpoint_path.exists() else None
