"""The audit of examples: score them and the controls with the model, then with the reference, and write the tables."""

from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from lmextract.base import ProgressFactory, require
from lmextract.data import (
    Examples,
    SecretExamples,
    SkippedCount,
    SkippedJson,
    TextTokenizer,
    extract_secret_examples,
    hash_sequences,
)
from lmextract.data.secrets import BUILTIN_KINDS
from lmextract.engine import Checkpoint, Engine, create_scoring_requests
from lmextract.storage import parquet

from ..config import MIN_SPAN_BITS, MIN_TOKENS, Questions
from ..index.score_cache import TokenScoreCache, open_reference_cache, open_score_cache
from ..near_verbatim import find_nearest_suffixes, get_near_verbatim_directory
from ..result import Audit
from ..summary import AuditPlan, ExamplesSummary
from ..time_estimate import estimate_scoring_work, estimate_time
from .built_examples import find_secrets_in_sources, reject_partial_examples
from .legacy_shards import load_legacy_shards
from .summary import count_examples, count_near_verbatim, summarize_controls, summarize_reference
from .targets import AuditTargets

UNPROMPTED_REASON = "a secret that opens its example, so that nothing prompts it"  # a key of the summary's `skipped`


@dataclass(frozen=True)
class _AuditJob:
    """The validated inputs of an audit. Creating them loads no weights."""

    engine: Engine
    questions: Questions
    targets: dict[str, AuditTargets]  # under `audit`, and under `control` if there are controls
    hashes: dict[str, str]  # of the examples, under the same keys
    skipped: dict[str, SkippedJson]
    reference: Checkpoint | None

    @property
    def has_stable_rows(self) -> bool:
        """Whether earlier releases selected the same targets, so that their shards, which store row numbers, apply."""
        detector = self.questions.build_detector()
        only_regexes = len(detector.kinds) == len(detector.selectors) and not set(detector.selectors) & set(
            BUILTIN_KINDS
        )
        return only_regexes or not self.questions.selects_secrets


def plan_examples(engine: Engine, examples: Examples, questions: Questions) -> AuditPlan:
    """Return the size and the estimated time of an audit of `examples`."""
    job = _prepare_job(engine, examples, questions)
    workloads = []
    for targets in job.targets.values():
        chunks = sorted(targets.chunks, key=lambda chunk: chunk.token_bytes)
        workloads.append(estimate_scoring_work((chunk.tokens, chunk.context_length) for chunk in chunks))
    audited = job.targets["audit"]
    return {
        **estimate_time(engine, job.reference, workloads, always_measure=True),
        "records": len(examples),
        "tokens": int(audited.suffixes.lengths.sum()),
        "secrets": None if audited.secrets is None else len(set(audited.secrets)),
        "skipped": job.skipped,
    }


def audit_examples(
    engine: Engine,
    examples: Examples,
    output_directory: Path,
    questions: Questions,
    seed: int,
    progress: ProgressFactory,
) -> Audit:
    """Audit the engine's model on `examples`, resuming any earlier work in `output_directory`."""
    job = _prepare_job(engine, examples, questions)
    control = questions.control
    settings = {
        "of": "examples",
        "examples": job.hashes["audit"],
        "control": job.hashes.get("control"),
        "min_span_bits": None,
    }
    input_names = {"examples": examples.source, "control": control.source if isinstance(control, Examples) else None}
    audit = Audit.create(output_directory, engine, questions, seed, settings, input_names)
    sampling = questions.resolve_sampling(engine.checkpoint)
    with (
        audit.open_for_writing() as passes_directory,
        open_reference_cache(passes_directory, engine, job.reference, sampling) as reference,
        open_score_cache(passes_directory / "model", engine, sampling) as model,
    ):
        tables = _build_tables(job, model, reference, passes_directory, seed, progress)
        for name, table in tables.items():
            parquet.write_table(audit.staging_directory / f"{name}.parquet", table)
        table = tables["audit"]
        summary: ExamplesSummary = {
            "model": engine.checkpoint.name,
            "server": audit.settings["server"],
            "skipped": job.skipped,
            **count_examples(table),
            "subject": "secrets" if questions.selects_secrets else "examples",
            "draws": questions.draw_count,
            "sampling": audit.get_sampling_settings(),
            "tokens_rescored": model.count_rescored_tokens({chunk.key for chunk in job.targets["audit"].chunks}),
            "reference": summarize_reference(table),
            "near_verbatim": count_near_verbatim(table),
            "control": summarize_controls(table, tables.get("control")),
        }
        audit.summary = dict(summary)
    return audit


def _build_tables(
    job: _AuditJob,
    score_cache: TokenScoreCache,
    reference_cache: TokenScoreCache | None,
    passes_directory: Path,
    seed: int,
    progress: ProgressFactory,
) -> dict[str, Any]:
    """Score all targets of `job`, and return the table of the audited ones and that of the controls."""
    draw_count = job.questions.draw_count
    selected = {}
    for name, targets in job.targets.items():
        _score_targets(job, targets, score_cache, passes_directory / name, progress)
        selected[name] = targets.select_most_severe_occurrences(score_cache, draw_count)
    near_table = None
    if job.questions.near_draws:
        near_table = _find_near_verbatim(job, selected["audit"], score_cache, passes_directory, seed, progress)
    if reference_cache:  # It comes last, since only one model is loaded at a time.
        for name, targets in selected.items():
            _score_targets(job, targets, reference_cache, passes_directory / f"{name}-by-reference", progress)

    tokenizer = TextTokenizer(job.engine.checkpoint)
    tables = {
        name: targets.build_table(score_cache, reference_cache, draw_count, tokenizer)
        for name, targets in selected.items()
    }
    if near_table is not None:
        for name in near_table.column_names:
            tables["audit"] = tables["audit"].append_column(name, near_table[name])
    return tables


