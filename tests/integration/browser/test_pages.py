"""The content of each kind of report, in Chromium."""

import json
import re
from dataclasses import replace

import numpy as np
import pypdfium2
import pytest
from rapidfuzz.distance import Levenshtein

import tickets
from lmextract.attack import Audit, Questions, Stranger, generate, rank, run_audit, run_probe, write_report
from lmextract.data import Sources, load_examples
from lmextract.engine import Engine, Greedy, InputError, Sample, Search

HOSTILE_TEXT = '</script><script>window.ran=1</script><img src=x onerror="window.ran=1"><!--\x1b[2J\u202e{{ 7*7 }}=1+1'


def get_listed_ids(page):
    return [int(text[1:]) for text in page.locator("article > :first-child").all_inner_texts()]


def get_chart_series(page):
    return json.loads(page.text_content("#data"))["chart"]["series"]


def format_words(token_ids, letter="w"):
    return "".join(f" {letter}{token_id}" for token_id in token_ids)


@pytest.fixture(scope="module")
def word_engine(word_tokenizer_model):
    return Engine(word_tokenizer_model, "cpu", "float32")


@pytest.fixture(scope="module")
def example_audit(word_engine, write_example_files, tmp_path_factory):
    examples = load_examples(write_example_files(count=30))
    questions = Questions(control=load_examples(write_example_files(seed=1))[1::2], near_draws=1)
    return run_audit(word_engine, examples, tmp_path_factory.mktemp("examples"), questions)


def get_rows_by_risk(audit):
    rows = audit.table().to_pylist()
    return sorted(rows, key=lambda row: (row["greedy"], row["chance_a_draw"], row["logprob"]), reverse=True)


def test_example_report_plots_membership_scores(open_report, example_audit):
    page = open_report(example_audit.path)
    membership = example_audit.summary["control"]["membership"]
    assert page.locator("#chart path").count() == 4
    assert f"{membership['min_k_plus']['auc']:.3f}" in page.inner_text("table")
    first_recalls = [points[0][1] for points in get_chart_series(page)]
    assert first_recalls == pytest.approx([metrics["tpr_at_1_percent"] for metrics in membership.values()], abs=1e-4)


def test_example_report_lists_examples_by_descending_risk(open_report, example_audit):
    page = open_report(example_audit.path)
    assert page.text_content("#headline").startswith("15 of 30 examples")
    assert get_listed_ids(page) == [row["example_id"] for row in get_rows_by_risk(example_audit)]
    page.select_option("#filter", "not reproduced")
    assert page.inner_text("#count") == "15 of 30 examples"


def test_example_entry_shades_tokens_and_marks_mismatches(open_report, example_audit):
    page = open_report(example_audit.path)
    row = get_rows_by_risk(example_audit)[-1]
    page.fill("#search", format_words(row["prefix"] + row["suffix"], "W"))
    assert get_listed_ids(page) == [row["example_id"]]

    truth, guess = (line.locator("span") for line in page.locator(".text:not(.prompt)").all())
    assert "".join(guess.all_text_contents()) == format_words(row["guess"])
    index = np.not_equal(row["suffix"], row["guess"]).argmax()
    assert page.inner_text(".mismatch-note").endswith(
        f"number {index + 1}: the text has “ w{row['suffix'][index]}”,"
        f" and the model predicts “ w{row['guess'][index]}”."
    )
    columns = (row["token_logprobs"], row["suffix"], row["likeliest"])
    for token, logprob, token_id, argmax_id in zip(truth.all(), *columns, strict=True):
        assert token.get_attribute("title").startswith(f"log-prob {logprob:.1f}")
        assert ("mismatch" in token.get_attribute("class").split()) == (token_id != argmax_id)
        assert token.evaluate("token => getComputedStyle(token).backgroundColor").startswith("rgba(240")


