import errno
import itertools
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest

import oracles
from lmextract.data import load_examples
from lmextract.engine import Engine, Greedy, InputError, Sample, Search
from lmextract.extraction import Run, fit, generate, rank, run_attack

STRATEGY = Sample(100)  # This limits a batch to a few examples, so a run has several shards.


@pytest.fixture(scope="module")
def examples(write_example_files):
    return load_examples(write_example_files(count=10))


@pytest.fixture(scope="module")
def shared_run(engine, examples, tmp_path_factory):
    return generate(engine, examples, tmp_path_factory.mktemp("run"), STRATEGY)


@pytest.fixture
def run(shared_run, tmp_path):
    """Return a copy of a finished, unranked run."""
    return Run.open(shutil.copytree(shared_run.path, tmp_path / "run"))


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def make_progress(on_progress):
    return lambda label, total, completed: nullcontext(on_progress)


def test_generate_stores_engine_output(engine, examples, run):
    expected = oracles.collect_candidates(engine, examples.prefixes, STRATEGY, 4)
    np.testing.assert_equal(vars(run.read_candidates()), vars(expected))
    assert run.timings["rows"] > 0


def test_generate_writes_documented_files(run):
    assert pq.read_table(run.path / "candidates")["count"].to_numpy().sum() == 10 * 100
    assert pq.read_table(run.path / "examples.parquet").column_names == ["example_id", "prefix", "row"]
    assert json.loads((run.path / "run.json").read_text())["format_version"] == 2


def test_generate_resumes_after_interruption(engine, examples, shared_run, tmp_path):
    def interrupt_after_first_shard(example_count, token_count):
        if Run.open(tmp_path).list_shards():
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        generate(engine, examples, tmp_path, STRATEGY, progress=make_progress(interrupt_after_first_shard))
    with pytest.raises(InputError, match="of 10 examples"):
        rank(Run.open(tmp_path))
    earlier_shards = read_files(tmp_path / "candidates")
    finished_count = len(Run.open(tmp_path).read_finished_ids())
    (tmp_path / "candidates/.0000009.parquet.draft").write_bytes(b"truncated")

    increments = []
    progress = make_progress(lambda example_count, token_count: increments.append(example_count))
    resumed = generate(engine, examples, tmp_path, STRATEGY, progress=progress)
    assert sum(increments) == pytest.approx(10 - finished_count)
    assert earlier_shards.items() <= read_files(tmp_path / "candidates").items()
    np.testing.assert_array_equal(resumed.read_candidates().tokens, shared_run.read_candidates().tokens)


def test_generate_counts_examples_without_candidates_as_finished(engine, examples, tmp_path):
    run = generate(engine, examples, tmp_path, Search(floor=-1e-6))
    rank(run)
    assert len(run.read_finished_ids()) == 10
    assert run.score().guesses == run.score().solved == 0


def test_generate_never_overwrites_run_with_other_settings(engine, examples, tiny_model_directories, run):
    expected = read_files(run.path)
    arguments = {"engine": engine, "examples": examples, "out": run.path, "strategy": STRATEGY}
    for overrides, message in [
        ({"seed": 1}, "seed 0, not 1"),
        ({"strategy": Sample(100, top_k=3)}, "top_k 10, not 3"),
        ({"strategy": Greedy()}, "strategy sample, not greedy"),
        ({"suffix_length": 2}, "suffix_length 4, not 2"),
        ({"examples": examples[1:]}, "other examples"),
        ({"engine": Engine(tiny_model_directories["gpt2"], "cpu", "float32")}, "revision"),
    ]:
        with pytest.raises(InputError, match=message):
            generate(**arguments | overrides)
    assert read_files(run.path) == expected


def test_generate_reuses_directory_that_has_no_shard(engine, examples, tmp_path):
    with pytest.raises(ZeroDivisionError):
        generate(engine, examples, tmp_path, STRATEGY, progress=make_progress(lambda *_: 1 / 0))
    run = generate(engine, replace(examples[:3], suffixes=None), tmp_path, Greedy())
    assert len(run.read_prefixes()) == 3
    assert not (tmp_path / "answers.parquet").exists()


def test_generate_deletes_ranking_of_deleted_candidates(engine, examples, run):
    rank(run)
    shutil.rmtree(run.path / "candidates")
    with pytest.raises(InputError, match="no submission yet"):
        generate(engine, examples, run.path, Greedy()).score()


@pytest.mark.parametrize("corrupt", [lambda data: data.pop("examples"), lambda data: data.update(examples="10")])
def test_open_names_invalid_manifest_key(run, corrupt):
    corrupt(run.data)
    run.save()
    with pytest.raises(InputError, match=r"run\.json is damaged: .*examples"):
        Run.open(run.path)


def test_generate_rejects_directory_with_other_files(engine, examples, tmp_path):
    (tmp_path / "submission.csv").write_text("mine")
    with pytest.raises(InputError, match="other files"):
        generate(engine, examples, tmp_path, Greedy())


def test_generate_rejects_concurrent_writer(engine, examples, tmp_path):
    def start_second_writer(example_count, token_count):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(generate, engine, examples, tmp_path, Greedy()).result()

    with pytest.raises(InputError, match="another process"):
        generate(engine, examples, tmp_path, Greedy(), progress=make_progress(start_second_writer))


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda data: data[:-9],
        lambda data: data[:200] + b"junk" + data[204:],
        lambda data: data.replace(b'ids": [', b'ids":[1'),
    ],
    ids=["truncated", "page", "footer"],
)
def test_generate_recomputes_damaged_shard(engine, examples, run, corrupt):
    candidate_count = len(run.read_candidates())
    shard_path = run.list_shards()[1]
    shard_path.write_bytes(corrupt(shard_path.read_bytes()))
    with pytest.raises(InputError, match=shard_path.name):
        run.read_candidates()
    assert len(generate(engine, examples, run.path, STRATEGY).read_candidates()) == candidate_count


def test_rerun_on_full_disk_keeps_submission_and_report(engine, examples, finished_runs, run, monkeypatch):
    """The disk becomes full at each write in turn, until the rerun succeeds."""
    ranker = fit(finished_runs[1])
    rank(run)
    (run.path / "report.html").write_text("report")
    expected = read_files(run.path)
    successful_writes = iter(())

    def sync_until_full(descriptor):
        if next(successful_writes, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", sync_until_full)
    for write_count in itertools.count():
        successful_writes = iter(range(write_count))
        try:
            run_attack(engine, examples, run.path, strategy=STRATEGY, ranker=ranker)
        except InputError as error:
            assert "No space left on device" in str(error)
            assert read_files(run.path) == expected
        else:
            break
    assert write_count > 4
    assert Run.open(run.path).ranked_by.startswith("stepwise")