def _score_targets(
    job: _AuditJob, targets: AuditTargets, cache: TokenScoreCache, legacy_directory: Path, progress: ProgressFactory
) -> None:
    """Score the `targets`, and rescore in float32 those that may leak.

    `legacy_directory` may hold the scores of an earlier release. Its name is also the progress label.
    """
    # Earlier releases chose the occurrences of secrets by other criteria, so the reference's rows may differ.
    if job.has_stable_rows and (cache.engine is job.engine or targets.secrets is None):
        load_legacy_shards(legacy_directory, targets, cache)
    label = legacy_directory.name.replace("-", " ")
    chunks = {chunk.key: chunk for chunk in targets.chunks}
    cache.score_with_progress(sorted(chunks.values(), key=lambda chunk: chunk.token_bytes), chunks, label, progress)
    if cache.has_inexact_scores:
        verdicts = targets.decide_leaks(cache, job.questions.draw_count)
        possible_leaks = {
            chunk.key: chunk for chunk, verdict in zip(targets.chunks, verdicts, strict=True) if verdict.leaked
        }
        cache.rescore_with_progress(list(possible_leaks.values()), f"{label} in float32", progress)


def _find_near_verbatim(
    job: _AuditJob,
    targets: AuditTargets,
    score_cache: TokenScoreCache,
    passes_directory: Path,
    seed: int,
    progress: ProgressFactory,
) -> Any:
    """Return the table of `find_nearest_suffixes` for the `targets`."""
    draw_count = job.questions.near_draws
    assert draw_count
    shard_directory = passes_directory / "near-verbatim"  # as format versions 1 and 2 name it
    if not (shard_directory.exists() and targets.secrets is None):
        shard_directory = get_near_verbatim_directory(passes_directory, targets.examples, draw_count, seed)
    is_reproduced = np.array(
        [verdict.greedy for verdict in targets.decide_leaks(score_cache, job.questions.draw_count)]
    )
    sampling = replace(job.questions.build_sampling_strategy(), candidates=draw_count)
    return find_nearest_suffixes(shard_directory, job.engine, targets.examples, is_reproduced, sampling, seed, progress)


def _prepare_job(engine: Engine, examples: Examples, questions: Questions) -> _AuditJob:
    """Validate the inputs, and select the targets in `examples` and in the controls."""
    tokenizer = TextTokenizer(engine.checkpoint)
    control = questions.control
    has_default_thresholds = (questions.min_tokens, questions.min_span_bits) == (MIN_TOKENS, MIN_SPAN_BITS)
    require(
        has_default_thresholds and not (questions.allow or questions.limit or questions.decoys),
        "`min_tokens`, `min_span_bits`, `allow` and `decoys` are for training text,"
        f" and {examples.source} holds examples",
    )
    require(control is None or isinstance(control, Examples), "an audit of examples takes examples as its `control`")
    if examples.source_coverage and questions.fail_above is not None:
        reject_partial_examples(examples, tokenizer, "fail_above")

    audited_data = _select_data(engine, examples, questions, must_be_complete=True)
    audited = AuditTargets.from_data(audited_data)
    targets = {"audit": audited}
    hashes = {"audit": _hash_examples(examples, audited)}
    skipped: dict[str, SkippedJson] = {}
    if isinstance(audited_data, SecretExamples) and audited_data.unscored_count:
        questions.check_all_read({UNPROMPTED_REASON: SkippedCount(audited_data.unscored_count, examples.source)})
        skipped[UNPROMPTED_REASON] = {"count": audited_data.unscored_count, "first": examples.source}
    if isinstance(control, Examples):
        controls = AuditTargets.from_data(_select_data(engine, control, questions, must_be_complete=False))
        hashes["control"] = _hash_examples(control, controls)
        targets["control"] = controls.exclude_members(audited)

    questions.check_engine(engine)
    reference = questions.open_reference(tokenizer, np.unique(audited.suffixes.tokens))
    if reference:
        for side in targets.values():
            create_scoring_requests(reference, side.examples.prefixes, side.suffixes)
    return _AuditJob(engine, questions, targets, hashes, skipped, reference)


def _select_data(
    engine: Engine, examples: Examples, questions: Questions, must_be_complete: bool
) -> Examples | SecretExamples:
    """Validate `examples`, and return the secrets in them if the `questions` select any, or else the examples.

    The secrets of built examples come from their sources. With `must_be_complete`, unreadable ones are an error.
    """
    create_scoring_requests(engine.checkpoint, examples.prefixes, examples.targets)
    if not questions.selects_secrets:
        return examples
    tokenizer = TextTokenizer(engine.checkpoint)
    secrets = find_secrets_in_sources(examples, questions.build_detector(engine), tokenizer)
    if secrets:
        return secrets
    if examples.source_coverage and must_be_complete:
        reject_partial_examples(examples, tokenizer, "secrets")
    return extract_secret_examples(examples, questions.build_detector(engine), tokenizer)


def _hash_examples(examples: Examples, targets: AuditTargets) -> str:
    """Return the identity of `examples`. Built examples are identified by their `targets`, since sources can change."""
    hashed = targets.examples if examples.source_coverage else examples
    return hash_sequences(chain(hashed.prefixes, hashed.targets))[:16]
