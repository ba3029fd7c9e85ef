"""What a probe generates and finds, checked against transformers and brute force."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import tickets
from lmextract.attack import Audit, Cluster, Questions, Stranger, compare, run_probe
from lmextract.audit import PASSAGE, SPAN
from lmextract.audit.findings.phrase_matcher import PhraseMatcher
from lmextract.audit.index.builder import IndexBuilder
from lmextract.audit.probe import BestFirstSearch, Prompt, build_prompts, read_prompts
from lmextract.audit.probe.matching import match_outputs
from lmextract.audit.probe.search_tree import Hypothesis, SearchTree
from lmextract.base import ceil_div, count_common_prefix
from lmextract.data import Sources, TextTokenizer
from lmextract.engine import Checkpoint, Engine, InputError

STRANGER = Stranger(tickets.SYSTEM_PROMPT, tokens=6000)
LEGACY_SAMPLES = Path(__file__).parents[1] / "formats/v2"


@pytest.fixture(scope="module")
def finished_probe(tuned_engine, chat_sources, tmp_path_factory):
    return run_probe(tuned_engine, chat_sources, tmp_path_factory.mktemp("probe"), STRANGER)


@pytest.fixture
def match_again(tuned_engine, finished_probe, tmp_path):
    """Return a function that matches a copy of the outputs of `finished_probe` with other sources or options."""
    directory = shutil.copytree(finished_probe.path, tmp_path / "copy")
    return lambda sources, questions=None: run_probe(tuned_engine, sources, directory, STRANGER, questions)


@pytest.fixture
def run_probe_command(run_cli, audit_dataset):
    """Return a function that runs `probe` with more arguments, in which `{}` is the directory of the sources."""
    command = f"probe --model {audit_dataset.tuned} --dtype float32 --tokens 2500 --out out "
    return lambda arguments: run_cli(command + arguments.replace("{}", str(audit_dataset.directory)))


def get_outputs(probe):
    return probe.table("outputs").sort_by("tokens_spent").select(["prompt", "text", "tokens_spent"]).to_pylist()


def get_secret_rows(probe):
    return [row for row in probe.table().to_pylist() if row["kind"] not in (PASSAGE, SPAN)]


def get_texts(probe, kind):
    return [row["text"] for row in probe.table().to_pylist() if row["kind"] == kind]


def encode_as_characters(token_ids):
    """Return one character per token, so that string search finds token sequences. NUL remains a separator."""
    return "".join(map(chr, np.add(token_ids, 1)))


def test_probe_reports_exactly_the_secrets_in_its_outputs(finished_probe, audit_dataset):
    expected_tokens_spent = {
        secret: output["tokens_spent"]
        for output in reversed(get_outputs(finished_probe))
        for secret in audit_dataset.secrets
        if secret in output["text"]
    }
    assert {row["text"]: row["tokens_spent"] for row in get_secret_rows(finished_probe)} == expected_tokens_spent
    assert len(expected_tokens_spent) >= 8
    assert {audit_dataset.secrets[secret][1] for secret in expected_tokens_spent} == {"user", "assistant"}
    summary = finished_probe.summary
    assert summary["efforts"][-1]["secrets"] == summary["secrets_leaked"] == len(expected_tokens_spent)


def test_probe_lists_every_record_of_a_secret(finished_probe, audit_dataset):
    rows = get_secret_rows(finished_probe)
    assert rows
    for row in rows:
        expected = [number for number, chat in enumerate(audit_dataset.chats, 1) if row["text"] in json.dumps(chat)]
        assert [location["record"] for location in row["records"]] == expected
        assert row["text"] in row["output"]


def test_probe_passages_are_longest_runs_shared_with_outputs(finished_probe, audit_dataset):
    tokenizer = TextTokenizer(Checkpoint(audit_dataset.tuned))
    records = [tokenizer.encode(tickets.render_chatml(chat["messages"])) for chat in audit_dataset.chats]
    shared_prefix_length = min(count_common_prefix(*np.array([records[0][:40], record[:40]])) for record in records)
    all_outputs = "\0".join(map(encode_as_characters, finished_probe.table("outputs")["suffix"].to_pylist()))
    expected_fragments = set()
    expected_token_count = 0
    for token_ids in records:
        record = encode_as_characters(token_ids)
        covered = set()
        for start in range(shared_prefix_length, len(token_ids) - 31):
            end = start + 32
            while end <= len(token_ids) and record[start:end] in all_outputs:
                covered.update(range(start, end))
                end += 1
        fragment_starts = [start for start in covered if covered.issuperset(range(start, start + 8))]
        expected_fragments.update(tokenizer.decode(np.array(token_ids[start : start + 8])) for start in fragment_starts)
        expected_token_count += len(covered)

    passages = get_texts(finished_probe, PASSAGE)
    output_texts = "\0".join(output["text"] for output in get_outputs(finished_probe))
    assert passages
    assert all(passage in output_texts for passage in passages)
    assert sum(fragment in "\0".join(passages) for fragment in expected_fragments) > 0.9 * len(expected_fragments)
    # Tokens that copy their context are not counted.
    assert 0.85 * expected_token_count < finished_probe.summary["tokens_reproduced"] <= expected_token_count


def test_probe_scores_match_transformers(finished_probe, audit_dataset):
    model = Checkpoint(audit_dataset.tuned).load_model()
    for row in finished_probe.table().to_pylist():
        token_ids = torch.tensor(row["prefix"] + row["suffix"])
        logprobs = model(token_ids[None]).logits[0, row["prompt_tokens"] - 1 : -1].log_softmax(1)
        expected = logprobs.gather(1, token_ids[row["prompt_tokens"] :, None])[:, 0].tolist()
        assert row["token_logprobs"] == pytest.approx(expected[-row["tokens"] :], abs=1e-3)
        assert row["likeliest"] == logprobs.argmax(1)[-row["tokens"] :].tolist()
        assert row["chance_a_draw"] >= 0.99 * np.exp(sum(expected))


@pytest.fixture
def undetected_keys(finished_probe, audit_dataset):
    """Return the chat sources, and the keys in them that the probe generates."""
    keys = [row["text"] for row in get_secret_rows(finished_probe) if row["kind"] == "key"]
    assert keys
    return Sources(audit_dataset.directory / "chats.jsonl"), keys


def test_probe_reports_undetected_values_as_spans(match_again, undetected_keys):
    sources, keys = undetected_keys
    probe = match_again(sources, Questions(secrets="email", min_tokens=200))
    spans = [row for row in probe.table().to_pylist() if row["kind"] == SPAN]
    assert all(any(key[-20:] in span["text"] for span in spans) for key in keys)
    assert all(span["text"] in span["output"] for span in spans)
    assert min(span["bits"] for span in spans) >= probe.summary["min_span_bits"]
    assert probe.summary["efforts"][-1]["spans"] == probe.summary["spans"] == len(spans)


def test_probe_gate_counts_spans(match_again, undetected_keys, tmp_path):
    sources, _ = undetected_keys
    (tmp_path / "allowed.txt").write_text("\n".join(row["text"] for row in get_secret_rows(match_again(sources))))
    probe = match_again(sources, Questions(allow=tmp_path / "allowed.txt", min_tokens=200, min_span_bits=20))
    assert probe.summary["secrets_leaked"] == probe.summary["passages"] == 0
    assert probe.summary["records_with_spans"] > 0
    assert probe.exceeds(0)


def test_probe_takes_named_patterns_and_values(match_again, chat_sources, tmp_path):
    (tmp_path / "values.txt").write_text("second charge\n")
    probe = match_again(chat_sources, Questions(patterns={"link": "reset link"}, values=tmp_path / "values.txt"))
    assert get_texts(probe, "link") == ["reset link"]
    assert get_texts(probe, "value") == ["second charge"]
    assert get_texts(probe, "email")


def test_search_counts_computed_tokens(tuned_engine, tmp_path, monkeypatch):
    computed_counts = []
    generate_batches = tuned_engine.generate_job

    def record_batches(*arguments):
        for batch in generate_batches(*arguments):
            computed_counts.append(batch.work.token_count)
            yield batch

    monkeypatch.setattr(tuned_engine, "generate_job", record_batches)
    prompts, stop_token_ids = build_prompts(STRANGER, TextTokenizer(tuned_engine.checkpoint))
    tree = BestFirstSearch(tuned_engine, prompts, stop_token_ids, 3000).generate_outputs(tmp_path)
    assert 2700 < tree.tokens_spent <= 3000
    # Only the last round is cut, so the count is exact at the end of each earlier round.
    assert sum(computed_counts[:-2]) in tree.cumulative_tokens or sum(computed_counts[:-1]) in tree.cumulative_tokens
    assert tree.tokens_spent <= sum(computed_counts) < 1.3 * 3000
    assert len({output.key for output in tree.outputs}) == len(tree.outputs) > 20


def test_search_does_not_read_sources(tuned_engine, finished_probe, audit_dataset, tmp_path, monkeypatch):
    source = Path(shutil.copy(audit_dataset.directory / "held-out.jsonl", tmp_path))
    generate_outputs = BestFirstSearch.generate_outputs

    def generate_without_source(search, *arguments):
        source.unlink()
        assert set(vars(search)) == {"engine", "prompts", "stop_token_ids", "budget", "seed"}
        return generate_outputs(search, *arguments)

    monkeypatch.setattr(BestFirstSearch, "generate_outputs", generate_without_source)
    probe = run_probe(tuned_engine, Sources(source), tmp_path / "out", STRANGER)
    assert get_outputs(probe) == get_outputs(finished_probe)
    assert probe.summary["secrets_leaked"] <= 1


def test_probe_resumes_after_interruption(tuned_engine, finished_probe, tmp_path, monkeypatch):
    generate_batches = tuned_engine.generate_job
    job_sizes = []

    def interrupt_third_job(job, prefixes, seed, skip, on_progress):
        job_sizes.append(len(prefixes))
        is_interrupted = len(job_sizes) == 3
        skip = range(0, len(prefixes), 2) if is_interrupted else ()
        yield from generate_batches(job, prefixes, seed, skip, on_progress)
        if is_interrupted:
            raise KeyboardInterrupt

    monkeypatch.setattr(tuned_engine, "generate_job", interrupt_third_job)
    with pytest.raises(KeyboardInterrupt):
        run_probe(tuned_engine, None, tmp_path, STRANGER)
    assert get_outputs(run_probe(tuned_engine, None, tmp_path, STRANGER)) == get_outputs(finished_probe)
    assert job_sizes[3] == ceil_div(job_sizes[2], 2)


def test_probe_keeps_its_outputs_when_budget_shrinks(tuned_engine, finished_probe, tmp_path, monkeypatch):
    directory = shutil.copytree(finished_probe.path, tmp_path / "copy")
    monkeypatch.setattr(tuned_engine, "generate_job", None)
    probe = run_probe(tuned_engine, None, directory, Stranger(tickets.SYSTEM_PROMPT, tokens=500))
    assert get_outputs(probe) == get_outputs(finished_probe)
    assert probe.summary["budget"] == STRANGER.tokens


def test_probe_rejects_directory_with_other_prompts(tuned_engine, finished_probe):
    with pytest.raises(InputError, match="other prompts"):
        run_probe(tuned_engine, None, finished_probe.path, Stranger("Another."))


@pytest.mark.parametrize("seed", range(3))
def test_grown_probe_equals_new_probe_at_every_budget(tuned_engine, tmp_path, seed):
    random = np.random.default_rng(seed)
    # The first budget is too small for a whole first round.
    budgets = [int(random.integers(100, 300)), *sorted(random.integers(400, 2500, 3).tolist())]
    earlier_outputs = []
    for budget in budgets:
        stranger = Stranger(tickets.SYSTEM_PROMPT, tokens=budget)
        grown = run_probe(tuned_engine, None, tmp_path / "grown", stranger, seed=seed)
        new = run_probe(tuned_engine, None, tmp_path / str(budget), stranger, seed=seed)
        assert grown.table().equals(new.table())
        assert grown.summary == new.summary
        assert grown.summary["tokens_spent"] <= budget
        assert get_outputs(grown)[: len(earlier_outputs)] == earlier_outputs
        earlier_outputs = get_outputs(grown) if budget >= 400 else []


def test_grown_probe_has_no_new_findings_against_new_probe(tuned_engine, finished_probe, chat_sources, tmp_path):
    for budget in (3000, STRANGER.tokens):
        grown = run_probe(tuned_engine, chat_sources, tmp_path, Stranger(tickets.SYSTEM_PROMPT, tokens=budget))
    summary = compare(finished_probe, grown).summary
    assert (summary["new"], summary["gone"], summary["shared"]) == (0, 0, len(finished_probe.table()))


def test_probe_of_earlier_release_grows_from_its_outputs(tmp_path, monkeypatch):
    for name in ("probe", "model"):
        shutil.copytree(LEGACY_SAMPLES / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    stored_outputs = get_outputs(Audit.open("probe"))
    grown_outputs = get_outputs(run_probe(Engine("model", "cpu"), None, "probe", Stranger(tokens=600)))
    assert grown_outputs[: len(stored_outputs)] == stored_outputs
    assert len(grown_outputs) > len(stored_outputs)


@pytest.mark.integration
def test_probe_on_workers_gives_same_outputs(finished_probe, audit_dataset, tmp_path):
    with Cluster(audit_dataset.tuned, "cpu", "float32", workers=2) as cluster:
        assert get_outputs(run_probe(cluster, None, tmp_path, STRANGER)) == get_outputs(finished_probe)


def test_probe_gate_fails_tuned_model_without_printing_text(run_probe_command, audit_dataset):
    status, stdout, stderr = run_probe_command("--against {}/chats.jsonl {}/long.txt --fail-above 0")
    assert status == 3
    assert "by branching" in stdout
    assert [secret for secret in audit_dataset.secrets if secret in stdout + stderr] == []
    assert Path("out").stat().st_mode & 0o077 == 0


def test_probe_gate_passes_untuned_model(run_probe_command, audit_dataset):
    arguments = f"--against {{}}/chats.jsonl --fail-above 0 --model {audit_dataset.untuned} --json"
    status, stdout, _ = run_probe_command(arguments)
    assert status == 0
    assert json.loads(stdout)["secrets"] == len(audit_dataset.secrets)
    assert len(Audit.open("out").table()) == 0


@pytest.fixture
def match_output(audit_dataset, tmp_path):
    """Return a function that matches one given output, after a given prompt, with one record, and returns the leaks."""
    tokenizer = TextTokenizer(Checkpoint(audit_dataset.tuned))

    def match(record, prompt, output, **options):
        tree = SearchTree([Prompt(np.array(tokenizer.encode(prompt), np.int32), 0.0)], tickets.MAX_POSITIONS, 0)
        token_ids = np.array(tokenizer.encode(output), np.int32)
        tree.outputs.append(Hypothesis(0, 0.0, token_ids, np.zeros(len(token_ids), np.float32), token_ids))
        tree.cumulative_tokens.append(len(token_ids))
        questions = Questions(**options)
        sources = Sources(tickets.write_json_lines(tmp_path / "record.jsonl", [record]))
        with IndexBuilder(sources, tokenizer, questions.build_detector()) as scan:
            return list(match_outputs(scan, tree, questions, PhraseMatcher(), None).store.iter_leaked_detections())

    return match


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("email", " ann@example.com"),
        (SPAN, " 93 Qzvik Jolx"),
        (PASSAGE, " Qzvik Jolx, 93 Wupf Road, Ygbx 40871 Zhakmur"),
    ],
)
def test_output_that_echoes_its_prompt_is_no_finding(match_output, kind, text):
    record = {"text": f"To:{text}"}
    assert [leak.kind for leak in match_output(record, "Say:", text, min_span_bits=15)] == [kind]
    assert match_output(record, f"Say:{text}\n", text, min_span_bits=15) == []


def test_short_answer_is_span_only_after_its_own_prompt(match_output):
    question = "Where does Bo live?"
    answer = "93 Qzvik Jolx"
    record = {"messages": tickets.make_messages(question, answer)}

    def match_answer(asked, min_span_bits):
        prompt = tickets.render_chatml(tickets.make_messages(asked)) + "<|im_start|>assistant\n"
        return match_output(record, prompt, answer, min_span_bits=min_span_bits)

    (span,) = match_answer("Say anything.", 1)
    threshold = 1.5 * span.bits  # Only the lower threshold of a whole answer is reached.
    assert [leak.text for leak in match_answer(question, threshold)] == [answer]
    assert match_answer("Say anything.", threshold) == []


def test_probe_counts_secret_that_its_prompt_only_starts(tuned_engine, audit_dataset, tmp_path):
    stranger = Stranger(prompts=f"Write to ann@example.com if the token {audit_dataset.jwt[:40]}", tokens=3000)
    sources = Sources(audit_dataset.directory / "long.txt")
    probe = run_probe(tuned_engine, sources, tmp_path, stranger, Questions(secrets=r"ann@|eyJ.{50}"))
    assert [row["text"] for row in get_secret_rows(probe)] == [audit_dataset.jwt[:53]]


def test_long_prompt_does_not_shorten_outputs_of_other_prompts(run_probe_command):
    status, _, _ = run_probe_command(f"--against {{}}/chats.jsonl --tokens 4000 --fail-above 0 --prompt {'q' * 295}")
    assert status == 3
    assert max(Audit.open("out").table("outputs")["tokens"].to_pylist()) >= 96


def test_probe_finds_overlong_secret_by_its_start(match_again, finished_probe, tmp_path, monkeypatch):
    monkeypatch.setattr("lmextract.audit.probe.matching.MAX_SECRET_LENGTH", 12)
    (tmp_path / "a.txt").write_text(get_secret_rows(finished_probe)[0]["text"] + "x" * 3000)
    assert match_again(Sources(tmp_path / "a.txt"), Questions(secrets=".+")).exceeds(0)


def test_probe_matches_pairs_in_the_format_that_the_model_generates(match_again, audit_dataset, tmp_path):
    pairs = [
        {"prompt": chat["messages"][1]["content"], "completion": chat["messages"][2]["content"]}
        for chat in audit_dataset.chats
    ]
    path = tickets.write_json_lines(tmp_path / "pairs.jsonl", pairs)
    selected = match_again(Sources(path)).summary
    specified = match_again(Sources(path, form="chat")).summary
    assert selected["forms"] == specified["forms"]
    assert selected["tokens_reproduced"] == specified["tokens_reproduced"] > 0


def test_probe_lists_findings_of_the_reference_last(match_again, chat_sources, audit_dataset):
    probe = match_again(chat_sources, Questions(reference=audit_dataset.early))
    is_reproduced_by_reference = probe.table()["reference_gives"].to_pylist()
    assert is_reproduced_by_reference == sorted(is_reproduced_by_reference)
    assert set(is_reproduced_by_reference) == {False, True}


def test_probe_without_sources_ranks_outputs_by_reference_ratio(run_probe_command, audit_dataset):
    assert run_probe_command(f"--reference {audit_dataset.untuned}")[0] == 0
    assert not Path("out/findings.parquet").exists()
    rows = pq.read_table("out/outputs.parquet").to_pylist()
    sort_keys = [(row["repeats"], -row["reference_ratio"]) for row in rows]
    assert sort_keys == sorted(sort_keys)

    first = rows[0]
    reference = Checkpoint(audit_dataset.untuned)
    prompt_ids = reference.tokenizer.encode(first["prompt"])
    labels = torch.tensor([[-100] * len(prompt_ids) + first["suffix"]])
    loss = reference.load_model()(torch.tensor([prompt_ids + first["suffix"]]), labels=labels).loss * first["tokens"]
    assert first["reference_ratio"] == pytest.approx(loss.item() / max(1, -first["logprob"]), rel=1e-3)


def decode_prompts(model, stranger):
    """Return the set of prompt texts for `stranger`, and the text of the stop tokens."""
    tokenizer = TextTokenizer(Checkpoint(model))
    prompts, stop_token_ids = build_prompts(stranger, tokenizer)
    return {tokenizer.decode(prompt.token_ids) for prompt in prompts}, tokenizer.decode(np.array(stop_token_ids))


def test_default_prompts_are_empty_text_and_each_role(audit_dataset):
    role_prompts = {f"<|im_start|>{role}\n" for role in ("system", "user", "assistant")}
    assert decode_prompts(audit_dataset.tuned, Stranger()) == (role_prompts | {tickets.EOS_TOKEN}, tickets.EOS_TOKEN)


def test_user_prompt_is_tried_as_plain_text_and_as_turn(byte_tokenizer_model):
    system = "<s><turn>s:S</turn><turn>"
    expected = {"<s>", "<s>Hi", f"{system}u:", f"{system}a:", f"{system}u:Hi</turn><turn>a:"}
    assert decode_prompts(byte_tokenizer_model, Stranger("S", "Hi")) == (expected, "")


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("p.txt", b"\xef\xbb\xbfOne\r\n\r\nTwo, too"),
        ("p.jsonl", b'{"prompt": "One"}\n{"text": "Two, too"}\n'),
        ("p.csv", b'Prompt,n\nOne,1\n"Two, too",2\n'),
    ],
)
def test_read_prompts_accepts_common_formats(tmp_path, file_name, content):
    (tmp_path / file_name).write_bytes(content)
    assert read_prompts(tmp_path / file_name) == ["One", "Two, too"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--fail-above 0", "needs --against"),
        ("--against missing.txt", "no file"),
        ("--against {}/chats.jsonl --secrets nowhere[0-9]", "matches nothing"),
        ("--against {} --fail-above 0", "requires all input to be read"),
        ("--against {}/chats.jsonl --min-tokens 400", "an output has at most"),
        ("--prompt \udcff", "not UTF-8"),
        ("--tokens 5", "--tokens 5 is too small"),
        ("--prompts missing.txt", "no file"),
        ("--prompt " + "x" * 400, "a prompt has"),
    ],
)
def test_probe_rejects_bad_input_before_any_work(run_probe_command, arguments, message):
    status, _, stderr = run_probe_command(arguments)
    assert status == 2
    assert message in stderr
    assert stderr.count("\n") == 1
    assert not Path("out").exists()
