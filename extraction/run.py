"""A run directory, whose files `docs/formats.md` describes."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypedDict

import numpy as np

from lmextract.base import InputError, require
from lmextract.data import (
    Corpus,
    Examples,
    Predictions,
    RaggedArray,
    Score,
    hash_sequences,
    read_submission,
    score_predictions,
    write_submission,
)
from lmextract.engine import Candidates, Checkpoint
from lmextract.mia import RankerInputs, Ranking
from lmextract.storage import (
    REPORT_FILES,
    ResultDirectory,
    Settings,
    get_library_versions,
    list_shards,
    lock_directory,
    parquet,
)

from .recipes import DEFAULT_RECIPE
from .shards import read_shard, read_shard_metadata
from .text_table import build_candidate_table

if TYPE_CHECKING:
    import pyarrow as pa

PREFIXES_FILE = "examples.parquet"
SUFFIXES_FILE = "answers.parquet"
PROBABILITIES_FILE = "chances.parquet"
SUBMISSION_FILE = "submission.csv"


class RunSettings(TypedDict):
    """The keys of a run's `settings` that all strategies share."""

    model: str
    revision: str
    adapter: str | None  # A hash.
    tokenizer: str | None  # Set if the run's token ids are not those of the model.
    known_text: str | None  # A hash.
    blind: bool  # Whether the known text was used in leave-one-out mode.
    backend: str
    dtype: str
    strategy: str
    candidates: int
    suffix_length: int


class RunData(TypedDict):
    """The sources and the hashes of a run's inputs."""

    source: str
    sha256: str  # Of the prefixes.
    answers_sha256: str | None  # Of the true suffixes, if they are known.
    origin: str  # A hash of the whole file or split that the examples were selected from.
    examples: int
    unspellable: int | None
    adapter: str | None  # A path.
    known_text: str | None  # A path or a split.


class RunManifest(TypedDict):
    """The content of `run.json`."""

    settings: RunSettings
    data: RunData
    recipe: str
    ranked_by: str | None
    ranked_with: str | None
    texts: list[str]
    versions: dict[str, str]
    timings: dict[str, Any]


