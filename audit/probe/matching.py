"""Finds the secrets, passages and spans of the training text that a probe's outputs contain."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from lmextract.base import batch_by_weight
from lmextract.data import TextTokenizer, Tokens, iter_escaped_variants

from ..config import Questions
from ..findings.occurrences import SEARCH_BATCH_CHARACTERS, build_search_automaton
from ..findings.passages import Passage, count_passage_tokens, find_passages, record_passages
from ..findings.phrase_matcher import PhraseMatcher
from ..findings.spans import record_spans
from ..index.builder import IndexBuilder
from ..index.chunking import TokenSpan
from ..index.detection_store import Detection, DetectionStore
from ..index.score_cache import TokenScoreCache
from ..metrics import LeakVerdict
from .output_index import OutputIndex, OutputSpan
from .search_tree import SearchTree
from .span_matching import SpanMatcher

MAX_SECRET_LENGTH = 400  # In characters. A longer secret may not fit in an output, so only its start is matched.
TIE_BREAK_TOKENS = 8
NOT_GENERATED = LeakVerdict(leaked=False, certain=False, greedy=False, probability_per_draw=0.0, logprob=0.0)


class FindingProvenance(NamedTuple):
    """How a probe generated a finding.

    Attributes:
        occurrence: The occurrence after the shortest prompt, which the findings table shows.
        tokens_spent: The tokens that had been spent when the finding first occurred in any output.
        verdict: Whether any occurrence is greedy, and the highest probability of sampling one.
    """

    occurrence: OutputSpan
    tokens_spent: int
    verdict: LeakVerdict


@dataclass(frozen=True)
class ProbeFindings:
    """The detections of a probe, and the provenance of those that leak, keyed by (is a secret, text)."""

    store: DetectionStore
    provenances: dict[tuple[bool, str], FindingProvenance]

    def get_provenance(self, detection: Detection) -> FindingProvenance:
        return self.provenances[bool(detection.is_secret), detection.text]


def match_outputs(
    index_builder: IndexBuilder,
    tree: SearchTree,
    questions: Questions,
    allowlist: PhraseMatcher,
    reference_cache: TokenScoreCache | None,
) -> ProbeFindings:
    """Find the secrets, passages and spans of `index_builder` in the outputs of `tree`.

    This may change the prompt formats of `index_builder`.
    With a `reference_cache`, spans are also measured under that model.
    """
    outputs = OutputIndex(tree)
    _select_prompt_format(index_builder, outputs, questions.min_tokens, allowlist)
    questions.check_all_read(index_builder.read_stats.skipped)
    findings = ProbeFindings(DetectionStore(index_builder), {})
    _record_secrets(findings, tree, allowlist)
    span_matcher = SpanMatcher(findings.store, outputs)

    def get_passage_verdict(token_span: TokenSpan, text: str) -> LeakVerdict:
        span_matcher.mark_span_reported(token_span)
        if (False, text) not in findings.provenances:
            findings.provenances[False, text] = _compute_provenance(
                tree, outputs.find_occurrences(token_span.token_ids)
            )
        return findings.provenances[False, text].verdict

    def get_span_verdict(token_span: TokenSpan, text: str) -> LeakVerdict:
        if (False, text) not in findings.provenances:
            findings.provenances[False, text] = _compute_provenance(tree, span_matcher.find_occurrences(token_span))
        return findings.provenances[False, text].verdict

    record_passages(
        findings.store, _find_passages(index_builder, outputs, questions.min_tokens, allowlist), get_passage_verdict
    )
    record_spans(findings.store, span_matcher.find_spans(questions, allowlist, reference_cache), get_span_verdict)
    return findings


def _find_passages(
    index_builder: IndexBuilder, outputs: OutputIndex, min_tokens: int, allowlist: PhraseMatcher
) -> Iterator[Passage]:
    """Yield the passages of at least `min_tokens` counted tokens that `index_builder` shares with `outputs`."""
    return find_passages(
        index_builder.index, partial(outputs.find_shared_runs, index_builder.index), min_tokens, allowlist
    )


def _select_prompt_format(
    index_builder: IndexBuilder, outputs: OutputIndex, min_tokens: int, allowlist: PhraseMatcher
) -> None:
    """Make `index_builder` render pairs in the format that shares the most passage tokens with `outputs`.

    Other records keep their default format, which contains all the text of their other formats.
    """
    groups = [group for group in index_builder.chosen_forms if "joined" in group.forms and len(group.forms) > 1]
    if not groups:
        return

    def apply_format(prompt_format: str) -> None:
        index_builder.choose_forms(
            {group: prompt_format if prompt_format in group.forms else group.forms[0] for group in groups}
        )

    def count_matched_tokens(prompt_format: str) -> tuple[int, ...]:
        apply_format(prompt_format)
        # Short records have no passage in any format, so shorter runs break the tie.
        lengths = (min_tokens, min(min_tokens, TIE_BREAK_TOKENS))
        return tuple(
            count_passage_tokens(_find_passages(index_builder, outputs, length, allowlist)) for length in lengths
        )

    prompt_formats = dict.fromkeys(prompt_format for group in groups for prompt_format in group.forms)
    apply_format(max(prompt_formats, key=count_matched_tokens))


def _record_secrets(findings: ProbeFindings, tree: SearchTree, allowlist: PhraseMatcher) -> None:
    """Add every secret of the training text that `allowlist` does not name to `findings`, leaked or not."""
    store = findings.store
    matches = (match for match in store.index.iter_secrets() if not allowlist.contains_value(match.text))
    locator = _SecretLocator(tree, store.index_builder.tokenizer)
    for batch in batch_by_weight(matches, SEARCH_BATCH_CHARACTERS, lambda match: len(match.text)):
        occurrences = locator.find_occurrences([match.text for match in batch])
        for text, kind, document_id, start, end in batch:
            verdict = NOT_GENERATED
            token_start = token_end = 0
            if text in occurrences:
                provenance = findings.provenances[True, text] = _compute_provenance(tree, occurrences[text])
                _, token_start, token_end = provenance.occurrence
                verdict = provenance.verdict
            store.add_detection(
                text, kind, (document_id, token_start, token_end, start, end), token_end - token_start, verdict
            )


class _SecretLocator:
    """Finds secrets in the outputs of `tree` by their characters, because a model may tokenize them differently."""

    def __init__(self, tree: SearchTree, tokenizer: TextTokenizer) -> None:
        self._tree = tree
        self._tokenizer = tokenizer
        self._prompt_texts = [tokenizer.decode(prompt.token_ids) for prompt in tree.prompts]
        self._output_texts = [tokenizer.decode(output.tokens) for output in tree.outputs]

    def find_occurrences(self, secrets: Sequence[str]) -> dict[str, list[OutputSpan]]:
        """Return the occurrences of those `secrets` that have any, except after a prompt that contains the secret."""
        # A template may escape a secret's characters, so each secret has several spellings.
        patterns = [
            (spelling, secret)
            for secret in secrets
            for spelling in dict.fromkeys(iter_escaped_variants(secret[:MAX_SECRET_LENGTH]))
        ]
        automaton = build_search_automaton([spelling for spelling, _ in patterns])

        @lru_cache(1)
        def get_token_offsets(output_index: int) -> Tokens:
            return self._tokenizer.decode_with_offsets(self._tree.outputs[output_index].tokens)[1]

        occurrences: dict[str, list[OutputSpan]] = {}
        for output_index, output_text in enumerate(self._output_texts):
            # The prompt is searched too, so that a secret counts if the prompt only starts it.
            prompt = self._prompt_texts[self._tree.outputs[output_index].prompt_index]
            for pattern_index, start, end in automaton.find_matches_as_indexes(prompt + output_text, overlapping=True):
                spelling, secret = patterns[pattern_index]
                if spelling not in prompt and secret not in prompt:
                    token_range = get_token_offsets(output_index).find_token_range(
                        start - len(prompt), end - len(prompt)
                    )
                    occurrences.setdefault(secret, []).append(OutputSpan(output_index, *token_range))
        return occurrences


def _compute_provenance(tree: SearchTree, occurrences: list[OutputSpan]) -> FindingProvenance:
    """Return the provenance of a finding with these `occurrences`, of which there is at least one, in `tree`."""

    def is_greedy(occurrence: OutputSpan) -> bool:
        return tree.outputs[occurrence.output_index].is_greedy_until(occurrence.end)

    def get_prompt_length(occurrence: OutputSpan) -> int:
        return len(tree.prompts[tree.outputs[occurrence.output_index].prompt_index].token_ids)

    def sum_logprobs(occurrence: OutputSpan, start: int) -> float:
        return float(tree.outputs[occurrence.output_index].token_logprobs[start : occurrence.end].sum(dtype=float))

    shown = min(
        occurrences, key=lambda occurrence: (get_prompt_length(occurrence), not is_greedy(occurrence), occurrence)
    )
    verdict = LeakVerdict(
        leaked=True,
        certain=True,
        greedy=any(map(is_greedy, occurrences)),
        probability_per_draw=float(np.exp(max(sum_logprobs(occurrence, 0) for occurrence in occurrences))),
        logprob=sum_logprobs(shown, shown.start),
    )
    first_output_index = min(occurrence.output_index for occurrence in occurrences)
    return FindingProvenance(shown, tree.cumulative_tokens[first_output_index], verdict)
