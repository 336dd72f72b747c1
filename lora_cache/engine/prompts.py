"""Turns a prompt of any form into checked token ids."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, cast

from lora_cache.chat.history import for_template, texts_of
from lora_cache.errors import InvalidArgumentError
from lora_cache.messages import Chat, Prompt, Sampling
from lora_cache.models.tokenizer import Tokenizer
from lora_cache.validation import check_text, check_token_ids

# Checked before tokenising, which takes far more memory than the text. Prose has about 4 bytes a token.
MAX_PROMPT_BYTES_PER_TOKEN = 32
LEAST_PROMPT_BYTES_LIMIT = 64 << 10
LEAST_TRUNCATED_BYTES_LIMIT = 1 << 20  # A prompt that will be truncated may be well over the model's length.
# LangChain and LiteLLM raise their own errors for an overflowing context when they find these words.
TOO_LONG = "the prompt is too long"


class OpeningIds(list[int]):
    """The tokens of a chat that opens the assistant's turn. Its answer is a new text, which no space precedes."""


def settled(prompt: Prompt) -> Prompt:
    """Returns a prompt that can be read again, with bare messages as a `Chat`. It checks nothing."""
    if isinstance(prompt, Chat):
        return replace(prompt, messages=list(prompt.messages)) if isinstance(prompt.messages, Iterator) else prompt
    if isinstance(prompt, str | bytes | Mapping) or not isinstance(prompt, Iterable):
        return prompt
    items: list[Any] = prompt if isinstance(prompt, list) else list(prompt)
    return Chat(items) if items and isinstance(items[0], Mapping) else items


def prompt_token_ids(
    prompt: Prompt, tokenizer: Tokenizer, vocab_size: int, max_model_len: int, sampling: Sampling, max_tokens: int
) -> list[int]:
    """Tokenises a `settled` prompt. If `max_tokens` is not zero, the prompt must leave room for one more token."""
    least_limit = LEAST_TRUNCATED_BYTES_LIMIT if sampling.truncate_prompt_tokens else LEAST_PROMPT_BYTES_LIMIT
    max_bytes = max(least_limit, MAX_PROMPT_BYTES_PER_TOKEN * max_model_len)
    if isinstance(prompt, str):
        _check_prompt_bytes([check_text("the prompt", prompt)], max_model_len, max_bytes)
        token_ids = tokenizer.encode(prompt, add_special_tokens=bool(sampling.add_special_tokens))
    elif isinstance(prompt, Chat):
        token_ids = _chat_token_ids(prompt, tokenizer, max_model_len, max_bytes)
    elif isinstance(prompt, bytes | Mapping) or not isinstance(prompt, Iterable):
        raise InvalidArgumentError(f"a prompt is text, token ids or a list of messages, not {type(prompt).__name__}")
    else:
        token_ids = cast(list[int], prompt)
    if not token_ids:
        raise InvalidArgumentError("the prompt is empty")
    if sampling.truncate_prompt_tokens > 0:
        token_ids = token_ids[-sampling.truncate_prompt_tokens :]
    elif sampling.truncate_prompt_tokens:
        # An answer whose limit the model could never reach gets the least room, which is one token.
        token_ids = token_ids[(max_tokens if max_tokens < max_model_len else 1) - max_model_len :]
    if not max_tokens and len(token_ids) > max_model_len:
        raise InvalidArgumentError(
            f"{TOO_LONG}: it has {len(token_ids):,} tokens; the limit is {max_model_len:,} (--max-model-len)"
        )
    if max_tokens and len(token_ids) >= max_model_len:
        raise InvalidArgumentError(
            f"{TOO_LONG}: it has {len(token_ids):,} tokens, which leaves no room for an answer: "
            f"prompt and answer may have {max_model_len:,} together (--max-model-len)"
        )
    checked = check_token_ids("the prompt", token_ids, vocab_size)
    opens_answer = prompt.opens_answer if isinstance(prompt, Chat) else isinstance(prompt, OpeningIds)
    return OpeningIds(checked) if opens_answer else checked


def _chat_token_ids(chat: Chat, tokenizer: Tokenizer, max_model_len: int, max_bytes: int) -> list[int]:
    if not isinstance(chat.messages, Iterable) or not (items := list(chat.messages)):
        raise InvalidArgumentError("the chat is empty: it needs a list of at least one message")
    if len(items) >= max_model_len:
        raise InvalidArgumentError(
            f"{TOO_LONG}: the chat has {len(items):,} messages, "
            f"and may have only {max_model_len:,} tokens (--max-model-len)"
        )
    chat = for_template(replace(chat, messages=items), tokenizer)
    _check_prompt_bytes(texts_of(chat), max_model_len, max_bytes)
    return tokenizer.encode_chat(chat, 2 * max_bytes)


def _check_prompt_bytes(texts: Iterable[str], max_model_len: int, limit: int) -> None:
    if (size_bytes := sum(len(text.encode(errors="replace")) for text in texts)) > limit:
        raise InvalidArgumentError(
            f"{TOO_LONG}: it has {size_bytes:,} bytes; the limit is {limit:,}, "
            f"as prompt and answer may have {max_model_len:,} tokens together (--max-model-len)"
        )
