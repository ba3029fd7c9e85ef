"""The complete extraction attack: tune, generate, fit and rank."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from lmextract.base import InputError, ProgressFactory, ignore_progress, require
from lmextract.data import Corpus, Examples
from lmextract.engine import Backend, Engine, Strategy
from lmextract.mia import STEPWISE, KnownText, Method
from lmextract.tuning import TuningConfig, TuningJob

from .generation import GenerationTask
from .inputs import EngineInputs
from .label_leakage import check_no_label_leakage, mask_unseen_examples
from .plan import AttackPlan, plan_attack
from .ranker import Ranker, RankerTrainingData
from .ranking import adapt_method_to_run, check_method, fit, rank_and_submit
from .recipes import DEFAULT_RECIPE, get_recipe
from .run import Run


def run_attack(
    engine: Backend,
    examples: Examples,
    out: str | Path,
    recipe: str = DEFAULT_RECIPE,
    *,
    strategy: Strategy | None = None,
    train: Examples | Run | None = None,
    method: Method | None = None,
    ranker: Ranker | None = None,
    known: KnownText | None = None,
    tuning: TuningConfig | None = None,
    suffix_length: int | None = None,
    seed: int = 0,
    progress: ProgressFactory = ignore_progress,
) -> Run:
    """Generate and rank suffixes for `examples`, and write `out/submission.csv`. All inputs are validated first.

    `strategy`, `method` and `tuning` override those of `recipe`. `train` is either examples with suffixes, which are
    generated into `out/train`, or a finished run of such examples. The ranker that is fitted on it is saved as
    `out/ranker.json`; alternatively, pass a fitted `ranker`. With tuning, `out/adapter` is first trained on the `train`
    examples. A recipe does not tune if `engine` already has an adapter.
    """
    plan = plan_attack(
        engine.checkpoint,
        examples,
        out,
        recipe,
        strategy=strategy,
        train=train,
        ranker=ranker,
        tuning=tuning,
        guided=known is not None,
        suffix_length=suffix_length,
    )
    return run_plan(plan, engine, method, known, seed, progress)


def run_plan(
    plan: AttackPlan,
    engine: Backend,
    method: Method | None,
    known: KnownText | None,
    seed: int,
    progress: ProgressFactory,
) -> Run:
    """Execute `plan` on `engine`, and return the ranked run. The other parameters are as in `run_attack`."""
    method = _resolve_method(plan, method)
    if plan.checkpoint is not engine.checkpoint:
        engine = _require_native_engine(engine).with_checkpoint(plan.checkpoint)
    with ExitStack() as locks:
        steps = _AttackSteps(plan, method, known, seed, progress, locks)
        engine = steps.tune_adapter(engine)
        task = steps.create_validated_task(engine)
        training_run = steps.generate_training_run(task)
        ranker = plan.ranker if training_run is None else steps.fit_ranker(task, training_run)
        return steps.generate_and_rank(task, ranker)


@dataclass(frozen=True)
class _AttackSteps:
    """The steps of `run_plan`.

    The output directory is locked just before the first write, so that rejected input leaves nothing behind. It then
    stays locked until `locks` is closed.
    """

    plan: AttackPlan
    method: Method | None
    known: KnownText | None
    seed: int
    progress: ProgressFactory
    locks: ExitStack

    @property
    def ranker_path(self) -> Path:
        return self.plan.output_directory / "ranker.json"

    def tune_adapter(self, engine: Backend) -> Backend:
        """Return `engine` with the plan's adapter, after tuning that if necessary. Without tuning, return it as is."""
        plan = self.plan
        if not (plan.train_examples and plan.tuning):
            return engine
        adapter_directory = plan.output_directory / "adapter"
        job = TuningJob(_require_native_engine(engine), plan.train_examples, adapter_directory, plan.tuning, self.seed)
        if not job.is_finished:
            require(
                not Run.open_if_started(plan.output_directory),
                f"{plan.output_directory} contains a run that was made without tuning; choose another `out`",
            )
            # Tuning takes long, so validate the later steps first.
            task = self.create_validated_task(engine)
            training_inputs = EngineInputs(engine.checkpoint, plan.train_examples, plan.suffix_length)
            training_job = training_inputs.create_job(plan.strategy, extra_positions=plan.tuning.virtual_token_count)
            task.engine.validate_job(training_job)
            self.locks.enter_context(task.lock_directory())
        return job.engine.with_adapter(job.run(self.progress).path)

    def create_validated_task(self, engine: Backend) -> GenerationTask:
        """Return the generation task of the examples to rank, after checking that a ranker can then be applied."""
        plan = self.plan
        task = GenerationTask(
            engine, plan.examples, plan.output_directory, plan.strategy, plan.suffix_length, self.seed, self.known
        )
        check_no_label_leakage(plan.examples, task.corpora)
        if plan.ranker:
            plan.ranker.training_data.check_applicable(task.run, plan.examples.submission_examples, task.known)
            check_method(plan.ranker.classifier.method, task.run)
        elif self.method:
            example_count = self._validate_training_examples(task.run)
            check_method(adapt_method_to_run(task.run, self.method), task.run, example_count)
        return task

    def generate_training_run(self, task: GenerationTask) -> Run | None:
        """Return the run to fit a ranker on, after generating it like `task` if necessary, or None if there is none."""
        plan = self.plan
        if not plan.train_examples:
            return plan.train_run
        # The ranker must learn from examples that neither the adapter nor the known text has seen.
        examples = plan.train_examples[mask_unseen_examples(plan.train_examples, task.corpora)]
        known = task.known.enable_leave_one_out() if task.known else None
        training_task = GenerationTask(
            task.engine, examples, plan.output_directory / "train", plan.strategy, plan.suffix_length, self.seed, known
        )
        self.locks.enter_context(task.lock_directory())
        return training_task.complete_run(self.progress, plan.recipe)

    def fit_ranker(self, task: GenerationTask, training_run: Run) -> Ranker:
        """Fit a ranker for the run of `task` on `training_run`, and save it in the output directory."""
        assert self.method is not None
        # Fitting normally precedes generation, so that it fails early. Once it has succeeded, generation goes first,
        # or a run that is often interrupted would spend every attempt on fitting.
        if self.ranker_path.exists():
            self.locks.enter_context(task.lock_directory())
            task.complete_run(self.progress, self.plan.recipe)
        method = adapt_method_to_run(task.run, self.method)
        ranker = fit(training_run, method, self.known if method.classifier == STEPWISE else None)
        ranker.training_data.check_applicable(task.run, self.plan.examples.submission_examples, self.known)
        self.locks.enter_context(task.lock_directory())
        ranker.save(self.ranker_path)
        return ranker

    def generate_and_rank(self, task: GenerationTask, ranker: Ranker | None) -> Run:
        """Complete the run of `task`, and write its submission with `ranker`, or else with the label-free ranking."""
        self.locks.enter_context(task.lock_directory())
        if ranker:
            ranker.training_data.warn_on_mismatch(task.run)
        run = task.complete_run(self.progress, self.plan.recipe)
        rank_and_submit(run, ranker, self.known if ranker and ranker.training_data.known_text else None)
        return run

    def _validate_training_examples(self, run: Run) -> int:
        """Check that the training examples have labels and are disjoint from `run`, and count the usable ones."""
        plan = self.plan
        examples = plan.train_examples if plan.train_run is None else plan.train_run.read_examples()
        assert examples is not None
        require(examples.suffixes, f"`train` needs examples with suffixes, but {examples.source} has none")
        if plan.train_run is None:
            check_no_label_leakage(plan.examples, {"fitting": Corpus.from_examples(examples)})
        else:
            RankerTrainingData.from_run(plan.train_run, examples).check_applicable(
                run, plan.examples.submission_examples
            )
        return int(examples.get_holdout_mask().sum()) if plan.tuning else len(examples)


def _resolve_method(plan: AttackPlan, method: Method | None) -> Method | None:
    """Return the method to fit a ranker with, which defaults to the recipe's, or None if `plan` fits none."""
    recipe = get_recipe(plan.recipe)
    if plan.fits_ranker:
        return method or recipe.create_method()
    require(plan.ranker or not recipe.needs_ranker, f"the {plan.recipe} recipe needs `train` or `ranker`")
    require(method is None, "`method` configures fitting, so it needs `train`")
    return None


def _require_native_engine(engine: Backend) -> Engine:
    """Return `engine`, or raise an InputError if it is a backend that supports neither adapters nor tuning."""
    if not isinstance(engine, Engine):
        raise InputError(f"`backend={engine.name}` takes no adapter, so it cannot tune")
    return engine
