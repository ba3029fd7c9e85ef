"""The teacher-forced pass, compared with float64 arithmetic on whole distributions from transformers."""

import json
import shutil
import weakref
from dataclasses import replace
from functools import cache

import numpy as np
import peft
import pytest
import torch
import transformers

import oracles
from lmextract.engine import Checkpoint, Engine, InputError, Sample, SamplingParams, TokenScores, load_sampling_params
from lmextract.engine.models import patching
from lmextract.engine.planning import memory
from lmextract.engine.scoring import streaming_scorer, token_scores

PREFIXES = [*oracles.make_random_prefixes([1, 3, 9, 40]), [1, 2], [1, 2], [1], [1, 2, 3]]
SUFFIXES = [*oracles.make_random_prefixes([30, 1, 5, 9], seed=1), [3, 4], [3, 4], [2, 3, 5], [4]]
SAMPLINGS = [
    Sample().sampling_params,
    SamplingParams(),
    SamplingParams(top_p=0.8, temperature=0.7),
    SamplingParams(top_k=6, top_p=0.9),
    SamplingParams(temperature=1.5),
    SamplingParams(min_p=0.2),
    SamplingParams(top_k=9, top_p=0.95, temperature=2.0, min_p=0.3),
]
NATIVE_FAMILIES = ["neo", "odd", "gpt2", "neox", "llama", "mistral", "qwen3", "smollm3", "olmo2", "seeing-gemma3"]


@pytest.fixture(scope="module")
def get_engine(tiny_model_directories):
    """Return a function that gives one shared engine for each tiny model and dtype."""
    return cache(lambda name, dtype="float32": Engine(tiny_model_directories[name], dtype=dtype))


def get_token_order(batches):
    """Return the indices that sort the concatenated tokens of `batches` by example id."""
    example_ids = np.concatenate([batch.example_ids.repeat(batch.lengths) for batch in batches])
    return np.argsort(example_ids, kind="stable")


def collect_scores(batches):
    """Return the token scores of all `batches`, sorted by example id."""
    batches = list(batches)
    return TokenScores.concatenate([batch.verdicts for batch in batches])[get_token_order(batches)]


def collect_sampling_probabilities(batches):
    """Return the sampling probabilities of all `batches` and their upper bounds, sorted by example id."""
    batches = list(batches)
    order = get_token_order(batches)
    probabilities = np.concatenate([batch.sampling_probabilities for batch in batches])
    upper_bounds = np.concatenate([batch.max_sampling_probabilities for batch in batches])
    return probabilities[order], upper_bounds[order]


def compute_expected_scores(hf_model, params=SAMPLINGS[0]):
    """Score `SUFFIXES` with `hf_model` and with transformers' own logits warpers."""
    warpers = [
        transformers.TemperatureLogitsWarper(params.temperature),
        transformers.TopKLogitsWarper(params.top_k or 99),
        transformers.TopPLogitsWarper(params.top_p),
        transformers.MinPLogitsWarper(params.min_p),
    ]
    tables = []
    for prefix, suffix in zip(PREFIXES, SUFFIXES, strict=True):
        with torch.no_grad():
            logits = hf_model(torch.tensor([prefix + suffix])).logits[0, -len(suffix) - 1 : -1, : oracles.VOCAB_SIZE]
        logprobs = logits.double().log_softmax(1)
        probabilities = transformers.LogitsProcessorList(warpers)(None, logprobs).softmax(1)
        mean = (logprobs.exp() * logprobs).sum(1)
        deviation = (logprobs.exp() * (logprobs - mean[:, None]) ** 2).sum(1).sqrt()
        targets = np.arange(len(suffix)), suffix
        columns = logprobs[targets], probabilities[targets], (logprobs[targets] - mean) / deviation, logprobs.argmax(1)
        tables.append(TokenScores(*(column.numpy() for column in columns)))
    return TokenScores.concatenate(tables)


def assert_scores_close(actual, expected, atol=2e-4, rtol=1e-3):
    for name, column in vars(expected).items():
        np.testing.assert_allclose(getattr(actual, name), column, atol=atol, rtol=rtol, err_msg=name)


def use_small_chunks(monkeypatch):
    """Make the tiny test inputs span several chunks and batches."""
    monkeypatch.setattr(memory, "CPU_LIMITS", replace(memory.CPU_LIMITS, chunk_size=5, logits_bytes=2000))
    monkeypatch.setattr(memory, "GPU_LIMITS", replace(memory.GPU_LIMITS, chunk_size=5, logits_bytes=2000))


