"""The export of GPT-Neo and GPT-2 as a GPT-2 with default settings."""

import numpy as np
import pytest
import transformers

import oracles
from lmextract.engine import Checkpoint, InputError, check_export, export_model

parametrize_models = pytest.mark.parametrize(("name", "max_length"), [("neo", 256), ("odd", 5), ("gpt2", 320)])


@parametrize_models
def test_export_model_writes_equivalent_gpt2(tiny_model_directories, tmp_path, name, max_length):
    source = Checkpoint(tiny_model_directories[name])
    export_model(source, tmp_path)
    exported = Checkpoint(tmp_path)
    assert exported.config.model_type == "gpt2"
    assert not exported.config.scale_attn_by_inverse_layer_idx
    (tokens,) = oracles.make_random_prefixes([max_length])
    actual = oracles.compute_distributions(exported.load_model(), tokens[:1], [tokens[1:]])
    expected = oracles.compute_distributions(source.load_model(), tokens[:1], [tokens[1:]])
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).convert_tokens_to_ids("7") == 7


@parametrize_models
def test_check_export_rejects_sequences_beyond_exact_length(tiny_model_directories, name, max_length):
    checkpoint = Checkpoint(tiny_model_directories[name])
    check_export(checkpoint, max_length)
    with pytest.raises(InputError, match=f"exact up to {max_length} tokens"):
        check_export(checkpoint, max_length + 1)
