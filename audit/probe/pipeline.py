"""The probe: validate the sources, generate without them, and then search them for the outputs."""

import logging
from collections import Counter
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from lmextract.base import ProgressFactory, ignore_progress, require
from lmextract.data import Sources, TextTokenizer, hash_sequences
from lmextract.engine import Backend, Checkpoint, Engine

from ..config import Questions, open_base_model
from ..findings.phrase_matcher import PhraseMatcher
from ..index.builder import IndexBuilder, hash_reading_options
from ..index.chunking import Chunk
from ..index.detection_store import PASSAGE, SPAN
from ..index.score_cache import TokenScoreCache, open_reference_cache
from ..result import Audit
from .config import Stranger
from .matching import ProbeFindings, match_outputs
from .prompts import build_prompts
from .search import BestFirstSearch
from .search_tree import SearchTree
from .tables import build_finding_chunks, build_output_chunks, write_outputs, write_probe_findings

log = logging.getLogger(__name__)

BUDGET_FRACTIONS = (1 / 8, 1 / 4, 1 / 2, 1)  # The summary counts the findings at these fractions of the tokens spent.


class FindingsWithinBudget(TypedDict):
    """An item of the summary's `efforts`: the findings that occurred within the first `tokens_spent` tokens."""

    tokens_spent: int
    secrets: int
    passages: int
    spans: int


@dataclass(frozen=True)
class _MatchingJob:
    """The inputs of the step that follows generation.

    Attributes:
        span_model: The reference, or else an adapter's base model, under which spans are measured.
    """

    index_builder: IndexBuilder
    questions: Questions
    allowlist: PhraseMatcher
    span_model: Checkpoint | None


def run_probe(
    engine: Backend,
    against: Sources | None,
    out: str | Path,
    stranger: Stranger | None = None,
    questions: Questions | None = None,
    seed: int = 0,
    progress: ProgressFactory = ignore_progress,
) -> Audit:
    """Generate from the prompts of `stranger`, search the sources `against` for the outputs, and write to `out`.

    With `against=None`, rank the outputs instead. Repeating the call resumes it, also with a larger budget. A smaller
    budget keeps the outputs of the finished probe.
    """
    output_directory = Path(out)
    stranger = stranger or Stranger()
    questions = questions or Questions()
    _check_options(against, questions)
    stored = Audit.open_if_started(output_directory)
    engine = Audit.apply_stored_dtype(engine, output_directory)
    tokenizer = TextTokenizer(engine.checkpoint)
    allowlist = PhraseMatcher.from_allowlist(questions.allow)
    stored_budget = stored.summary.get("budget", 0) if stored and stored.summary else 0
    prompts, stop_token_ids = build_prompts(stranger, tokenizer)
    search = BestFirstSearch(engine, prompts, stop_token_ids, max(stranger.tokens, stored_budget), seed)
    require(
        not against or questions.min_tokens <= search.max_output_length,
        f"`min_tokens={questions.min_tokens}` is too large: an output has at most {search.max_output_length} tokens",
    )
    audit = _create_audit(search, against, output_directory, questions, allowlist)
    audit.check_resumable()

    with ExitStack() as stack:
        index_builder = None
        if against:
            index_builder = stack.enter_context(
                IndexBuilder(against, tokenizer, questions.build_detector(engine), output_directory)
            )
            index_builder.check_has_matches()
            questions.check_all_read(index_builder.read_stats.skipped)
            audit.settings["text"] = index_builder.digest
        elif stored and stored.has_findings:
            log.info("A list of outputs replaces the findings in %s. Pass `against` to restore them.", output_directory)
        reference = _open_reference(questions, tokenizer, search, index_builder)
        if not stored:
            engine.load_model(search.largest_job)  # A model that fails to load must not leave a directory behind.

        passes_directory = stack.enter_context(audit.open_for_writing())
        tree = search.generate_outputs(passes_directory, progress)
        summary = _summarize_generation(audit, questions, tree, search.budget)
        if index_builder:
            job = _MatchingJob(index_builder, questions, allowlist, reference or open_base_model(engine.checkpoint))
            with _open_scores(engine, job.span_model, passes_directory, questions) as span_scores:
                summary |= _write_findings(job, tree, audit.staging_directory, span_scores, progress)
            write_outputs(audit.staging_directory, tree, tokenizer, None)
        else:
            with _open_scores(engine, reference, passes_directory, questions) as reference_scores:
                if reference_scores:
                    _score_chunks(reference_scores, build_output_chunks(tree), progress)
                    summary["ranked_against"] = "the reference"
                write_outputs(audit.staging_directory, tree, tokenizer, reference_scores)
        audit.summary = summary
    return audit


def _check_options(against: Sources | None, questions: Questions) -> None:
    """Raise `InputError` if `questions` has an option of audits only, or one that needs `against` when that is None."""
    has_audit_options = questions.control or questions.near_draws or questions.limit or questions.decoys
    require(not has_audit_options, "a probe does not take `control`, `near_draws`, `decoys` or `limit`")
    matching_options = {
        "fail_above": questions.fail_above is not None,
        "secrets": questions.secrets,
        "patterns": questions.patterns,
        "values": questions.values,
        "ner": questions.ner,
        "allow": questions.allow,
    }
    for name, is_set in matching_options.items():
        require(against or not is_set, f"`{name}` needs `against`, the training text to search")