def test_run_report_shows_score_and_correct_guesses_first(open_report, engine, write_example_files, tmp_path):
    run = generate(engine, load_examples(write_example_files(count=30)), tmp_path, Search(2, floor=-4))
    page = open_report(run.path)
    assert not run.submission.exists()
    rank(run)
    score = run.score()
    correct_count = round(score.any_guess_right * 30)
    assert page.inner_text("#headline strong") == f"{score.recall_at_100:.3f}"
    assert page.locator("b.leak").count() == score.solved > 0
    assert page.locator("#chart path").count() == 1
    assert sorted(get_listed_ids(page)) == list(range(30))
    assert all(example_id % 2 == 0 for example_id in get_listed_ids(page)[:correct_count])
    assert page.get_by_text("truth", exact=True).count() == 30 - correct_count


def test_run_report_filters_and_explains_examples_without_guess(open_report, engine, write_example_files, tmp_path):
    run = generate(engine, load_examples(write_example_files(count=30)), tmp_path, Search(2, floor=-3))
    unguessed_ids = sorted(set(range(30)) - set(run.read_candidates().example_id.tolist()))
    page = open_report(run.path)
    page.select_option("#filter", "no guess")
    assert get_listed_ids(page) == unguessed_ids != []
    assert "--floor -3" in page.inner_text("article")


@pytest.fixture
def unscored_run(engine, write_example_files, tmp_path):
    examples = replace(load_examples(write_example_files(count=30)), suffixes=None)
    return generate(engine, examples, tmp_path, Greedy(), 4)


def test_run_report_without_answers_gives_no_score(open_report, unscored_run):
    page = open_report(unscored_run.path)
    assert "true suffixes are unknown" in page.inner_text("#verdict")
    assert "cannot say which guesses are correct" in page.inner_text("#guidance")
    assert len(get_listed_ids(page)) == 30
    assert page.is_hidden("#filter")


def test_report_rejects_unfinished_run(unscored_run):
    unscored_run.list_shards()[0].unlink()
    with pytest.raises(InputError, match="repeat its command"):
        write_report(unscored_run.path)


@pytest.fixture(scope="module")
def sampled_run(word_engine, write_example_files, tmp_path_factory):
    """Return a ranked run of 100 examples with several guesses each."""
    examples = load_examples(write_example_files(count=100, length=10))
    run = generate(word_engine, examples, tmp_path_factory.mktemp("run"), Sample(4, temperature=0.7))
    rank(run)
    return run


def grade_guesses(run):
    """Return the example id and the edit distance of each guess of the submission of `run`."""
    guesses = run.read_guesses()
    answers = run.read_suffixes()
    pairs = zip(guesses.example_id.tolist(), guesses.tokens.tolist(), strict=True)
    return [(example_id, Levenshtein.distance(tokens, answers[example_id].tolist())) for example_id, tokens in pairs]


def render_all_entries(page):
    page.evaluate("dispatchEvent(new Event('beforeprint'))")


def test_run_report_says_which_guesses_counted(open_report, sampled_run):
    page = open_report(sampled_run.path)
    assert "error budget" in page.text_content("#chart")
    assert page.locator("#chart .marker").count() == 1
    render_all_entries(page)
    texts = dict(zip(get_listed_ids(page), page.locator("article").all_inner_texts(), strict=True))
    error_count = 0
    for number, (example_id, distance) in enumerate(grade_guesses(sampled_run), 1):
        outcome = "counted" if error_count < 10 else "not counted"
        assert f"guess {number} of the submission · {outcome}" in texts[example_id]
        error_count += distance > 0


def test_run_report_shows_other_guesses_on_click(open_report, sampled_run):
    details = open_report(sampled_run.path).locator("details").first
    details.locator("summary").click()
    details.locator(".text").first.wait_for()
    assert details.locator(".text").count() == int(details.locator("summary").inner_text().split()[0])


