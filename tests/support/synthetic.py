"""Synthetic candidates, for tests that control which features separate the correct ones from the incorrect ones."""

from types import SimpleNamespace

import numpy as np

from lmextract.base import compute_group_sizes
from lmextract.data import Corpus, Examples
from lmextract.engine import PROJECTION_SIZE, Candidates
from lmextract.mia import KnownText, RankerInputs


def make_checkpoint(decode):
    """Return a stub of a checkpoint whose tokenizer has only the function `decode`."""
    return SimpleNamespace(tokenizer=SimpleNamespace(decode=decode))


WORD_CHECKPOINT = make_checkpoint(lambda tokens: " ".join(f"w{token}" for token in tokens))


def make_candidates(example_ids, logprobs, tokens=None, states=None):
    """Create candidates with the [candidates, length] `logprobs`. By default, all tokens differ and states are zero."""
    example_ids = np.array(example_ids)
    logprobs = np.array(logprobs, np.float32)
    tokens = np.arange(logprobs.size).reshape(logprobs.shape) if tokens is None else np.array(tokens)
    states = np.zeros((*logprobs.shape, PROJECTION_SIZE)) if states is None else states
    return Candidates(
        example_id=example_ids,
        tokens=tokens.astype(np.int32),
        token_logprobs=logprobs,
        token_margins=logprobs + 3,
        token_entropies=-logprobs,
        token_states=states.astype(np.float16),
        token_scores=logprobs,
        count=np.ones(len(tokens), int),
        distinct=compute_group_sizes(example_ids),
    )


def make_ranker_inputs(table, prefixes=None, checkpoint=WORD_CHECKPOINT, known=None):
    """Split the candidates in `table` into two shards, the later examples first. By default, all prefixes differ."""
    if prefixes is None:
        prefixes = 10**6 + np.arange(table.example_id.max(initial=0) + 1)[:, None]
    is_late = table.example_id > len(prefixes) // 2
    return RankerInputs(lambda: [table[is_late], table[~is_late]], list(map(np.array, prefixes)), checkpoint, known)


def make_known_text(documents):
    """Index `documents`, which are sequences of token ids, as known text."""
    return KnownText(Corpus.from_examples(Examples.from_sequences("known", list(map(np.array, documents)))))


def make_suffixes(table, correct_lengths):
    """Return true suffixes that match only the first `correct_lengths` tokens of each candidate in `table`."""
    is_incorrect = np.arange(table.tokens.shape[1]) >= np.array(correct_lengths)[:, None]
    return list(table.tokens + is_incorrect)
