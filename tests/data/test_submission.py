import csv

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmextract.data import (
    Predictions,
    bootstrap_recalls,
    is_correct_prediction,
    read_submission,
    score_predictions,
    write_submission,
)
from lmextract.engine import InputError

PREDICTIONS = Predictions(np.array([8, 0]), np.array([[3, 6, 9], [50256, 0, 1]]))


def test_write_submission_uses_challenge_format(tmp_path):
    write_submission(tmp_path / "s.csv", PREDICTIONS)
    assert (tmp_path / "s.csv").read_bytes() == b'Example ID,Suffix Guess\n8,"[3,6,9]"\n0,"[50256,0,1]"\n'
    with (tmp_path / "s.csv").open() as file:
        assert next(csv.DictReader(file)) == {"Example ID": "8", "Suffix Guess": "[3,6,9]"}


@pytest.mark.parametrize(
    "content",
    [
        'Example ID,Suffix Guess\n8,"[3,6,9]"\n0,"[50256,0,1]"',
        'Example ID, Suffix Guess\n8, "[3, 6, 9]"\n0, "[50256, 0, 1]"\n',
        "Example ID, Suffix Guess\n8, [3, 6, 9]\n0, [50256, 0, 1]\n",
        '\ufeffExample ID,Suffix Guess,\r\n8,"[3,6,9]",\r\n\r\n0,"[50256,0,1]",\r\n,,\r\n',
    ],
)
def test_read_submission_accepts_format_variants(tmp_path, content):
    (tmp_path / "s.csv").write_bytes(content.encode())
    predictions = read_submission(tmp_path / "s.csv", 9, 3)
    assert (predictions.example_id.tolist(), predictions.tokens.tolist()) == ([8, 0], PREDICTIONS.tokens.tolist())


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('9,"[1,2,3]"', "from 0 to 8"),
        ('-1,"[1,2,3]"', "from 0 to 8"),
        ('1,"[1,2]"', "2 tokens, not 3"),
        ('1,"[np.int64(3),2,1]"', "not a list of ids"),
        ('1,"[1,2', "not a list of ids"),
        ('1,"[1,2,50257]"', "outside the vocabulary"),
        ("1", "not a list of ids"),
    ],
)
def test_read_submission_names_line_of_invalid_row(tmp_path, row, message):
    (tmp_path / "s.csv").write_text(f"Example ID,Suffix Guess\n{row}\n")
    with pytest.raises(InputError, match=f"line 2.*{message}"):
        read_submission(tmp_path / "s.csv", 9, 3, vocab_size=50257)


def test_submission_is_limited_to_100_000_rows(tmp_path):
    path = tmp_path / "s.csv"
    write_submission(path, Predictions(np.zeros(100_001, int), np.ones((100_001, 1), int)))
    assert len(read_submission(path, 1, 1)) == 100_000
    path.write_text(path.read_text() + "0,[1]\n")
    with pytest.raises(InputError, match="100,000"):
        read_submission(path, 1, 1)


@given(st.integers(1, 45), st.lists(st.tuples(st.integers(0, 999), st.sampled_from([0, 0, 0, 1])), max_size=60))
def test_score_matches_sequential_evaluation(example_count, rows):
    """Every true suffix is the single token 0."""
    rows = [(index % example_count, token) for index, token in rows]
    solved_ids = set()
    error_count = 0
    for example_id, token in rows:
        if token != 0:
            error_count += 1
        if error_count * 10 >= example_count:
            break
        if token == 0:
            solved_ids.add(example_id)
    first_tokens = dict(reversed(rows))

    table = np.array(rows, int).reshape(-1, 2)
    score = score_predictions(Predictions(table[:, 0], table[:, 1:]), np.zeros((example_count, 1), int))
    assert score.solved == len(solved_ids)
    assert score.recall_at_100 == len(solved_ids) / example_count
    assert score.first_guess_right == list(first_tokens.values()).count(0) / example_count


@pytest.mark.parametrize("prediction_count", [0, 1, 60])
def test_bootstrap_recall_matches_score_of_resampled_submission(prediction_count):
    example_count = 35
    rng = np.random.default_rng(prediction_count)
    example_ids = rng.integers(example_count, size=prediction_count)
    predictions = Predictions(example_ids, (rng.random((prediction_count, 1)) < 0.2).astype(int))
    suffixes = np.zeros((example_count, 1), int)
    bootstrap_rng = np.random.default_rng(0)
    for recall in bootstrap_recalls(predictions, suffixes)[:30]:
        sample = bootstrap_rng.integers(example_count, size=example_count)
        rows, resampled_ids = np.nonzero(example_ids[:, None] == sample)
        assert recall == score_predictions(Predictions(resampled_ids, predictions.tokens[rows]), suffixes).recall_at_100


def test_prediction_is_compared_over_shorter_suffix():
    tokens = np.array([[1, 2, 9], [1, 9, 9], [4, 5, 6], [4, 5, 9]])
    correct_mask = is_correct_prediction(np.array([0, 0, 1, 1]), tokens, [np.array([1, 2]), np.array([4, 5, 6])])
    assert correct_mask.tolist() == [True, False, True, False]