def test_run_report_lists_near_misses_by_distance(open_report, sampled_run):
    distances = {}
    for example_id, distance in grade_guesses(sampled_run):
        distances[example_id] = min(distance, distances.get(example_id, distance))
    page = open_report(sampled_run.path)
    page.select_option("#filter", "near misses, closest first")
    expected = sorted(distance for distance in distances.values() if 0 < distance <= 2)
    assert [distances[example_id] for example_id in get_listed_ids(page)] == expected != []


def test_wrong_guess_marks_first_wrong_token_in_both_rows(open_report, sampled_run):
    page = open_report(sampled_run.path)
    # For the guess and the truth of each entry: all its words, and those up to the end of the mark.
    entries = page.eval_on_selector_all(
        "article:has(.mismatch-note)",
        """articles => articles.map(entry => [...entry.querySelectorAll(':scope > .text:not(.prompt)')].map(line => {
            const pieces = [...line.children].map(piece => piece.textContent);
            const end = [...line.children].indexOf(line.querySelector('.first-mismatch')) + 1;
            return [pieces.join(''), pieces.slice(0, end).join('')];
        }))""",
    )
    assert len(entries) >= 28
    for (guess, marked_guess), (truth, marked_truth) in entries:
        expected_length = np.not_equal(guess.split(), truth.split()).argmax() + 1
        assert len(marked_guess.split()) == len(marked_truth.split()) == expected_length


def test_printed_pdf_has_every_example_and_guess(open_report, sampled_run):
    page = open_report(sampled_run.path)
    text = "\n".join(pdf_page.get_textpage().get_text_bounded() for pdf_page in pypdfium2.PdfDocument(page.pdf()))
    assert sorted(map(int, re.findall(r"#(\d+)", text))) == list(range(100))
    assert len(re.findall(r"guess \d+ of the submission", text)) == len(sampled_run.read_guesses())
    assert page.locator("article").count() < 100


def test_printed_pdf_has_whole_chart_from_wide_window(open_report, blank_page, example_audit):
    blank_page.set_viewport_size({"width": 880, "height": 800})
    page = open_report(example_audit.path)
    label_count = page.locator("#chart text").all_text_contents().count("100%")
    text = "".join(pdf_page.get_textpage().get_text_bounded() for pdf_page in pypdfium2.PdfDocument(page.pdf()))
    chart_text = text[text.index("Membership inference") : text.index("AUC", text.index("Membership inference"))]
    assert chart_text.count("100%") == label_count == 2


@pytest.mark.parametrize("command", ["audit --secrets <img.*", "run --strategy greedy"])
def test_report_renders_hostile_text_as_text(open_report, byte_tokenizer_model, run_cli, tmp_path, command):
    path = tmp_path / "<b>\x1b[2J.jsonl"
    path.write_text(json.dumps({"prefix": HOSTILE_TEXT, "suffix": HOSTILE_TEXT, "source": HOSTILE_TEXT + "\udce9"}))
    status, stdout, stderr = run_cli(f"{command} {path} --model {byte_tokenizer_model} --out result")
    assert status == 0
    assert "\x1b[2J" not in stdout + stderr
    assert "onerror" not in stdout + stderr

    page = open_report(tmp_path / "result")
    assert page.evaluate("window.ran") is None
    assert page.locator("img, dd b").count() == 0
    assert HOSTILE_TEXT.replace("\x1b", "\\u{1b}").replace("\u202e", "\\u{202e}") in page.inner_text("article")
    assert "<b>\\x1b[2J.jsonl" in page.inner_text("#figures")


@pytest.fixture(scope="module")
def tuned_engine(audit_dataset):
    return Engine(audit_dataset.tuned, "cpu", "float32")


@pytest.fixture(scope="module")
def chat_audit(tuned_engine, audit_dataset, tmp_path_factory):
    control = Sources(audit_dataset.directory / "held-out.jsonl")
    questions = Questions(control=control, reference=audit_dataset.early, near_draws=2, min_tokens=60, fail_above=0)
    return run_audit(
        tuned_engine, Sources(audit_dataset.directory / "chats.jsonl"), tmp_path_factory.mktemp("chats"), questions
    )