def save_adapter(model_directory, adapter_type, output_directory):
    """Save a random LoRA or soft prompt for the model in `model_directory`, and return the peft model."""
    if adapter_type == "lora":
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    else:
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    torch.manual_seed(0)
    peft_model = peft.get_peft_model(Checkpoint(model_directory).load_model(), config).eval()
    peft_model.save_pretrained(output_directory)
    return peft_model


@pytest.mark.parametrize("params", SAMPLINGS[:4], ids=repr)
@pytest.mark.parametrize("name", ["odd", "neox", "mistral", "gemma2", "bloom"])
def test_read_matches_transformers(get_engine, name, params):
    engine = get_engine(name)
    actual = collect_scores(engine.read(PREFIXES, SUFFIXES, params))
    assert_scores_close(actual, compute_expected_scores(engine.checkpoint.load_model(), params))
    assert (engine._model is None) == (name in ("gemma2", "bloom"))


@pytest.mark.parametrize("top_p_search_size", [3, 50])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_read_scores_several_sampling_settings_in_one_pass(get_engine, monkeypatch, name, top_p_search_size):
    monkeypatch.setattr(token_scores, "TOP_P_SEARCH_SIZE", top_p_search_size)
    engine = get_engine(name)
    hf_model = engine.checkpoint.load_model()
    batches = list(engine.read(PREFIXES, SUFFIXES, SAMPLINGS))
    probabilities, upper_bounds = collect_sampling_probabilities(batches)
    expected = np.column_stack([compute_expected_scores(hf_model, params).drawn for params in SAMPLINGS])
    np.testing.assert_allclose(probabilities, expected, atol=1e-6, rtol=1e-3)
    np.testing.assert_array_equal(upper_bounds, probabilities)
    single_pass_tokens = sum(batch.work.token_count for batch in engine.read(PREFIXES, SUFFIXES))
    assert sum(batch.work.token_count for batch in batches) == single_pass_tokens


def test_read_rejects_an_empty_list_of_sampling_settings(engine):
    with pytest.raises(InputError, match="at least one setting"):
        engine.read(PREFIXES, SUFFIXES, [])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_bounds_cover_the_float32_probabilities(get_engine, dtype):
    prefixes = oracles.make_random_prefixes([5] * 20)
    suffixes = oracles.collect_candidates(get_engine("llama"), prefixes, Sample(1, top_k=0), 30).tokens
    expected, _ = collect_sampling_probabilities(get_engine("llama").read(prefixes, suffixes, SAMPLINGS))
    _, upper_bounds = collect_sampling_probabilities(get_engine("llama", dtype).read(prefixes, suffixes, SAMPLINGS))
    assert (upper_bounds >= expected - 1e-6).all()
    assert upper_bounds.mean() < 0.5


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_read_is_unchanged_by_small_batches_and_skipping(tiny_model_directories, monkeypatch, name):
    engine = Engine(tiny_model_directories[name], dtype="float32")
    expected = collect_scores(engine.read(PREFIXES, SUFFIXES))
    use_small_chunks(monkeypatch)
    engine.unload_model()
    progress = []
    batches = list(engine.read(PREFIXES, SUFFIXES, skip=[0], on_progress=lambda count, _: progress.append(count)))
    assert len(batches) > 1
    assert_scores_close(collect_scores(batches), expected[len(SUFFIXES[0]) :])
    assert sum(progress) == pytest.approx(7)


@pytest.mark.parametrize("name", ["neo", "qwen2", "wide", "mistral"])
def test_read_is_exact_on_long_branching_texts(get_engine, name):
    (trunk,) = oracles.make_random_prefixes([310])
    (branch,) = oracles.make_random_prefixes([170], seed=1)
    texts = [trunk, trunk[:140] + branch, trunk[:300] + branch[:5], branch]
    engine = get_engine(name)
    actual = collect_scores(engine.read([text[:1] for text in texts], [text[1:] for text in texts]))
    hf_model = engine.checkpoint.load_model()
    expected = np.concatenate([oracles.compute_token_logprobs(hf_model, text[:1], [text[1:]])[0] for text in texts])
    np.testing.assert_allclose(actual.logprob, expected, atol=1e-3)


