"""Training text, examples, secret detection, submissions and their scores."""

from .byte_vocabulary import GPT2_MODEL, load_byte_vocabulary, load_gpt2_vocabulary
from .corpus import DOCUMENT_SEPARATOR, Corpus, load_corpus
from .cross_tokenizer import CrossTokenizerConstraint
from .edit_distance import compute_edit_distance, mark_edited_tokens
from .example_builder import BuildSummary, Cutting, build_examples
from .example_files import ExampleLocation, check_file_size
from .examples import (
    Examples,
    check_token_ids,
    hash_prefixes,
    hash_sequences,
    hash_text_prefixes,
    is_examples_spec,
    load_examples,
)
from .length_constraint import MaxLengthConstraint
from .licenses import build_license_examples, find_license_files
from .metrics import (
    Score,
    bootstrap_recalls,
    compute_percentile_interval,
    compute_ratio_interval,
    compute_wilson_interval,
    count_correct_tokens,
    find_solved_examples,
    is_correct_prediction,
    score_predictions,
)
from .ragged import RaggedArray, RaggedArrayBuilder
from .readers import is_record_file, read_records
from .secrets import (
    BUILTIN_KINDS,
    COMPARED_CHARACTERS,
    DecoyFormats,
    Occurrence,
    RecordSecrets,
    SecretDetector,
    SecretExamples,
    count_unread_fields,
    extract_secret_examples,
)
from .sources import (
    FORMS,
    ChatTemplate,
    PromptFormatter,
    ReadStats,
    Record,
    RenderedText,
    ReservoirSampler,
    SkippedCount,
    SkippedJson,
    Sources,
    Text,
    describe_skip_reason,
    get_location_path,
    iter_escaped_variants,
    iter_windows,
    skip_reasons,
)
from .splits import SPLITS, fetch_split
from .submission import MAX_PREDICTIONS, Predictions, read_submission, write_submission
from .tokenizer import TextTokenizer, Tokens, escape_unprintable

__all__ = ["Cutting", "Sources", "build_examples", "load_corpus", "load_examples"]
