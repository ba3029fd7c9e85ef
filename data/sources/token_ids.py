"""Renderings whose token ids differ from those of their text: cached `input_ids`, and separately tokenized prompts."""

from dataclasses import replace

import numpy as np

from ..tokenizer import REPLACEMENT_CHARACTER, TextTokenizer, Tokens
from .chat_renderer import is_text_dropped
from .contents import SYSTEM_ROLES, Conversation, PromptCompletion, RenderedText, Span, Text, TokenIds, TokenizedText

BOUNDARY_MARGIN = 64  # Characters on each side of a boundary that decide whether a token crosses it.


def decode_input_ids(
    content: TokenIds, tokenizer: TextTokenizer
) -> tuple[TokenizedText, list[Text | Conversation | PromptCompletion]]:
    """Decode `content`, and also return those of its original contents that the decoded text does not contain.

    Those must still be read as text, since the ids may be truncated or belong to another tokenizer.
    """
    text, tokens = tokenizer.decode_with_offsets(np.array(content.input_ids, np.int32))
    is_text_token = ~np.isin(tokens.ids, tokenizer.special_ids)
    answers = None
    if content.answer_mask is not None:
        answers = _get_mask_spans(tokens, is_text_token & content.answer_mask)

    missing_contents = []
    system_spans = []
    for original in content.original_contents:
        if is_text_dropped(original.get_strings(), text):
            missing_contents.append(original)
        else:
            system_spans += _find_system_prompts(original, text)
    for start, end in system_spans:  # All that precedes a system prompt is template text.
        is_text_token[: tokens.find_token_range(start, end)[1]] = False
    content_spans = _get_mask_spans(tokens, is_text_token)
    rendering = RenderedText(Text(text), answers, content_spans, tuple(system_spans), is_templated=True, tokens=tokens)
    searched_spans = (*content_spans, *system_spans)
    return TokenizedText(text, rendering=rendering, searched_spans=searched_spans), missing_contents


def copy_layout(rendering: RenderedText, decoded_text: TokenizedText) -> TokenizedText | None:
    """Return `decoded_text` with the character ranges of `rendering`, or None if it is not the text of `rendering`.

    It may be truncated, and may have more special tokens at its ends.
    """
    (text,) = decoded_text.iter_blocks()
    (rendered_text,) = rendering.text.iter_blocks()
    decoded_spans = decoded_text.rendering.content_spans
    if not decoded_spans or rendering.content_spans is None:
        return None
    content_start = decoded_spans[0][0]
    content_end = decoded_spans[-1][1]
    content_text = text[content_start:content_end].rstrip(REPLACEMENT_CHARACTER)
    if content_text not in rendered_text:
        return None
    shift = content_start - rendered_text.index(content_text)

    def shift_spans(spans: tuple[Span, ...]) -> tuple[Span, ...]:
        clipped_spans = ((max(start + shift, 0), min(end + shift, len(text))) for start, end in spans)
        return tuple((start, end) for start, end in clipped_spans if start < end)

    shifted_rendering = replace(
        decoded_text.rendering,
        answers=None if rendering.answers is None else shift_spans(rendering.answers),
        content_spans=shift_spans(rendering.content_spans),
        system_spans=shift_spans(rendering.system_spans),
    )
    return replace(decoded_text, rendering=shifted_rendering)


def tokenize_prompt_separately(rendering: RenderedText, boundary: int, tokenizer: TextTokenizer) -> RenderedText | None:
    """Return `rendering` with the text before and after the offset `boundary` tokenized separately.

    Return None if the prompt has the same tokens either way. In the result, the prompt is only context.
    """
    (text,) = rendering.text.iter_blocks()
    prompt_end = text[max(0, boundary - BOUNDARY_MARGIN) : boundary]
    prompt_ids = tokenizer.encode(prompt_end)
    joined_ids = tokenizer.encode(prompt_end + text[boundary : boundary + BOUNDARY_MARGIN])
    if joined_ids[: len(prompt_ids)] == prompt_ids:
        return None
    prompt, completion = tokenizer.tokenize([text[:boundary], text[boundary:]])
    # A tokenizer that trims whitespace from its offsets puts a trailing space at the boundary, outside the prompt.
    prompt = prompt._replace(starts=np.minimum(prompt.starts, boundary - 1))
    completion = Tokens(completion.ids, completion.starts + boundary, completion.ends + boundary)
    return replace(rendering, tokens=prompt.concatenate(completion), context_length=boundary)


def _get_mask_spans(tokens: Tokens, mask: np.ndarray) -> tuple[Span, ...]:
    """Return the character range of each run of `tokens` for which `mask` is true."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    return tuple(zip(tokens.starts[edges[::2]].tolist(), tokens.ends[edges[1::2] - 1].tolist(), strict=True))


def _find_system_prompts(content: Text | Conversation | PromptCompletion, text: str) -> list[Span]:
    """Return the range in `text` of the system prompt of `content`, unless it has none or a user's text precedes it."""
    if isinstance(content, Text):
        return []
    messages = (content.to_chat() if isinstance(content, PromptCompletion) else content).messages
    system_prompt = messages[0]["content"].strip()
    start = text.find(system_prompt)
    end = start + len(system_prompt)
    if messages[0]["role"] not in SYSTEM_ROLES or not system_prompt or start < 0:
        return []
    precedes_others = all(text.find(message["content"].strip(), end) >= 0 for message in messages[1:])
    return [(start, end)] if precedes_others else []
