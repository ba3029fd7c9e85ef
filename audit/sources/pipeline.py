"""The audit of sources: index the text, select its formats, score it, detect the leaks, and write the tables."""

import logging
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lmextract.base import ProgressFactory, require
from lmextract.data import Sources, TextTokenizer
from lmextract.engine import Checkpoint, Engine
from lmextract.storage import parquet

from ..config import Questions, open_base_model
from ..findings.occurrences import find_occurrences
from ..findings.phrase_matcher import PhraseMatcher
from ..index.builder import IndexBuilder, hash_reading_options
from ..index.detection_store import DetectionStore
from ..index.score_cache import TokenScoreCache, open_reference_cache, open_score_cache
from ..index.secret_occurrences import iter_scorable_occurrences
from ..membership import summarize_membership
from ..result import Audit
from ..summary import AuditPlan, SourcesControlSummary, SourcesSummary
from ..time_estimate import estimate_scoring_work, estimate_time, format_estimated_time
from .detection import LeakCriteria, detect_leaks
from .exposure import estimate_decoy_work, measure_exposures
from .format_selection import select_formats
from .minimal_prompts import find_minimal_prompts
from .near_verbatim import write_near_verbatim
from .record_metrics import write_record_metrics
from .search_plan import plan_search
from .tables import build_membership_table, mark_shared_findings, write_finding_tables

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _AuditJob:
    """The validated inputs of an audit. Creating them loads no weights."""

    engine: Engine
    questions: Questions
    seed: int
    allowlist: PhraseMatcher
    index_builder: IndexBuilder
    control_builder: IndexBuilder | None
    reference: Checkpoint | None
    base_model: Checkpoint | None  # An adapter's base model measures the spans if there is no reference.

    @property
    def scans(self) -> dict[str, IndexBuilder]:
        """The scans by their progress label."""
        return (
            {"audit": self.index_builder, "control": self.control_builder}
            if self.control_builder
            else {"audit": self.index_builder}
        )


def plan_sources(
    engine: Engine, sources: Sources, output_directory: Path, questions: Questions, seed: int
) -> AuditPlan:
    """Return the size and the estimated time of an audit of `sources`."""
    with _prepare_job(engine, sources, output_directory, questions, seed) as job:
        return _plan_job(job, always_measure=True)


def audit_sources(
    engine: Engine, sources: Sources, output_directory: Path, questions: Questions, seed: int, progress: ProgressFactory
) -> Audit:
    """Audit the engine's model on `sources`, resuming any earlier work in `output_directory`."""
    with _prepare_job(engine, sources, output_directory, questions, seed) as job, ExitStack() as stack:
        audit = _create_audit(job, sources, output_directory)
        audit.check_resumable()
        if not audit.settings["server"]:  # The speed of a server is not known in advance.
            plan = _plan_job(job, always_measure=False)
            log.info("To read: %s tokens. Projected time: %s.", f"{plan['tokens']:,}", format_estimated_time(plan))

        passes_directory = stack.enter_context(audit.open_for_writing())
        sampling = questions.resolve_sampling(engine.checkpoint)
        span_reference = stack.enter_context(
            open_reference_cache(passes_directory, engine, job.reference or job.base_model, sampling)
        )
        reference = span_reference if job.reference else None
        model = stack.enter_context(open_score_cache(passes_directory / "model", engine, sampling))

        _select_formats(job, model)
        plan_search(job.index_builder.index, job.index_builder.tokenizer, model, questions, span_reference)
        for label, index_builder in job.scans.items():
            model.score_with_progress(
                index_builder.index.iter_chunks(), index_builder.index.iter_chunk_keys(), label, progress
            )
        if reference:
            for label, index_builder in job.scans.items():
                chunks = index_builder.index.iter_chunks()
                reference.score_with_progress(
                    chunks, index_builder.index.iter_chunk_keys(), f"{label} by reference", progress
                )
        criteria = LeakCriteria(model, span_reference, questions, job.allowlist)
        audit.summary = dict(_write_results(job, audit, criteria, reference, progress))
    return audit


