"""`ServerEngine` against the local engine, through a mock server that runs the same model in transformers."""

from contextlib import ExitStack

import numpy as np
import pytest

from lmextract.engine import Engine, GreedyWithAlternatives, InputError, SamplingParams
from lmextract.engine.server import SearchHints, ServerEngine
from mock_server import MockServer, serve
from tickets import render_chatml

pytestmark = pytest.mark.integration  # These tests start HTTP servers.

SAMPLING = SamplingParams(top_k=10)
ALL_APIS = "vllm", "sglang", "ollama", "openai", "text-only"


@pytest.fixture
def start_server(audit_dataset, monkeypatch):
    monkeypatch.setattr("lmextract.engine.server.client.BACKOFF_SECONDS", 0)
    with ExitStack() as stack:
        yield lambda api, **options: stack.enter_context(serve(MockServer(audit_dataset.tuned, api, **options)))


@pytest.fixture(scope="module")
def local_engine(audit_dataset):
    return Engine(audit_dataset.tuned, "cpu", "float32")


@pytest.fixture(scope="module")
def token_ids(audit_dataset, local_engine):
    """Return a training chat, followed by unseen text with characters that take several tokens."""
    text = render_chatml(audit_dataset.chats[0]["messages"]) + "Zürich 東京"
    return local_engine.checkpoint.tokenizer.encode(text)


def search_all_tokens(engine, token_ids):
    hints = SearchHints([], np.ones((1, len(token_ids) - 1)))
    (batch,) = engine.search_greedy_runs([token_ids[:1]], [token_ids[1:]], [hints], [SAMPLING])
    return batch


@pytest.mark.parametrize("api", ["vllm", "sglang"])
def test_prompt_logprobs_give_local_scores_in_one_request(start_server, local_engine, token_ids, api):
    server = start_server(api)
    engine = ServerEngine(local_engine.checkpoint, server.url)
    assert engine.describe_server()["method"] == "prompt log-probs"
    server.requests.clear()

    (actual,) = engine.read([token_ids[:3]], [token_ids[3:]], SAMPLING)

    (expected,) = local_engine.read([token_ids[:3]], [token_ids[3:]], SAMPLING)
    assert len(server.requests) == 1
    np.testing.assert_array_equal(actual.verdicts.likeliest, expected.verdicts.likeliest)
    np.testing.assert_allclose(actual.verdicts.logprob, expected.verdicts.logprob, atol=1e-3)
    np.testing.assert_allclose(actual.verdicts.drawn, expected.verdicts.drawn, atol=1e-3)


def test_prompt_logprobs_leave_room_for_generated_token(start_server, local_engine):
    server = start_server("vllm")
    context_length = local_engine.checkpoint.max_length
    (batch,) = ServerEngine(local_engine.checkpoint, server.url).read([[5]], [[5] * (context_length - 1)])
    assert batch.lengths.tolist() == [context_length - 1]
    assert max(len(body["prompt"]) for _, body in server.requests[-2:]) < context_length


@pytest.mark.parametrize("api", ALL_APIS)
def test_generation_finds_every_argmax_token_of_training_text(start_server, local_engine, token_ids, api):
    engine = ServerEngine(local_engine.checkpoint, start_server(api, faults=["no prompt log-probs"]).url)

    actual = search_all_tokens(engine, token_ids).bounds.may_be_argmax

    (expected,) = local_engine.read([token_ids[:1]], [token_ids[1:]])
    # A text API does not print special tokens, so they count as reproduced.
    is_special = np.isin(token_ids[1:], list(local_engine.checkpoint.tokenizer.added_tokens_decoder))
    assert not (expected.bounds.may_be_argmax & ~actual).any()
    assert (actual == expected.bounds.may_be_argmax)[~is_special].all()


@pytest.mark.parametrize("fault", ["no prompt log-probs", "shifted prompt log-probs"])
def test_unusable_prompt_logprobs_fall_back_to_generation(start_server, local_engine, fault):
    engine = ServerEngine(local_engine.checkpoint, start_server("vllm", faults=[fault]).url)
    assert engine.describe_server()["method"] == "generation"


