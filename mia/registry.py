"""Selection of the classifier class for a `Method`, and checks of its requirements."""

from lmextract.base import require
from lmextract.engine import Checkpoint

from .config import AUTOML, STEPWISE, Method
from .paper.automl import AutoMLClassifier, install_automl
from .paper.classifier import SklearnClassifier
from .paper.estimators import ESTIMATORS
from .paper.table import require_embedding_extra
from .stepwise.classifier import StepwiseClassifier

# Each has `method`, `features`, `fit`, `rank`, `to_artifacts` and `from_artifacts`.
Classifier = StepwiseClassifier | SklearnClassifier | AutoMLClassifier

_CLASSIFIER_CLASSES: dict[str, type[Classifier]] = {STEPWISE: StepwiseClassifier, AUTOML: AutoMLClassifier}


def get_classifier_class(method: Method) -> type[Classifier]:
    """Return the class that implements `method.classifier`."""
    return _CLASSIFIER_CLASSES.get(method.classifier, SklearnClassifier)


def prepare_method(method: Method, checkpoint: Checkpoint | None = None, example_count: int = 0) -> None:
    """Install or verify the requirements of `method`, so that it does not fail after a long generation job.

    These include the tokenizer of `checkpoint`, for text features, and support for `example_count` training examples.
    """
    if estimator := ESTIMATORS.get(method.classifier):
        require(
            example_count <= estimator.max_examples,
            f"{method.classifier} fits at most {estimator.max_examples:,} examples, not {example_count:,}",
        )
    if checkpoint and method.text_features != "none":
        checkpoint.tokenizer.decode([])  # Raises an InputError if the model has no tokenizer.
    if method.text_features == "mpnet":
        require_embedding_extra()
    if method.classifier == AUTOML:
        install_automl()