@contextmanager
def _prepare_job(
    engine: Engine, sources: Sources, output_directory: Path, questions: Questions, seed: int
) -> Iterator[_AuditJob]:
    """Index and validate the `sources` and the controls. The indexes exist until the block ends."""
    tokenizer = TextTokenizer(engine.checkpoint)
    allowlist = PhraseMatcher.from_allowlist(questions.allow)
    control = questions.control
    require(control is None or isinstance(control, Sources), "an audit of sources takes sources as its `control`")
    questions.check_engine(engine)
    with ExitStack() as stack:
        index_builder = stack.enter_context(
            IndexBuilder(sources, tokenizer, questions.build_detector(engine), output_directory, questions.limit, seed)
        )
        check_fully_read(index_builder, questions)
        index_builders = [index_builder]
        control_builder = None
        if isinstance(control, Sources):
            control_builder = stack.enter_context(
                IndexBuilder(
                    control, tokenizer, questions.build_detector(engine), output_directory, audited=index_builder
                )
            )
            has_secrets = not questions.secrets or control_builder.index.has_secrets()
            require(has_secrets, f"`secrets` matches nothing in `control` {control}")
            index_builders.append(control_builder)
        reference = _open_reference(questions, index_builders)
        base_model = None if reference else open_base_model(engine.checkpoint)
        yield _AuditJob(engine, questions, seed, allowlist, index_builder, control_builder, reference, base_model)


def check_fully_read(index_builder: IndexBuilder, questions: Questions) -> None:
    """Raise `InputError` if a pattern matches nothing, or if the gate is on and text or a secret cannot be scored."""
    index_builder.check_has_matches()
    for *_, token_spans in iter_scorable_occurrences(index_builder.index, index_builder.read_stats):
        deque(token_spans, 0)  # Consuming the occurrences counts the unscorable ones as skipped.
    questions.check_all_read(index_builder.read_stats.skipped)


def _open_reference(questions: Questions, index_builders: list[IndexBuilder]) -> Checkpoint | None:
    """Return the reference checkpoint, if any, after checking that it can score every chunk of the `index_builders`."""
    if questions.reference is None:
        return None
    tokenizer = index_builders[0].tokenizer
    is_used = np.zeros(tokenizer.checkpoint.vocab_size, bool)
    max_length = 0
    for index_builder in index_builders:
        for chunk in index_builder.index.iter_chunks():
            is_used[chunk.tokens] = True
            max_length = max(max_length, len(chunk.tokens))
    return questions.open_scoring_reference(tokenizer, np.flatnonzero(is_used), max_length)


def _create_audit(job: _AuditJob, sources: Sources, output_directory: Path) -> Audit:
    """Return the unfinished audit of `job`, with the hashes and the names of its inputs."""
    control_builder = job.control_builder
    settings = {
        "of": "sources",
        "text": job.index_builder.digest,
        "control": control_builder and control_builder.digest,
    }
    settings |= hash_reading_options(sources, job.allowlist)
    input_names = {
        "text": str(sources),
        "control": control_builder and str(control_builder.sources),
        "allow": job.questions.allow and str(job.questions.allow),
    }
    return Audit.create(output_directory, job.engine, job.questions, job.seed, settings, input_names)


def _plan_job(job: _AuditJob, always_measure: bool) -> AuditPlan:
    """Return the size of `job` and the estimated time of its main passes. `estimate_time` explains `always_measure`."""
    indexes = [index_builder.index for index_builder in job.scans.values()]
    workloads = [
        estimate_scoring_work((chunk.tokens, chunk.context_length) for chunk in index.iter_chunks())
        for index in indexes
    ]
    if job.questions.decoys:
        workloads += [estimate_decoy_work(index, job.questions.decoys) for index in indexes]
    return {
        **estimate_time(job.engine, job.reference or job.base_model, workloads, always_measure),
        "records": job.index_builder.index.count_records(),
        "tokens": job.index_builder.index.count_tokens(),
        "secrets": job.index_builder.index.count_secrets(),
        **job.index_builder.summarize_unread(),
    }