def _create_audit(
    search: BestFirstSearch,
    against: Sources | None,
    output_directory: Path,
    questions: Questions,
    allowlist: PhraseMatcher,
) -> Audit:
    """Return the unfinished result of the probe `search`. The hash of the sources `against` is added after indexing."""
    settings = {
        "of": "probe",
        "backend": search.engine.name,
        "prompts": hash_sequences(prompt.token_ids for prompt in search.prompts)[:16],
        "seed": search.seed,
        "text": None,
    }
    if against:
        settings |= hash_reading_options(against, allowlist)
    input_names = {"text": against and str(against), "control": None, "allow": questions.allow and str(questions.allow)}
    return Audit.create(output_directory, search.engine, questions, search.seed, settings, input_names)


def _open_reference(
    questions: Questions, tokenizer: TextTokenizer, search: BestFirstSearch, index_builder: IndexBuilder | None
) -> Checkpoint | None:
    """Return the reference, if any, after checking that it can score the texts of `search` and `index_builder`."""
    if questions.reference is None:
        return None
    token_ids = np.arange(min(len(tokenizer.checkpoint.tokenizer), tokenizer.checkpoint.vocab_size))
    max_chunk_length = max(len(chunk.tokens) for chunk in index_builder.index.iter_chunks()) if index_builder else 0
    return questions.open_scoring_reference(tokenizer, token_ids, max(search.max_sequence_length, max_chunk_length))


def _open_scores(
    engine: Backend, checkpoint: Checkpoint | None, passes_directory: Path, questions: Questions
) -> AbstractContextManager[TokenScoreCache | None]:
    """Open the score cache of `checkpoint` on the device of `engine`. Without a `checkpoint`, yield None."""
    if checkpoint is None:
        return nullcontext()
    sampling = questions.resolve_sampling(engine.checkpoint)
    if not isinstance(engine, Engine):  # vLLM only generates.
        engine.unload_model()
        engine = Engine(checkpoint, engine.device.name, engine.device.dtype)
    return open_reference_cache(passes_directory, engine, checkpoint, sampling)


def _score_chunks(reference_cache: TokenScoreCache, chunks: list[Chunk], progress: ProgressFactory) -> None:
    """Score `chunks` under `reference_cache`, sorted so that those with a common prefix share their computation."""
    with progress("reference", len(chunks), 0) as on_progress:
        reference_cache.score_chunks(sorted(chunks, key=lambda chunk: chunk.token_bytes), on_progress)


def _summarize_generation(audit: Audit, questions: Questions, tree: SearchTree, budget: int) -> dict[str, Any]:
    """Return the summary of a probe that generated `tree` within `budget` and has not matched it with any sources."""
    return {
        "subject": "probe",
        **audit.build_summary_header(questions),
        "prompts": len(tree.prompts),
        "outputs": len(tree.outputs),
        "budget": max(budget, tree.tokens_spent),
        "tokens_spent": tree.tokens_spent,
        "matched": False,
        "ranked_against": "zlib",
        "skipped": {},
        "reference": None,
        "control": None,
    }


def _write_findings(
    job: _MatchingJob, tree: SearchTree, directory: Path, span_scores: TokenScoreCache | None, progress: ProgressFactory
) -> dict[str, Any]:
    """Match the outputs of `tree` with the sources, write the findings to `directory`, and return their summary keys.

    `span_scores` is the score cache of `job.span_model`.
    """
    questions = job.questions
    findings = match_outputs(job.index_builder, tree, questions, job.allowlist, span_scores)
    reference = None if questions.reference is None else span_scores
    if reference:
        _score_chunks(reference, build_finding_chunks(tree, findings), progress)
    write_probe_findings(directory, tree, findings, questions.draw_count, reference)
    span_reference = "reference" if reference else "base model"
    return {
        "matched": True,
        **job.index_builder.summarize_sources(),
        **findings.store.get_counts(),
        "span_reference": span_reference if span_scores else None,
        "efforts": [_count_findings_within(findings, int(part * tree.tokens_spent)) for part in BUDGET_FRACTIONS],
        "reference": {"findings": findings.store.count_reproduced_by_reference()} if reference else None,
    }


def _count_findings_within(findings: ProbeFindings, tokens_spent: int) -> FindingsWithinBudget:
    """Count the `findings` of each category that first occurred within `tokens_spent` tokens."""
    kind_counts = Counter(
        detection.kind
        for detection in findings.store.iter_leaked_detections()
        if findings.get_provenance(detection).tokens_spent <= tokens_spent
    )
    return {
        "tokens_spent": tokens_spent,
        "secrets": kind_counts.total() - kind_counts[PASSAGE] - kind_counts[SPAN],
        "passages": kind_counts[PASSAGE],
        "spans": kind_counts[SPAN],
    }