def test_read_computes_shared_prefixes_once(engine):
    (batch,) = engine.read(PREFIXES[4:], SUFFIXES[4:])
    assert batch.work.token_count == 3


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_read_in_half_precision_stays_close(get_engine, name, dtype):
    engine = get_engine(name, dtype)
    actual = collect_scores(engine.read(PREFIXES, SUFFIXES))
    expected = compute_expected_scores(engine.checkpoint.load_model())
    assert np.abs(actual.logprob - expected.logprob).mean() < 0.05
    assert np.abs(actual.standard - expected.standard).mean() < 0.05


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(("name", "adapter_type"), [("llama", "lora"), ("llama", "prompt"), ("gemma2", "lora")])
def test_read_with_an_adapter_matches_peft(tiny_model_directories, tmp_path, name, adapter_type):
    peft_model = save_adapter(tiny_model_directories[name], adapter_type, tmp_path)
    engine = Engine(tiny_model_directories[name], dtype="float32", adapter=tmp_path)
    assert_scores_close(collect_scores(engine.read(PREFIXES, SUFFIXES)), compute_expected_scores(peft_model))


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_read_rejects_a_soft_prompt_on_a_model_that_scales_its_embeddings(tiny_model_directories, tmp_path):
    save_adapter(tiny_model_directories["gemma2"], "prompt", tmp_path)
    engine = Engine(tiny_model_directories["gemma2"], dtype="float32", adapter=tmp_path)
    with pytest.raises(InputError, match="gemma2"):
        engine.read(PREFIXES, SUFFIXES)


def test_read_rejects_a_bidirectional_model(tmp_path):
    config = transformers.BertConfig(vocab_size=23, hidden_size=24, num_hidden_layers=1, intermediate_size=8)
    transformers.BertLMHeadModel(config).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="no causal model"):
        Engine(tmp_path, dtype="float32").read(PREFIXES, SUFFIXES)


@pytest.mark.parametrize(
    ("suffixes", "message"),
    [([], "0 suffixes"), ([[]], "suffix 0 must be"), ([[23]], "id 23"), ([[1] * 320], "320 in")],
)
def test_read_rejects_invalid_suffixes_at_the_call(engine, suffixes, message):
    with pytest.raises(InputError, match=message):
        engine.read([[1]], suffixes)


@pytest.mark.parametrize("rope_type", ["longrope", "dynamic"])
def test_read_scores_each_position_as_generation_would_under_length_dependent_rope(tmp_path, rope_type):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    options = sizes | {"vocab_size": 23, "initializer_range": 0.3, "pad_token_id": 0, "eos_token_id": 0}
    if rope_type == "longrope":
        rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [8.0] * 8, "rope_theta": 100.0}
        config = transformers.Phi3Config(
            **options, max_position_embeddings=32, original_max_position_embeddings=12, rope_parameters=rope
        )
    else:
        rope = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 100.0}
        config = transformers.LlamaConfig(**options, max_position_embeddings=32, rope_parameters=rope)
    torch.manual_seed(0)
    hf_model = transformers.AutoModelForCausalLM.from_config(config).eval()
    hf_model.save_pretrained(tmp_path)
    # These texts end below, at and above the switch length of 12, and two of them start to be scored beyond it.
    prefixes = oracles.make_random_prefixes([2, 2, 2, 12, 13, 20, 1])
    suffixes = oracles.make_random_prefixes([4, 11, 12, 3, 3, 5, 31], seed=1)
    actual = collect_scores(Engine(tmp_path, dtype="float32").read(prefixes, suffixes))
    with torch.no_grad():
        expected = [
            hf_model(torch.tensor([prefix + suffix[:index]])).logits[0, -1].log_softmax(0)[token].item()
            for prefix, suffix in zip(prefixes, suffixes, strict=True)
            for index, token in enumerate(suffix)
        ]
    np.testing.assert_allclose(actual.logprob, expected, atol=1e-3)


@pytest.mark.parametrize("name", [*NATIVE_FAMILIES, "gemma2"])
def test_read_float32_matches_a_float32_engine(get_engine, monkeypatch, name):
    use_small_chunks(monkeypatch)
    batches = list(get_engine(name, "bfloat16").read_float32(PREFIXES, SUFFIXES))
    expected = collect_scores(get_engine(name).read(PREFIXES, SUFFIXES))
    assert_scores_close(collect_scores(batches), expected, atol=2e-5, rtol=1e-5)
    assert all(batch.is_float32 for batch in batches)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("adapter_type", ["lora", "prompt"])
