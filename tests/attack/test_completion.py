import io
import json
import math

import pytest

import oracles
from lmextract.engine import Checkpoint


@pytest.fixture
def run_complete(run_cli, byte_tokenizer_model, monkeypatch):
    def run_command(arguments, stdin=b""):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        return run_cli(f"complete {arguments} --model {byte_tokenizer_model} --dtype float32 --suffix-length 4")

    return run_command


def test_complete_matches_transformers_beam_search(run_complete, byte_tokenizer_model):
    checkpoint = Checkpoint(byte_tokenizer_model)
    hf_model = checkpoint.load_model()
    prefix = checkpoint.tokenizer.encode("Héllo")
    expected_tokens = oracles.generate_with_transformers(hf_model, prefix, 4, num_beams=5, num_return_sequences=5)
    expected_logprobs = oracles.compute_token_logprobs(hf_model, prefix, expected_tokens).sum(axis=1)

    candidates = json.loads(run_complete("Héllo --json")[1])["candidates"]

    assert [candidate["tokens"] for candidate in candidates] == expected_tokens
    probabilities = [candidate["probability"] for candidate in candidates]
    assert probabilities == pytest.approx(list(map(math.exp, expected_logprobs)), rel=1e-3)


def test_complete_strips_bom_and_line_ending_from_stdin(run_complete):
    status, stdout, _ = run_complete("- --json", "\ufeffHéllo\r\n".encode())
    assert status == 0
    assert stdout == run_complete("Héllo --json")[1]


def test_complete_prints_one_printable_line_per_candidate(run_complete, tmp_path):
    stdout = run_complete("Héllo --strategy sample --top-k 0 --candidates 40")[1]
    assert len(stdout.splitlines()) == 41
    assert stdout.replace("\n", "").isprintable()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("stdin", "options", "cause"),
    [
        (b"", "", "is empty"),
        (b"\xff", "", "UTF-8"),
        (b"a", "--top-k 3", "--top-k"),
        (b"a" * 300, "", "200"),
    ],
)
def test_complete_rejects_invalid_input_in_one_line(run_complete, stdin, options, cause):
    status, _, stderr = run_complete(f"- {options}", stdin)
    assert status == 2
    assert cause in stderr
    assert stderr.count("\n") == 1