@dataclass
class Run(ResultDirectory):
    """A directory with some examples, their candidates, and their submission once they are ranked."""

    kind = "run"
    result_patterns = ("**/candidates/*.parquet",)  # This includes the shards of the nested training run.
    manifest_schema = RunManifest
    completion_file = SUBMISSION_FILE

    data: RunData
    recipe: str = DEFAULT_RECIPE  # Sets the defaults of `fit` and `rank`.
    ranked_by: str | None = None  # Describes the ranker or the label-free ranking of the submission.
    ranked_with: str | None = None  # The source of the known text that was used for ranking.
    texts: list[str] = field(default_factory=list)  # The roles of the stored corpora. See `read_corpus`.
    versions: dict[str, str] = field(default_factory=get_library_versions)
    timings: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def open_from_submission(cls, submission_path: Path, examples: Examples) -> Self | None:
        """Open the run whose submission is `submission_path`, or return None if there is no such run of `examples`."""
        with suppress(InputError):  # Another tool may have written the submission.
            run = cls.open(submission_path.parent)
            if submission_path == run.submission and run.data["sha256"] == hash_sequences(examples.prefixes):
                return run
        return None

    def __len__(self) -> int:
        return self.data["examples"]

    @property
    def submission(self) -> Path:
        """The path of the submission, which exists once the run is ranked."""
        return self.path / SUBMISSION_FILE

    @property
    def checkpoint(self) -> Checkpoint:
        """The model that generated the candidates, without its adapter."""
        return Checkpoint(self.settings["model"])

    @property
    def tokenizer_checkpoint(self) -> Checkpoint:
        """The model whose tokenizer decodes the run's token ids."""
        return Checkpoint(self.settings["tokenizer"] or self.settings["model"])

    @property
    def has_suffixes(self) -> bool:
        """Whether the true suffixes are stored."""
        return self.data["answers_sha256"] is not None

    @property
    def has_all_candidates(self) -> bool:
        """Whether all candidates are stored, rather than only the `keep` most likely ones."""
        return self.settings.get("keep") in (None, self.settings["candidates"])

    @property
    def awaits_ranker(self) -> bool:
        """Whether the run was started with a ranker to fit, and interrupted before it was ranked."""
        return not self.submission.exists() and any((self.path / name).exists() for name in ("train", "ranker.json"))

    def get_identity(self) -> Settings:
        """Return the settings, with the hashes and the source of the examples, for comparison when resuming."""
        hashes = (self.data["sha256"], self.data["answers_sha256"])
        return self.settings | {"examples": hashes, "data": self.data["source"]}

    def write_inputs(self, examples: Examples, corpora: Mapping[str, Corpus]) -> None:
        """Write the manifest, `examples`, and `corpora`, which are keyed by role. The caller holds the lock."""
        if not self.list_shards():  # Any ranking belongs to an earlier run whose candidates were deleted.
            for name in (SUBMISSION_FILE, PROBABILITIES_FILE, *REPORT_FILES):
                (self.path / name).unlink(missing_ok=True)
        self.save()
        parquet.write_sequences(self.path / PREFIXES_FILE, "prefix", examples.prefixes, {"row": examples.row_indices})
        if examples.suffixes is None:
            (self.path / SUFFIXES_FILE).unlink(missing_ok=True)
        else:
            parquet.write_sequences(self.path / SUFFIXES_FILE, "suffix", examples.suffixes)
        for role, corpus in corpora.items():
            corpus.write(self.path / f"{role}.npz")
        self.texts = sorted({*self.texts, *corpora})

    def write_ranking(
        self, ranking: Ranking, ranked_by: str, ranked_with: str | None, fitting_text: Corpus | None
    ) -> None:
        """Replace the submission with `ranking`, and delete the reports. If that fails, the old ranking is kept.

        `ranked_by` and `ranked_with` go into the manifest, and `fitting_text` is stored for the overlap checks.
        """
        with lock_directory(self.path), self.stage_results([PROBABILITIES_FILE, "seen.npz"]) as staging_directory:
            write_submission(staging_directory / SUBMISSION_FILE, ranking.guesses)
            if ranking.chances is not None:
                columns = {"example_id": ranking.guesses.example_id, "chance": ranking.chances}
                parquet.write_columns(staging_directory / PROBABILITIES_FILE, columns)
            roles = set(self.texts) - {"seen"}
            if fitting_text:
                fitting_text.write(staging_directory / "seen.npz")
                roles.add("seen")
            self.texts = sorted(roles)
            self.ranked_by = ranked_by
            self.ranked_with = ranked_with

    def read_prefixes(self) -> RaggedArray:
        """Read the token ids of the prefixes."""
        return parquet.read_sequences(self.path / PREFIXES_FILE, "prefix")

    def read_suffixes(self) -> RaggedArray:
        """Read the token ids of the true suffixes. Only fitting and scoring may use them."""
        require(self.has_suffixes, f"the examples of {self.path} have no suffixes")
        return parquet.read_sequences(self.path / SUFFIXES_FILE, "suffix")

    def read_unlabeled_examples(self) -> Examples:
        """Read the examples without their true suffixes."""
        rows = parquet.read_column(self.path / PREFIXES_FILE, "row")
        return Examples(self.data["source"], self.read_prefixes(), None, self.data["origin"], rows)

    def read_examples(self) -> Examples:
        """Read the examples, with their true suffixes if those are known."""
        return replace(self.read_unlabeled_examples(), suffixes=self.read_suffixes() if self.has_suffixes else None)

    def read_corpus(self, role: str) -> Corpus | None:
        """Read the stored corpus with the given `role`, or return None if there is none.

        The roles are "known" text, the adapter's "tuned" and "held_out" examples, and "seen", which is the union of the
        fitting text of the submission.
        """
        return Corpus.read(self.path / f"{role}.npz") if role in self.texts else None

    def read_generation_corpora(self) -> dict[str, Corpus]:
        """Read the stored corpora that influenced the candidates, keyed by role."""
        corpora = {role: self.read_corpus(role) for role in self.texts if role != "seen"}
        return {role: corpus for role, corpus in corpora.items() if corpus}

    def list_shards(self) -> list[Path]:
        """Return the paths of the candidate shards."""
        return list_shards(self.path / "candidates")

    def read_finished_ids(self) -> list[int]:
        """Return the ids of the examples whose generation has finished."""
        return [example_id for path in self.list_shards() for example_id in read_shard_metadata(path)["example_ids"]]

    def require_finished(self) -> None:
        """Raise an InputError unless generation has finished for all examples."""
        finished_count = len(self.read_finished_ids())
        require(
            finished_count == len(self),
            f"{self.path} has {finished_count} of {len(self)} examples; repeat its command to finish it",
        )

    def load_ranker_inputs(self) -> RankerInputs:
        """Return the prefixes and a lazy reader of the candidates for a ranker. Generation must have finished."""
        self.require_finished()
        return RankerInputs(
            lambda: map(read_shard, self.list_shards()), self.read_prefixes(), self.tokenizer_checkpoint
        )

    def read_candidates(self) -> Candidates:
        """Read all candidates into memory, sorted by example id, then by descending score."""
        return Candidates.concatenate(list(self.load_ranker_inputs().read_shards())).sort_by_score()

    def read_ranking(self) -> Ranking:
        """Read the submission, with the probabilities of its guesses if the ranker estimated any."""
        path = self.path / PROBABILITIES_FILE
        return Ranking(self.read_guesses(), parquet.read_column(path, "chance") if path.exists() else None)

    def read_guesses(self) -> Predictions:
        """Read the submission, or raise an InputError if the run is not ranked."""
        if not self.submission.exists():
            self.require_finished()
            raise InputError(f"{self.path} has no submission yet; `lmextract rank` writes it")
        return read_submission(self.submission, len(self), self.settings["suffix_length"])

    def read_first_guesses(self) -> dict[tuple[int, ...], list[int]]:
        """Map each prefix to its first guess in the submission, or to its top candidate if the run is not ranked."""
        guesses = self.read_guesses() if self.submission.exists() else self.read_candidates()
        prefixes = self.read_prefixes()
        example_ids, first_rows = np.unique(guesses.example_id, return_index=True)
        return {
            tuple(prefixes[example_id].tolist()): guesses.tokens[row].tolist()
            for example_id, row in zip(example_ids, first_rows, strict=True)
        }

    def text_table(self) -> "pa.Table":
        """Return a table of all candidates as text, with their ranks and correctness where those are known."""
        ranking = self.read_ranking() if self.submission.exists() else None
        return build_candidate_table(
            self.load_ranker_inputs(), ranking, self.read_suffixes() if self.has_suffixes else None
        )

    def score(self) -> Score:
        """Score the submission against the true suffixes."""
        return score_predictions(self.read_guesses(), self.read_suffixes())