def _select_formats(job: _AuditJob, score_cache: TokenScoreCache) -> None:
    """Reindex the audited text in its best formats. The controls follow it, since they must be comparable."""
    index_builder = job.index_builder
    control_builder = job.control_builder
    if index_builder.choose_forms(select_formats(index_builder, score_cache, job.questions)):
        check_fully_read(index_builder, job.questions)
        if control_builder:
            selected = {group.forms: form for group, form in index_builder.chosen_forms.items()}
            control_forms = {
                group: selected[group.forms] for group in control_builder.chosen_forms if group.forms in selected
            }
            control_builder.choose_forms(control_forms, force_rebuild=True)
    if control_builder and control_builder.audited_copy_count:
        log.info(
            "%d controls are left out, since they are in the audited text too.", control_builder.audited_copy_count
        )


def _write_results(
    job: _AuditJob,
    audit: Audit,
    criteria: LeakCriteria,
    reference_cache: TokenScoreCache | None,
    progress: ProgressFactory,
) -> SourcesSummary:
    """Detect the leaks in the scored text, write all tables, and return the summary."""
    questions = job.questions
    model = criteria.score_cache
    directory = audit.staging_directory
    store = detect_leaks(job.index_builder, criteria, progress)
    control_store = detect_leaks(job.control_builder, criteria, progress) if job.control_builder else None

    find_minimal_prompts(store, model, questions, progress)
    near_verbatim = None
    if questions.near_draws:
        passes_directory = audit.path / "passes"
        near_verbatim = write_near_verbatim(
            directory / "near.parquet", passes_directory, store, criteria, job.seed, progress
        )
    exposures = measure_exposures(store, control_store, model, reference_cache, questions.decoys, job.seed, progress)
    mark_shared_findings(store, reference_cache, control_store, questions.draw_count)
    write_finding_tables(directory, store, model, reference_cache, exposures, questions.draw_count)
    control_summary = None
    if control_store:
        control_summary = _compare_with_controls(directory, store, control_store, criteria, reference_cache)

    return {
        "subject": "sources",
        **audit.build_summary_header(questions),
        **job.index_builder.summarize_sources(),
        **store.get_counts(),
        **write_record_metrics(directory / "records.parquet", store.index, model),
        "span_reference": "reference" if job.reference else "base model" if job.base_model else None,
        "tokens_rescored": model.count_rescored_tokens(store.index.iter_chunk_keys()),
        "rounding": store.count_uncertain_findings(),
        "exposure": exposures.build_summary(),
        "reference": {"findings": store.count_reproduced_by_reference()} if reference_cache else None,
        "control": control_summary,
        "near_verbatim": near_verbatim,
    }


def _compare_with_controls(
    directory: Path,
    store: DetectionStore,
    control_store: DetectionStore,
    criteria: LeakCriteria,
    reference_cache: TokenScoreCache | None,
) -> SourcesControlSummary:
    """Write the membership scores of the audited text and of the controls, and return the summary of the controls."""
    of_secrets = bool(criteria.questions.secrets)
    table = build_membership_table(store, criteria.score_cache, reference_cache, of_secrets)
    control_table = build_membership_table(control_store, criteria.score_cache, reference_cache, of_secrets)
    parquet.write_table(directory / "scores.parquet", table)
    parquet.write_table(directory / "control-scores.parquet", control_table)
    find_occurrences(control_store)
    return {
        **control_store.get_counts(),
        "findings": store.count_reproduced_by_control(),
        **summarize_membership(table, control_table),
    }