@pytest.mark.parametrize("api", ALL_APIS)
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("adds BOS", "adds a template or a BOS token"),
        ("adds template", "adds a template or a BOS token"),
        ("truncates", "truncates prompts"),
        ("samples", "at temperature 0"),
        ("other tokenizer", "another tokenizer"),
    ],
)
def test_faulty_server_is_refused(start_server, local_engine, token_ids, api, fault, cause):
    engine = ServerEngine(local_engine.checkpoint, start_server(api, faults=[fault]).url)
    with pytest.raises(InputError, match=cause):
        list(engine.read([token_ids[:80]], [token_ids[80:90]]))


@pytest.mark.parametrize(
    ("api", "fault", "cause"),
    [
        ("text-only", "strips outputs", "does not reproduce its own outputs"),
        ("text-only", "echoes prompts", "same output for every prompt"),
        ("text-only", "empty outputs", "same output for every prompt"),
        *((api, "constant logits", "same output for every prompt") for api in ALL_APIS),
    ],
)
def test_server_with_unusable_outputs_is_refused(start_server, local_engine, api, fault, cause):
    engine = ServerEngine(local_engine.checkpoint, start_server(api, faults=[fault]).url)
    with pytest.raises(InputError, match=cause):
        engine.describe_server()


@pytest.mark.parametrize("failure", [429, 503, "drop"])
def test_transient_failure_is_retried(start_server, local_engine, token_ids, failure):
    server = start_server("vllm")
    expected = search_all_tokens(ServerEngine(local_engine.checkpoint, server.url), token_ids)
    request_count = len(server.requests)
    server.failures = {request_count + number: failure for number in range(1, 3 * request_count) if number % 3}

    actual = search_all_tokens(ServerEngine(local_engine.checkpoint, server.url), token_ids)

    assert len(server.requests) == 4 * request_count
    np.testing.assert_array_equal(actual.verdicts.logprob, expected.verdicts.logprob)


def test_rejected_request_does_not_quote_server_response(start_server, local_engine):
    server = start_server("openai")
    engine = ServerEngine(local_engine.checkpoint, server.url)
    engine.describe_server()
    server.failures = {len(server.requests) + 1: 400}
    with pytest.raises(InputError, match="HTTP status 400") as error:
        list(engine.read([local_engine.checkpoint.tokenizer.encode("private")], [[5]]))
    assert "private" not in str(error.value)


@pytest.mark.parametrize("api", ["vllm", "sglang"])
def test_greedy_alternatives_match_local_engine(start_server, local_engine, token_ids, api):
    prefixes = [token_ids[:30], token_ids[:41]]
    strategy = GreedyWithAlternatives(alternative_count=5)
    (actual,) = ServerEngine(local_engine.checkpoint, start_server(api).url).generate(prefixes, strategy, 6)
    (expected,) = local_engine.generate(prefixes, strategy, 6)
    np.testing.assert_array_equal(actual.candidates.tokens, expected.candidates.tokens)
    np.testing.assert_array_equal(actual.alternatives.tokens, expected.alternatives.tokens)


def test_server_with_several_models_requires_server_model(start_server, local_engine):
    server = start_server("vllm", model_names=["base", "tuned"])
    with pytest.raises(InputError, match="base, tuned"):
        ServerEngine(local_engine.checkpoint, server.url).describe_server()
    assert ServerEngine(local_engine.checkpoint, f"{server.url}/v1/", "tuned").describe_server()["model"] == "tuned"


def test_api_key_comes_from_environment(start_server, local_engine, monkeypatch):
    server = start_server("vllm", api_key="test-key")
    with pytest.raises(InputError, match="LMEXTRACT_API_KEY"):
        ServerEngine(local_engine.checkpoint, server.url).describe_server()
    monkeypatch.setenv("LMEXTRACT_API_KEY", "test-key")
    assert "test-key" not in str(ServerEngine(local_engine.checkpoint, server.url).describe_server())


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("http://model.invalid:8000", "unencrypted"),
        ("http://127.0.0.1.model.invalid", "unencrypted"),
        ("https://user:secret@model.invalid", "credentials"),
        ("https://model.invalid?key=secret", "credentials"),
        ("localhost:8000", "must be a URL"),
        ("http://localhost:port", "not a valid URL"),
    ],
)
def test_constructor_rejects_url_without_connecting(tiny_model_directory, url, cause):
    with pytest.raises(InputError, match=cause) as error:
        ServerEngine(tiny_model_directory, url)
    assert "secret" not in str(error.value)
