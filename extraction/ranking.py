"""Fitting a ranker on one run and ranking another, with checks against label leakage."""

import logging
from dataclasses import replace

from lmextract.base import require
from lmextract.data import Corpus
from lmextract.engine import BACKENDS
from lmextract.mia import STEPWISE, KnownText, Method, RankerInputs, Ranking, get_classifier_class, prepare_method

from .inputs import retokenize_corpus
from .label_leakage import check_no_label_leakage, mask_unseen_examples
from .ranker import Ranker, RankerTrainingData
from .recipes import get_recipe
from .run import Run

log = logging.getLogger(__name__)


def fit(run: Run, method: Method | None = None, known: KnownText | None = None) -> Ranker:
    """Fit a ranker that predicts which candidates are correct, on the finished `run` and its true suffixes.

    `method` defaults to that of the run's recipe, and `known` to the known text that the run was generated with.
    """
    method = adapt_method_to_run(run, method or get_recipe(run.recipe).create_method())
    is_stepwise = method.classifier == STEPWISE
    require(is_stepwise or not known, f"only the {STEPWISE} classifier uses `known`, not {method.classifier}")
    inputs = _load_ranker_inputs(run, known, use_stored_text=is_stepwise)
    if inputs.known:
        inputs = replace(inputs, known=inputs.known.enable_leave_one_out())
    suffixes = run.read_suffixes()
    examples = replace(run.read_unlabeled_examples(), suffixes=suffixes)

    is_unseen = mask_unseen_examples(examples, run.read_generation_corpora(), run.settings["blind"])
    examples = examples[is_unseen]
    check_method(method, run, len(examples))
    classifier = get_classifier_class(method).fit(inputs.select_examples(is_unseen), suffixes, method)
    return Ranker(classifier, RankerTrainingData.from_run(run, examples, inputs.known))


def rank(run: Run, ranker: Ranker | None = None, known: KnownText | None = None) -> Ranking:
    """Rank the candidates of the finished `run` with `ranker`, write its submission, and return the ranking.

    Without `ranker`, the label-free ranking of the run's recipe is used. `known` defaults to the run's known text.
    """
    if ranker:
        ranker.training_data.warn_on_mismatch(run)
        require(
            ranker.training_data.known_text or not known, "the ranker was fitted without `known`, so it cannot use it"
        )
    return rank_and_submit(run, ranker, known)


def rank_and_submit(run: Run, ranker: Ranker | None, known: KnownText | None = None) -> Ranking:
    """Rank `run` and write its submission like `rank`, but without the warning about other settings of `ranker`."""
    inputs = _load_ranker_inputs(run, known, use_stored_text=bool(ranker and ranker.training_data.known_text))
    examples = run.read_unlabeled_examples()
    corpora = run.read_generation_corpora()
    check_no_label_leakage(examples, corpora)
    fitting_corpora = [corpus for role, corpus in corpora.items() if role != "held_out"]
    if inputs.known:
        check_no_label_leakage(examples, {"known": inputs.known.corpus})
        fitting_corpora.append(inputs.known.corpus)

    if ranker is None:
        recipe = get_recipe(run.recipe)
        ranking = recipe.rank_without_labels(inputs)
        ranked_by = recipe.label_free_ranking
    else:
        check_method(ranker.classifier.method, run)
        ranker.training_data.check_applicable(run, examples, inputs.known)
        fitting_corpora.append(ranker.training_data.convert_text(run, examples))
        ranking = ranker.classifier.rank(inputs)
        ranked_by = f"{ranker.classifier.method.classifier}, fitted on {ranker.training_data.text.source}"

    fitting_text = Corpus.merge(fitting_corpora) if fitting_corpora else None
    copy_count = fitting_text.mark_duplicates(examples).sum() if fitting_text else 0
    if copy_count:
        log.info("%d of the %d examples have the same prefix as a fitting example.", copy_count, len(run))
    if run.ranked_by not in (None, ranked_by):
        log.info("The submission was ranked by %s, and is now ranked by %s.", run.ranked_by, ranked_by)
    run.write_ranking(ranking, ranked_by, inputs.known.corpus.source if inputs.known else None, fitting_text)
    return ranking


def load_or_compute_ranking(run: Run) -> Ranking:
    """Return the ranking in the submission of `run`, or else its label-free ranking, without writing anything."""
    require(not run.awaits_ranker, f"{run.path} is not ranked yet; repeat its command")
    if run.submission.exists():
        return run.read_ranking()
    inputs = run.load_ranker_inputs()
    check_no_label_leakage(run.read_unlabeled_examples(), run.read_generation_corpora())
    return get_recipe(run.recipe).rank_without_labels(inputs)


def adapt_method_to_run(run: Run, method: Method) -> Method:
    """Return `method` without the feature group "rivals" if `run` kept only some candidates, since it needs all."""
    if run.has_all_candidates or method.classifier != STEPWISE:
        return method
    return replace(method, features=tuple(group for group in method.features if group != "rivals"))


def check_method(method: Method, run: Run, example_count: int = 0) -> None:
    """Check that `method` supports `run` and `example_count` training examples, and install its requirements."""
    require(
        method.classifier != STEPWISE or BACKENDS[run.settings["backend"]].has_hidden_states,
        f"the {STEPWISE} classifier needs hidden states, which vLLM does not return; fit with `classifier=lightgbm`",
    )
    require(
        method == adapt_method_to_run(run, method),
        "the ranker's feature group rivals needs all candidates, but `keep` drops some; fit one with the same `keep`",
    )
    prepare_method(method, run.tokenizer_checkpoint, example_count)


def _load_ranker_inputs(run: Run, known: KnownText | None, use_stored_text: bool) -> RankerInputs:
    """Return the ranker inputs of `run` with `known` text, which defaults to the run's own if `use_stored_text`."""
    inputs = run.load_ranker_inputs()
    if known is None:
        corpus = run.read_corpus("known") if use_stored_text else None
        if not corpus:
            return inputs
        known = KnownText(corpus)
    elif run.settings["tokenizer"]:
        known = KnownText(retokenize_corpus(known.corpus, run.checkpoint, run.read_unlabeled_examples(), to_gpt2=True))
    return replace(inputs, known=known, is_guided=run.settings["known_text"] == known.corpus.digest)
