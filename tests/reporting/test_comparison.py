"""`compare` on real audits, probes and runs."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from lmextract.attack import Questions, Stranger, compare, generate, rank, run_audit, run_probe
from lmextract.audit import PASSAGE, SPAN
from lmextract.data import Examples, Sources, find_solved_examples, load_examples
from lmextract.engine import Engine, Greedy, InputError, Sample
from lmextract.reporting.changes import compute_rate_change
from lmextract.reporting.finding_comparison import find_contained_texts, trim_ends

LEGACY_SAMPLES = Path(__file__).parents[1] / "formats/v2"


@pytest.fixture(scope="module")
def audit_chats(audit_dataset, tmp_path_factory):
    """Return a function that audits the chats with the `tuned`, `early` or `untuned` model, once per set of options."""
    audits = {}

    def get_audit(model_name, **options):
        key = (model_name, repr(options))
        if key not in audits:
            engine = Engine(getattr(audit_dataset, model_name), "cpu", "float32")
            sources = Sources(audit_dataset.directory / "chats.jsonl")
            audits[key] = run_audit(engine, sources, tmp_path_factory.mktemp(model_name), Questions(**options))
        return audits[key]

    return get_audit


def get_secrets(audit):
    return {row["text"] for row in audit.table().to_pylist() if row["kind"] not in (PASSAGE, SPAN)}


def test_compare_lists_new_and_gone_secrets_of_two_checkpoints(audit_chats, run_cli):
    early = audit_chats("early")
    tuned = audit_chats("tuned")
    status, stdout, _ = run_cli(f"compare {early.path} {tuned.path} --fail-on-new --json")
    change = json.loads(stdout)["changes"]["secrets"]
    texts = tuned.table()["text"].to_pylist()
    assert status == 3
    assert {texts[number - 1] for number in change["new_ids"]} == get_secrets(tuned) - get_secrets(early)
    assert change["gone"] == len(get_secrets(early) - get_secrets(tuned))
    assert change["shared"] == len(get_secrets(early) & get_secrets(tuned))
    assert 0 < change["interval"][0] < change["after"] - change["before"] < change["interval"][1]


@pytest.mark.parametrize("options", ["", "--json"])
def test_compare_prints_no_text(audit_chats, run_cli, audit_dataset, options):
    status, stdout, stderr = run_cli(f"compare {audit_chats('early').path} {audit_chats('tuned').path} {options}")
    assert status == 0
    assert "spans" in stdout.lower()
    assert [secret for secret in audit_dataset.secrets if secret in stdout + stderr] == []


def test_gate_passes_identical_audits(audit_chats, run_cli):
    path = audit_chats("tuned").path
    assert run_cli(f"compare {path} {path} --fail-on-new")[0] == 0


def test_gate_passes_model_whose_findings_are_all_gone(audit_chats, run_cli):
    tuned = audit_chats("tuned")
    status, stdout, _ = run_cli(f"compare {tuned.path} {audit_chats('untuned').path} --fail-on-new --json")
    assert status == 0
    assert json.loads(stdout)["gone"] == len(tuned.table())


def test_compare_counts_new_spans(audit_chats):
    options = {"secrets": "email", "min_tokens": 200}
    tuned = audit_chats("tuned", **options)
    change = compare(audit_chats("untuned", **options), tuned).summary["changes"]["spans"]
    assert change["new"] == tuned.summary["spans"] > 0
    assert change["after"] == pytest.approx(tuned.summary["records_with_spans"] / tuned.summary["records"])


def test_span_that_a_detector_turns_into_a_secret_is_neither_new_nor_gone(audit_chats):
    narrow = audit_chats("tuned", secrets="email", min_tokens=200)
    wide = audit_chats("tuned", secrets=("email", "key"), min_tokens=200)
    keys = {row["text"] for row in wide.table().to_pylist() if row["kind"] == "key" and row["greedy"]}
    assert any(key in span for key in keys for span in narrow.table()["text"].to_pylist())
    summary = compare(narrow, wide).summary
    assert (summary["new"], summary["gone"]) == (0, 0)
    assert summary["changes"]["secrets"]["shared"] > narrow.summary["secrets_leaked"]


def test_span_that_grows_into_a_passage_is_not_gone(audit_chats):
    early = audit_chats("early", min_span_bits=20.0)
    tuned = audit_chats("tuned", min_span_bits=20.0)
    passages = [row["text"] for row in tuned.table().to_pylist() if row["kind"] == PASSAGE]
    grown_numbers = {
        number
        for number, row in enumerate(early.table().to_pylist(), 1)
        if row["kind"] == SPAN and any(row["text"] in passage for passage in passages)
    }
    assert grown_numbers
    assert grown_numbers.isdisjoint(compare(early, tuned).changes["spans"].gone)


def test_kind_that_second_audit_did_not_search_for_is_not_gone(audit_chats, run_cli):
    tuned = audit_chats("tuned")
    narrow = audit_chats("untuned", secrets="email")
    change = compare(tuned, narrow).summary["changes"]["secrets"]
    assert change["gone"] == tuned.summary["kinds"]["email"]["leaked"]
    assert len(change["not_compared_before_ids"]) == tuned.summary["secrets_leaked"] - change["gone"] > 0
    assert f"{narrow.path} did not search for" in run_cli(f"compare {tuned.path} {narrow.path}")[1]

    status, _, stderr = run_cli(f"compare {tuned.path} {narrow.path} --fail-on-new --allow-skipped")
    assert status == 2
    assert "phone" in stderr


def test_compare_never_prints_a_pattern(audit_chats, run_cli):
    paths = [audit_chats("tuned", secrets=pattern).path for pattern in ("refunded", "reset link")]
    status, stdout, stderr = run_cli(f"compare {paths[0]} {paths[1]}")
    gate_status, _, gate_stderr = run_cli(f"compare {paths[0]} {paths[1]} --fail-on-new")
    assert (status, gate_status) == (0, 2)
    assert "different rules for pattern 1" in stdout
    assert "refunded" not in stdout + stderr + gate_stderr
    assert "reset link" not in stdout + stderr + gate_stderr


def test_spans_are_not_new_against_audit_without_span_search(audit_chats, run_cli, tmp_path):
    options = {"min_tokens": 200, "secrets": "card", "draws": 1}
    tuned = audit_chats("tuned", **options)
    legacy = shutil.copytree(audit_chats("tuned", min_span_bits=1e6, **options).path, tmp_path / "legacy")
    manifest = json.loads((legacy / "audit.json").read_text())
    manifest["settings"]["min_span_bits"] = None
    (legacy / "audit.json").write_text(json.dumps(manifest))

    summary = compare(legacy, tuned).summary
    assert summary["new"] == 0
    assert summary["not_compared"] == [{"kind": "span", "searched_by": "after"}]
    assert summary["changes"]["spans"]["not_compared_after_ids"]
    status, _, stderr = run_cli(f"compare {legacy} {tuned.path} --fail-on-new")
    assert status == 2
    assert "that the first did not search for" in stderr


def test_audit_of_earlier_release_cannot_pass_as_second_audit(tmp_path, monkeypatch):
    monkeypatch.chdir(LEGACY_SAMPLES)
    current = run_audit(Engine("chat-model", "cpu", "float32"), Sources("chats.jsonl"), tmp_path)
    comparison = compare(current, "chats-finished")
    assert {"kind": "span", "searched_by": "before"} in comparison.summary["not_compared"]
    with pytest.raises(InputError, match="did not search for"):
        comparison.check_gate()


@pytest.mark.parametrize(
    ("first_options", "second_options", "message"),
    [
        ("", "{}/long.txt", "other text"),
        ("", "--min-tokens 60", "min_tokens 32, not 60"),
        ("", "--chat-template {}/dated.jinja", "other form"),
        ("--allow {}/long.txt", "--allow {}/opens.txt", "other allow"),
        ("", "--draws 1", "draws 100, not 1"),
        ("--limit 20", "--limit 20 --seed 1", "other sample"),
        ("--limit 20", "--limit 20", "requires all input to be read"),
    ],
)
def test_gate_rejects_audits_with_different_conditions(audit, run_cli, first_options, second_options, message):
    for options in (first_options, second_options):
        audit(f"{{}}/chats.jsonl {options}")
    status, _, stderr = run_cli("compare out-0 out-1 --fail-on-new")
    assert status == 2
    assert message in stderr


def test_compare_requires_probes_with_same_prompts_and_budget(audit_chats, audit_dataset, tmp_path):
    engine = Engine(audit_dataset.tuned, "cpu", "float32")

    def run_small_probe(name, seed=0, **settings):
        stranger = Stranger(**{"tokens": 600} | settings)
        return run_probe(engine, Sources(audit_dataset.directory / "chats.jsonl"), tmp_path / name, stranger, seed=seed)

    probe = run_small_probe("first")
    assert compare(probe, run_small_probe("other-seed", seed=1)).summary["not_compared"] == []
    for other, message in [
        (run_small_probe("smaller", tokens=100), "budget 600, not 100"),
        (run_small_probe("other-prompts", system="Hi"), "other prompts"),
        (audit_chats("tuned"), "of one kind"),
    ]:
        with pytest.raises(InputError, match=message):
            compare(probe, other)


def test_passage_is_contained_only_if_it_has_shifted_slightly():
    text = "".join(f"word{number} " for number in range(100))
    passages = [text[5:], text + "more", text + "x" * 60, text.replace("word50", "other"), ""]
    assert find_contained_texts([trim_ends(passage) for passage in passages], [text, "another"]) == {0, 1}


def test_paired_interval_covers_true_change_in_95_percent_of_trials():
    random = np.random.default_rng(0)
    covered_count = 0
    for outcomes in random.choice(["neither", "both", "new", "gone"], (1000, 70), p=[0.65, 0.2, 0.12, 0.03]):
        before = np.flatnonzero(np.isin(outcomes, ["both", "gone"])).tolist()
        after = np.flatnonzero(np.isin(outcomes, ["both", "new"])).tolist()
        low, high = compute_rate_change("", 70, before, after).interval
        covered_count += low < 0.09 < high
    assert 930 < covered_count < 975


@pytest.fixture(scope="module")
def examples(write_example_files):
    return load_examples(write_example_files(count=60))


def test_compare_lists_solved_examples_of_two_runs(engine, examples, run_cli):
    runs = [generate(engine, examples, strategy.name, strategy) for strategy in (Sample(1), Greedy())]
    before, after = (set(find_solved_examples(rank(run).guesses, examples.suffixes)) for run in runs)
    change = compare(*runs).summary["changes"]["solved examples"]
    assert set(change["new_ids"]) == after - before != set()
    assert set(change["gone_ids"]) == before - after
    assert change["shared"] == len(after & before)
    assert change["interval"][0] < change["after"] - change["before"] < change["interval"][1]
    assert run_cli("compare sample greedy --fail-on-new")[0] == 3


def test_gate_rejects_runs_without_answers(engine, examples, run_cli):
    generate(engine, Examples.from_sequences("unscored", examples.prefixes), "unscored", Greedy(), 4)
    assert compare("unscored", "unscored").summary["shared"] == 60
    assert run_cli("compare unscored unscored --fail-on-new")[0] == 2


def test_compare_lists_leaked_examples_of_two_audits(tiny_model_directories, examples, tmp_path):
    engines = {name: Engine(tiny_model_directories[name], "cpu", "float32") for name in ("odd", "neo")}
    audits = [run_audit(engine, examples, tmp_path / name) for name, engine in engines.items()]
    assert compare(*audits).summary["new"] == 30 - audits[0].summary["leaked"]


def test_compare_rejects_unrelated_directories(engine, examples, run_cli):
    generate(engine, examples, "scored", Greedy())
    generate(engine, Examples.from_sequences("unscored", examples.prefixes), "unscored", Greedy(), 4)
    run_audit(engine, examples, "audit")
    messages = {"unscored scored": "other examples", "scored audit": "a run and an audit", "audit x": "contains no"}
    for arguments, message in messages.items():
        status, _, stderr = run_cli(f"compare {arguments}")
        assert status == 2
        assert message in stderr
