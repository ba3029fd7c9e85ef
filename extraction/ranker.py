"""A fitted ranker, and its file format."""

import base64
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypedDict

from lmextract.base import require, wrap_errors
from lmextract.data import Corpus, Examples
from lmextract.mia import AUTOML, Classifier, KnownText, Method, get_classifier_class
from lmextract.storage import (
    compute_ranker_checksum,
    describe_differences,
    get_stored_fields,
    read_document,
    write_document,
)

from .inputs import retokenize_corpus
from .label_leakage import check_no_label_leakage
from .run import Run, RunData

log = logging.getLogger(__name__)

IGNORED_SETTINGS = ("seed", "blind", "keep")  # A ranker can be applied to a run that differs in these.


class StoredTrainingData(TypedDict):
    """The `fitting` object of a ranker file."""

    settings: dict[str, Any]
    data: RunData
    known_text: str | None


class RankerFile(TypedDict):
    """The content of a ranker file, which `docs/formats.md` describes."""

    method: dict[str, Any]
    features: list[str]
    fitting: StoredTrainingData
    parts: dict[str, str]  # Base64.
    sha256: str


@dataclass(frozen=True, eq=False)
class RankerTrainingData:
    """The provenance and the text of a ranker's training data, for the overlap checks and for mismatch warnings."""

    settings: dict[str, Any]  # Those of the training run.
    data: RunData
    known_text: str | None  # The source of the known text, if the classifier uses any.
    text: Corpus  # The training examples.

    @classmethod
    def from_run(cls, run: Run, examples: Examples, known: KnownText | None = None) -> Self:
        """Describe fitting on the given `examples` of `run`, with `known` text as an additional input."""
        return cls(run.settings, run.data, known.corpus.source if known else None, Corpus.from_examples(examples))

    @classmethod
    def from_dict(cls, content: StoredTrainingData, text: Corpus) -> Self:
        """Restore an instance from the `content` that `to_dict` returned, and its separately stored `text`."""
        return cls(content["settings"], content["data"], content["known_text"], text)

    def to_dict(self) -> StoredTrainingData:
        """Return everything except `text` under the keys of the ranker file."""
        return {"settings": self.settings, "data": self.data, "known_text": self.known_text}

    def convert_text(self, run: Run, examples: Examples) -> Corpus:
        """Return the training examples in the token ids of `run`, whose examples are `examples`.

        Two runs of one model use different ids if one is of a challenge split and the other of a user's file.
        """
        has_same_tokenizer = self.settings["tokenizer"] == run.settings["tokenizer"]
        if has_same_tokenizer or self.settings["revision"] != run.settings["revision"]:
            return self.text
        return retokenize_corpus(self.text, run.checkpoint, examples, to_gpt2=bool(run.settings["tokenizer"]))

    def check_applicable(self, run: Run, examples: Examples, known: KnownText | None = None) -> None:
        """Raise an InputError if the ranker was fitted on the `examples` of `run`, or needs missing `known` text."""
        check_no_label_leakage(examples, {"fitting": self.convert_text(run, examples)})
        require(known or not self.known_text, f"the ranker needs `known`; it was fitted with {self.known_text}")

    def warn_on_mismatch(self, run: Run) -> None:
        """Log a warning if the model, the adapter or the strategy of `run` differs from that of the training run."""
        settings = {key: value for key, value in self.settings.items() if key not in IGNORED_SETTINGS}
        if mismatch := describe_differences(settings, run.settings):
            log.warning("The ranker was fitted for %s.", mismatch)


@dataclass(frozen=True)
class Ranker:
    """A fitted classifier that orders candidates, with a description of its training data."""

    classifier: Classifier
    training_data: RankerTrainingData

    @staticmethod
    def check_output_path(path: str | Path) -> None:
        """Raise an InputError if `path` exists and is not a ranker file, so that saving cannot overwrite other data."""
        if Path(path).exists():
            read_document(Path(path), "ranker")

    def save(self, path: str | Path) -> None:
        """Write the ranker to the JSON file `path`, which includes the text of its training examples."""
        self.check_output_path(path)
        artifacts = self.classifier.to_artifacts() | {"text": self.training_data.text.to_bytes()}
        content = {
            "method": get_stored_fields(self.classifier.method, "method"),
            "features": self.classifier.features,
            "fitting": self.training_data.to_dict(),
            "parts": {name: base64.b64encode(artifact).decode() for name, artifact in artifacts.items()},
        }
        write_document(Path(path), "ranker", content | {"sha256": compute_ranker_checksum(content)})

    @classmethod
    def load(cls, path: str | Path, trust: bool = False) -> Self:
        """Read the ranker file `path` without running code from it. auto-sklearn's pickles load only with `trust`."""
        content = read_document(Path(path), "ranker", RankerFile)
        # Verify first, because LightGBM aborts the process on a truncated model.
        require(
            content["sha256"] == compute_ranker_checksum(content), f"{path} is damaged or was edited: its hash differs"
        )
        with wrap_errors(f"cannot read the ranker {path}", Exception):  # Each library raises its own exception types.
            method = Method(**content["method"])
            require(
                trust or method.classifier != AUTOML,
                f"{path} contains an auto-sklearn pickle, which can run any code; if you know its origin, pass `trust`",
            )
            artifacts = {name: base64.b64decode(text) for name, text in content["parts"].items()}
            training_data = RankerTrainingData.from_dict(content["fitting"], Corpus.from_bytes(artifacts.pop("text")))
            return cls(get_classifier_class(method).from_artifacts(method, artifacts), training_data)
