"""A callback that audits a model while transformers' `Trainer`, or a trainer of TRL, trains it.

Importing this module imports transformers and torch.
"""

import logging
import random
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from accelerate.utils import broadcast_object_list
from torch.utils.data import IterableDataset
from transformers import Trainer, TrainerCallback

from lmextract.audit import Questions
from lmextract.audit.live import LiveAuditor, check_live_questions, open_live_auditor
from lmextract.audit.summary import compute_gate_fractions
from lmextract.base import InputError, require
from lmextract.data import describe_skip_reason
from lmextract.data.sources.trainer_dataset import TrainerDataset
from lmextract.engine.live_engine import LiveEngine, has_adapter, is_quantized, preserve_random_state
from lmextract.engine.models.checkpoint import LiveCheckpoint

log = logging.getLogger(__name__)

LOG_PREFIX = "audit/"


class AuditCallback(TrainerCallback):
    """Audits the token ids of the training set of `trainer` at each evaluation, each save and the end of training.

    Add it with `trainer.add_callback(AuditCallback(trainer))`. It logs counts under `audit/`, and never text.
    `questions` holds the options of the audit, and its `limit` selects a fixed sample of rows by `seed`. Training stops
    once a fraction that `fail_above` limits in an audit is above `stop_above`. `tokenizer` and `dataset` default to
    those of `trainer`.
    """

    def __init__(
        self,
        trainer: Any,
        questions: Questions | None = None,
        *,
        stop_above: float | None = None,
        seed: int = 0,
        tokenizer: Any = None,
        dataset: Any = None,
    ) -> None:
        require(
            isinstance(trainer, Trainer),
            f"`trainer` must be a Trainer, not {type(trainer).__name__};"
            " call trainer.add_callback(AuditCallback(trainer))",
        )
        self.questions = questions or Questions()
        check_live_questions(self.questions)
        require(self.questions.fail_above is None, "`fail_above` is not supported during training; pass `stop_above`")
        require(0 <= (stop_above or 0) <= 1, f"`stop_above={stop_above}` must be a fraction from 0 to 1")
        self.stop_above = stop_above
        self.counts: dict[str, float] = {}  # Those of the latest audit, by their logged names without the prefix.
        self._trainer = trainer
        self._tokenizer = _get_tokenizer(trainer.processing_class if tokenizer is None else tokenizer)
        self._dataset = trainer.train_dataset if dataset is None else dataset
        self.row_indices = _sample_row_indices(self._dataset, self.questions.limit, seed)
        self._audited_step: int | None = None
        self._auditor: LiveAuditor | None = None
        self._exit_stack = ExitStack()

    @property
    def exceeded(self) -> bool:
        """Whether the latest audit exceeded `stop_above`."""
        return self.stop_above is not None and self.counts.get("leak_fraction", 0) > self.stop_above

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Index the text, so that a dataset or a model that cannot be audited fails before the first step."""
        self._close_auditor()  # `model_init` may have replaced the model.
        self._audited_step = None
        self.counts = {}
        self._run_on_main_process(should_audit=False)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Audit before a scheduled evaluation or save, so that the checkpoint's log history holds the counts."""
        if control.should_evaluate or control.should_save or control.should_training_stop:
            self._audit_step(state, control)

    on_epoch_end = on_step_end

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Audit after an evaluation or a save that was not scheduled, such as one that another callback requested."""
        self._audit_step(state, control)

    on_save = on_evaluate

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Audit the final weights unless that is done already, and delete the index."""
        if args.load_best_model_at_end and state.best_global_step not in (None, state.global_step):
            self._audited_step = None
        self._audit_step(state, control)
        self._close_auditor()

    def _audit_step(self, state: Any, control: Any) -> None:
        """Audit the weights once per step, log the counts, and stop the training if they exceed `stop_above`."""
        if self._audited_step == state.global_step:
            return
        self.counts = self._run_on_main_process(should_audit=True)
        self._audited_step = state.global_step

        # Logging resets `should_log`, and TRL's own `log` would also reset the metrics of its next log entry.
        should_log = control.should_log
        Trainer.log(self._trainer, {LOG_PREFIX + name: value for name, value in self.counts.items()})
        control.should_log = should_log
        if self.exceeded:
            control.should_training_stop = True
            if state.is_world_process_zero:
                message = "Training stops at step %d: the leak fraction %.4g is above stop_above=%g."
                log.warning(message, state.global_step, self.counts["leak_fraction"], self.stop_above)

    def _run_on_main_process(self, should_audit: bool) -> dict[str, float]:
        """Index the text if necessary, and with `should_audit` return the counts of an audit in every process.

        An error in the main process is raised in all of them, so that none waits forever.
        """
        _check_model(self._trainer)
        counts: dict[str, float] | None = None
        try:
            if self._trainer.is_world_process_zero():
                with preserve_random_state(self._trainer.model.device):
                    self._auditor = self._auditor or self._open_auditor()
                    counts = _compute_logged_counts(self._auditor) if should_audit else {}
        except BaseException:
            self._close_auditor()
            raise
        finally:
            (counts,) = broadcast_object_list([counts])
        if counts is None:
            raise ChildProcessError("the audit failed in the main process, whose output has the cause")
        return counts

    def _open_auditor(self) -> LiveAuditor:
        """Index the selected rows, and return an auditor for the trainer's model."""
        hf_model = self._trainer.model
        checkpoint = LiveCheckpoint(hf_model, self._tokenizer)
        base_engine = LiveEngine(checkpoint, disable_adapter=True) if has_adapter(hf_model) else None
        sources = TrainerDataset(
            "the training set",
            dataset=self._dataset,
            row_indices=self.row_indices,
            collate=self._trainer.data_collator,
            pad_token_id=self._tokenizer.pad_token_id,
        )
        auditor = self._exit_stack.enter_context(
            open_live_auditor(LiveEngine(checkpoint), base_engine, sources, self.questions)
        )
        for reason, skipped in auditor.builder.read_stats.skipped.items():
            description = f"{skipped.count:,} × {describe_skip_reason(reason)}"
            require(
                self.stop_above is None or self.questions.allow_skipped,
                f"`stop_above` requires all input to be read, but some was skipped: {description}; set `allow_skipped`",
            )
            log.warning("The audit skips %s.", description)
        if is_quantized(hf_model):
            log.warning("The model is quantized, so the counts may differ from those of its 16-bit checkpoint.")
        return auditor

    def _close_auditor(self) -> None:
        """Delete the index, if there is one."""
        self._auditor = None
        self._exit_stack.close()