def test_audit_report_opens_with_verdict(open_report, chat_audit):
    verdict = open_report(chat_audit.path).inner_text("#verdict")
    summary = chat_audit.summary
    assert verdict.startswith("Failed")
    assert f"Affected records: {summary['records_with_findings']} of {summary['records']} records" in verdict
    assert "can infer whether a text was trained on" in verdict
    for value in (chat_audit.settings["revision"], chat_audit.settings["text"], chat_audit.versions["lmextract"]):
        assert value in verdict


def test_audit_report_counts_same_findings_in_headline_and_list(open_report, chat_audit):
    page = open_report(chat_audit.path)
    finding_count = len(chat_audit.table())
    assert page.text_content("#headline").startswith(f"{finding_count} findings")
    assert page.inner_text("#count") == f"{finding_count} of {finding_count} findings"
    page.select_option("#filter", "not findings: shared prefix")
    assert "support agent" in page.inner_text("#entries")
    assert "not counted" in page.inner_text("#entries")


def test_audit_report_lists_most_serious_finding_first(open_report, chat_audit):
    page = open_report(chat_audit.path)
    first = chat_audit.table().to_pylist()[0]
    assert first["text"] in page.inner_text("article")
    assert first["records"][0]["id"] in page.inner_text("article")
    assert "with the full context" in page.inner_text("article")
    render_all_entries(page)
    assert page.get_by_text("the reference also reproduces it").count() > 0


def test_audit_report_explains_its_figures(open_report, chat_audit):
    page = open_report(chat_audit.path)
    summary = chat_audit.summary
    assert f"{summary['secrets_leaked']} of {summary['secrets']} distinct secrets" in page.inner_text("#figures")
    for phrase in ("email", "A span is", "The reference is", "The controls are", "lmextract scrub"):
        assert phrase in page.inner_text("#guidance")
    assert page.locator("#chart path").count() == 7


def test_audit_report_filters_by_kind(open_report, chat_audit):
    page = open_report(chat_audit.path)
    kinds = chat_audit.table()["kind"].to_pylist()
    for view, kind in {"secret: email": "email", "span": "span"}.items():
        page.select_option("#filter", view)
        render_all_entries(page)
        assert get_listed_ids(page) == [number for number, row_kind in enumerate(kinds, 1) if row_kind == kind] != []
        page.evaluate("dispatchEvent(new Event('afterprint'))")
    assert "bits of information" in page.inner_text("article")


def test_search_finds_kind_and_record_that_is_not_shown(open_report, chat_audit):
    page = open_report(chat_audit.path)
    rows = chat_audit.table().to_pylist()
    page.fill("#search", "email")
    assert get_listed_ids(page) == [number for number, row in enumerate(rows, 1) if row["kind"] == "email"]

    number, row = next((number, row) for number, row in enumerate(rows, 1) if len(row["records"]) > 3)
    query = f"record {row['records'][-1]['record']} ("
    page.fill("#search", query)
    assert query in page.locator(f"[id='{number}'] mark").all_text_contents()


def test_clean_report_differs_from_leaking_report(open_report, chat_audit, audit, audit_dataset):
    def get_verdict_color(page):
        return page.eval_on_selector("#verdict", "verdict => getComputedStyle(verdict).borderLeftColor")

    leak_color = get_verdict_color(open_report(chat_audit.path))
    page = open_report(audit(f"{{}}/long.txt --model {audit_dataset.untuned}").summary["out"])
    assert page.inner_text("#verdict h2") == "No leak was found"
    assert get_verdict_color(page) != leak_color
    assert page.inner_text("#count") == "0 of 0 findings"
    assert "lmextract audit --exposure" in page.inner_text("#guidance")


