"""The tokenizer of a GGUF file.

For byte-level BPE, transformers' own conversion treats an unknown pre-tokenizer as GPT-2's, splits special tokens that
are not ASCII, and omits a BOS token that llama.cpp adds. Other token ids would hide memorized text.
"""

from pathlib import Path
from typing import Any

CONTROL_TOKEN_TYPE = 3
USER_DEFINED_TOKEN_TYPE = 4
# These are llama.cpp's names. The first group splits text as GPT-2 does, and the second also splits off each digit.
GPT2_PRE_TOKENIZERS = ("gpt-2", "phi-2", "mpt", "olmo")
DIGIT_PRE_TOKENIZERS = ("smollm", "starcoder", "refact")
# These keep a word that is in the vocabulary whole, and add a BOS token unless the file disables that.
LLAMA3_PRE_TOKENIZERS = ("llama3", "llama-v3", "llama-bpe", "falcon3", "pixtral", "lfm2", "tekken")


def build_tokenizer(path: Path, metadata: dict[str, Any]) -> Any:
    """Return the transformers tokenizer of the GGUF file at `path`, whose metadata is `metadata`."""
    import transformers
    from transformers.integrations.gguf import convert_gguf_tokenizer, get_gguf_tokenizer

    architecture, vocabulary, options = get_gguf_tokenizer(str(path))
    if metadata["tokenizer.ggml.model"] == "gpt2":
        pre_tokenizer_name = metadata.get("tokenizer.ggml.pre", "gpt-2" if architecture == "gpt2" else None)
        backend = _build_byte_level_bpe(metadata, pre_tokenizer_name)
        options.setdefault("add_bos_token", pre_tokenizer_name in LLAMA3_PRE_TOKENIZERS)
    else:
        backend, _ = convert_gguf_tokenizer(architecture, vocabulary)
        if architecture == "llama" and not metadata.get("tokenizer.ggml.add_space_prefix", True):
            backend.pre_tokenizer.prepend_scheme = "never"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **options)


def _build_byte_level_bpe(metadata: dict[str, Any], pre_tokenizer_name: str | None) -> Any:
    """Return the `tokenizers.Tokenizer` of the byte-level BPE vocabulary in `metadata`."""
    import tokenizers

    tokens = metadata["tokenizer.ggml.tokens"]
    model = tokenizers.models.BPE(
        {token: token_id for token_id, token in enumerate(tokens)},
        [tuple(merge.split(" ")) for merge in metadata.get("tokenizer.ggml.merges", [])],
        ignore_merges=pre_tokenizer_name in LLAMA3_PRE_TOKENIZERS,
    )
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = _build_pre_tokenizer(pre_tokenizer_name)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_tokens(
        [
            tokenizers.AddedToken(token, normalized=False, special=token_type == CONTROL_TOKEN_TYPE)
            for token, token_type in zip(tokens, metadata["tokenizer.ggml.token_type"], strict=True)
            if token_type in (CONTROL_TOKEN_TYPE, USER_DEFINED_TOKEN_TYPE)
        ]
    )
    return backend


def _build_pre_tokenizer(name: str | None) -> Any:
    """Return the pre-tokenizer that llama.cpp calls `name`. Raise `ValueError` if it is unknown."""
    from tokenizers import Regex, pre_tokenizers
    from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

    if name in GPT2_PRE_TOKENIZERS:
        return pre_tokenizers.ByteLevel(add_prefix_space=False)
    split: Any
    if name in DIGIT_PRE_TOKENIZERS:
        split = pre_tokenizers.Digits(individual_digits=True)
    elif name in GGUF_PRE_TOKENIZER_SPLITS:
        split = pre_tokenizers.Split(Regex(GGUF_PRE_TOKENIZER_SPLITS[name]), behavior="isolated")
    else:
        raise ValueError(f"tokenizer.ggml.pre={name} is not supported")
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=name in DIGIT_PRE_TOKENIZERS)
    return pre_tokenizers.Sequence([split, byte_level])
