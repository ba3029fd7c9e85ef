"""Membership inference: rankers that order candidate suffixes, and scores that identify training text."""

from .calibration import compute_calibration_error
from .config import AUTOML, CLASSIFIERS, STEPWISE, TEXT_FEATURES, Method
from .exposure import HIGH_EXPOSURE_BITS, estimate_exposure
from .inputs import RankerInputs
from .label_free import CONFIDENCE_WEIGHTS, fit_confidence_weights, rank_by_confidence, rank_by_loss
from .ngram_index import NgramIndex
from .paper.automl import AutoMLUnavailableError
from .paper.classifier import PaperClassifier
from .paper.table import ExampleFeatureTable, select_lowest_loss_candidates
from .ranking import Ranking
from .registry import Classifier, get_classifier_class, prepare_method
from .retrieval.known_text import KnownText
from .retrieval.substring_index import SubstringIndex
from .scores import (
    FALSE_POSITIVE_RATES,
    MEMBERSHIP_SCORES,
    compute_membership_scores,
    compute_reference_scores,
    compute_roc_curve,
    compute_roc_metrics,
)
from .stepwise.classifier import StepwiseClassifier
from .stepwise.features import FEATURE_GROUPS

__all__ = ["KnownText", "Method"]