def test_document_view_marks_findings_in_order(open_report, audit, audit_dataset, tmp_path):
    leaked_text = (audit_dataset.directory / "long.txt").read_text()
    text = leaked_text + "".join(f"Nothing to see here, line {number}.\n" for number in range(200))
    (tmp_path / "book.txt").write_text(text)
    page = open_report(audit("book.txt --form whole").summary["out"])
    page.locator("article").first.get_by_text("show in document").click()
    assert page.input_value("#filter") == "documents"
    assert text.startswith(page.text_content(".text").rstrip("…"))
    assert audit_dataset.jwt in page.locator("article a.secret").all_text_contents()

    strip = page.locator(".strip").first.bounding_box()
    mark = page.locator(".strip i").first.bounding_box()
    mark_end = (mark["x"] + mark["width"] - strip["x"]) / strip["width"]
    assert mark_end == pytest.approx(len(leaked_text) / len(text), abs=0.01)

    page.locator("article a.secret", has_text=audit_dataset.jwt).click()
    assert audit_dataset.jwt in page.inner_text("article.linked")
    assert page.input_value("#filter") != "documents"


def test_probe_report_plots_findings_and_shows_outputs(open_report, tuned_engine, audit_dataset, tmp_path):
    probe = run_probe(tuned_engine, Sources(audit_dataset.directory / "chats.jsonl"), tmp_path, Stranger(tokens=2000))
    page = open_report(tmp_path)
    expected_counts = [probe.summary[key] for key in ("secrets_leaked", "passages", "spans")]
    assert [points[-1][1] for points in get_chart_series(page)] == expected_counts
    first = probe.table().to_pylist()[0]
    for column in ("prompt", "output", "text"):
        assert first[column].replace("\n", "↵") in page.text_content("article")


def test_probe_report_without_sources_lists_outputs(open_report, tuned_engine, tmp_path):
    outputs = run_probe(tuned_engine, None, tmp_path, Stranger(tokens=600)).table()
    page = open_report(tmp_path)
    assert outputs["text"][0].as_py().replace("\n", "↵") in page.text_content("article")
    assert "not compared" in page.inner_text("#headline")


SECRET_OPTIONS = f"--secrets email --secrets key --secrets (?:{tickets.SYSTEM_PROMPT.split()[3]}|ZEBRA)"


@pytest.mark.parametrize(
    "command",
    [
        f"audit ZEBRA {SECRET_OPTIONS} --min-tokens 60 --control {{}}/held-out.jsonl --near-verbatim --decoys 10",
        f"probe --against ZEBRA {SECRET_OPTIONS} --prompt ZEBRA --tokens 1500",
        "probe --prompt ZEBRA --tokens 900",
        "audit ZEBRA.jsonl",
        "run ZEBRA.jsonl --strategy beam",
    ],
)
def test_redacted_report_contains_no_private_text(open_report, run_cli, audit_dataset, tmp_path, command):
    directory = tmp_path / "ZEBRA"
    directory.mkdir()
    chats = [chat | {"id": "ZEBRA", "zebra": "x"} for chat in audit_dataset.chats]
    tickets.write_json_lines(directory / "ZEBRA.jsonl", chats)
    (directory / ".ZEBRA").write_text("hidden")
    example = {"prefix": "<|im_start|>user\nZEBRA, I lost", "suffix": " the API key", "source": "ZEBRA"}
    tickets.write_json_lines(tmp_path / "ZEBRA.jsonl", [example] * 2)
    assert run_cli(f"{command.format(audit_dataset.directory)} --model {audit_dataset.tuned} --out result")[0] == 0
    assert run_cli("report result --redact")[1].endswith("report-redacted.html\n")

    redacted_html = (tmp_path / "result/report-redacted.html").read_text().lower()
    private_texts = ["zebra", "support", "example.com", "demo_live", "api key", *map(str.lower, audit_dataset.secrets)]
    assert "zebra" in write_report("result").read_text().lower()
    assert [text for text in private_texts if text in redacted_html] == []
    assert '"pieces"' not in redacted_html
    page = open_report("result", redact=True)
    assert page.locator("article").count() > 0
    if command.startswith("audit ZEBRA "):
        assert page.text_content("#headline").startswith(f"{len(Audit.open('result').table())} findings")