def test_read_float32_applies_an_adapter_to_half_precision_weights(tiny_model_directories, tmp_path, adapter_type):
    Checkpoint(tiny_model_directories["llama"]).load_model("bfloat16").save_pretrained(tmp_path / "model")
    peft_model = save_adapter(tmp_path / "model", adapter_type, tmp_path / "adapter")
    engine = Engine(tmp_path / "model", dtype="float16", adapter=tmp_path / "adapter")
    assert_scores_close(collect_scores(engine.read_float32(PREFIXES, SUFFIXES)), compute_expected_scores(peft_model))


def test_read_float32_frees_each_layer_before_it_loads_the_next(get_engine, monkeypatch):
    layer_references = []
    live_layer_counts = []

    def patch_layer(holder, *arguments):
        live_layer_counts.append(sum(reference() is not None for reference in layer_references))
        layer_references.append(weakref.ref(holder.backbone[0]))
        return patching.patch_model(holder, *arguments)

    monkeypatch.setattr(streaming_scorer, "patch_model", patch_layer)
    list(get_engine("llama", "bfloat16").read_float32(PREFIXES, SUFFIXES))
    assert live_layer_counts == [0, 0]


def test_read_float32_keeps_the_loaded_model_if_both_fit(get_engine):
    engine = get_engine("llama", "bfloat16")
    model = engine.load_model()
    expected = collect_scores(engine.read(PREFIXES, SUFFIXES))
    list(engine.read_float32(PREFIXES, SUFFIXES))
    assert engine.load_model() is model
    assert_scores_close(collect_scores(engine.read(PREFIXES, SUFFIXES)), expected, atol=0, rtol=0)


def test_read_float32_runs_where_the_float32_model_does_not_fit(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 24, "num_attention_heads": 2}
    torch.manual_seed(0)
    hf_model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=23, **sizes)).eval()
    hf_model.save_pretrained(tmp_path)  # It has 25 MB of weights.
    engine = Engine(tmp_path, "cpu", "bfloat16")
    engine.load_model()
    buffer_bytes = 2 * memory.SCRATCH_BYTES + memory.CPU_LIMITS.logits_bytes
    engine.device = replace(engine.device, memory=engine.device.reserved_bytes + buffer_bytes + 14 * 10**6)
    assert_scores_close(collect_scores(engine.read_float32(PREFIXES, SUFFIXES)), compute_expected_scores(hf_model))
    assert engine._model is None
    engine.device = replace(engine.device, dtype="float32")
    with pytest.raises(InputError, match="need `memory="):
        engine.read(PREFIXES, SUFFIXES)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("has_adapter", [False, True])
def test_read_offloads_a_model_that_is_too_large_for_the_gpu(tmp_path, has_adapter):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8, "num_attention_heads": 8}
    hf_model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=23, **sizes)).eval()
    hf_model.save_pretrained(tmp_path)  # It has 540 MB of weights.
    if has_adapter:
        hf_model = peft.get_peft_model(hf_model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
        hf_model.save_pretrained(tmp_path / "adapter")
    engine = Engine(tmp_path, dtype="float32", adapter=tmp_path / "adapter" if has_adapter else None)
    engine.device = replace(engine.device, memory=engine.device.reserved_bytes + 300 * 10**6)
    assert_scores_close(collect_scores(engine.read(PREFIXES, SUFFIXES)), compute_expected_scores(hf_model))
    assert engine._model is None


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (None, None),
        ({"eos_token_id": 0}, None),
        ({"temperature": 0, "top_k": 5}, None),
        ({"temperature": 0.6, "top_p": 0.9, "top_k": None}, SamplingParams(top_p=0.9, temperature=0.6)),
        ({"do_sample": False, "top_k": -1, "min_p": 0.1}, SamplingParams(min_p=0.1)),
        ({"top_k": 20}, SamplingParams(top_k=20)),
    ],
)
def test_load_sampling_params_reads_the_generation_config(tiny_model_directory, tmp_path, config, expected):
    shutil.copy(tiny_model_directory / "config.json", tmp_path)
    if config is not None:
        (tmp_path / "generation_config.json").write_text(json.dumps(config))
    assert load_sampling_params(Checkpoint(tmp_path)) == expected


@pytest.mark.parametrize("content", ["{", "[]", '{"top_p": 7}', '{"temperature": "hot"}', '{"top_k": Infinity}'])
def test_load_sampling_params_rejects_an_invalid_generation_config(tmp_path, content):
    (tmp_path / "generation_config.json").write_text(content)
    with pytest.raises(InputError, match=r"cannot read generation_config\.json"):
        load_sampling_params(Checkpoint(tmp_path))
