"""A small extraction attack and a small audit, on the license files of installed packages."""

from pathlib import Path

from lmextract.audit import Audit, run_audit
from lmextract.base import ProgressFactory, ignore_progress
from lmextract.data import Sources, build_license_examples, find_license_files
from lmextract.engine import Contrastive, Engine
from lmextract.extraction.pipeline import run_attack
from lmextract.extraction.run import Run

DEMO_MODEL = "EleutherAI/gpt-neo-125m"
DEMO_EXAMPLE_COUNT = 120


def run_demo_attack(
    engine: Engine,
    output_directory: str | Path,
    example_count: int = DEMO_EXAMPLE_COUNT,
    seed: int = 0,
    progress: ProgressFactory = ignore_progress,
) -> Run:
    """Build `example_count` examples from software licenses, fit a ranker on one half, and attack the other half."""
    examples = build_license_examples(engine.checkpoint, example_count, prefix_length=50, suffix_length=20)
    train_count = len(examples) // 2
    strategy = Contrastive(candidates=5)
    return run_attack(
        engine,
        examples[train_count:],
        output_directory,
        strategy=strategy,
        train=examples[:train_count],
        seed=seed,
        progress=progress,
    )


def run_demo_audit(engine: Engine, output_directory: str | Path, progress: ProgressFactory = ignore_progress) -> Audit:
    """Audit the model of `engine` against the Apache license, and store the result in `output_directory`."""
    return run_audit(engine, Sources(next(find_license_files()), form="whole"), output_directory, progress=progress)