def _compute_logged_counts(auditor: LiveAuditor) -> dict[str, float]:
    """Run an audit, and return its numbers: the counts of the summary, the skipped inputs and the leak fraction."""
    counts = auditor.count_leaks()
    return {
        **{name: value for name, value in counts.items() if isinstance(value, int)},
        "skipped": sum(skipped.count for skipped in auditor.builder.read_stats.skipped.values()),
        "leak_fraction": max(compute_gate_fractions(counts, auditor.questions.gated_categories).values()),
    }


def _get_tokenizer(processing_class: Any) -> Any:
    """Return `processing_class` if it is a tokenizer, or else the tokenizer of that processor."""
    tokenizer = getattr(processing_class, "tokenizer", processing_class)
    if not hasattr(tokenizer, "added_tokens_decoder"):
        raise InputError("the audit needs a tokenizer; pass `tokenizer`, or `processing_class` to the trainer")
    return tokenizer


def _sample_row_indices(dataset: Any, limit: int | None, seed: int) -> Sequence[int]:
    """Return the ascending indices of all rows of `dataset`, or of `limit` rows that `seed` selects."""
    require(
        hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset),
        "the training set is missing or iterable, and reading it could change the order of training;"
        " pass a list of its tokenized rows as `dataset`",
    )
    row_indices = range(len(dataset))
    if limit is None or limit >= len(row_indices):
        return row_indices
    return sorted(random.Random(seed).sample(row_indices, limit))


def _check_model(trainer: Any) -> None:
    """Raise `InputError` unless one process of `trainer` holds a whole causal language model."""
    hf_model = trainer.model
    is_causal = hasattr(hf_model, "can_generate") and hf_model.can_generate() and not hf_model.config.is_encoder_decoder
    require(is_causal, f"only causal language models can be audited, not {type(hf_model).__name__}")
    # ZeRO-3 gives each partitioned weight a `ds_id`, and a DTensor has a `device_mesh`.
    is_sharded = trainer.is_fsdp_enabled or any(
        hasattr(weight, "ds_id") or hasattr(weight, "device_mesh") for weight in hf_model.parameters()
    )
    require(
        not is_sharded and not getattr(trainer.accelerator.parallelism_config, "non_data_parallel_size", 1) > 1,
        "a model that is sharded by FSDP, ZeRO-3, or tensor or context parallelism cannot be audited during training;"
        " run `lmextract audit` on a saved checkpoint",
    )
