"""Chooses how an answer's tokens become text."""

import functools
from collections.abc import Callable, Sequence

from lora_cache.chat.formats import MARKERS
from lora_cache.chat.reply import Reply
from lora_cache.engine.outputs.stops import special_tokens_in
from lora_cache.messages import Sampling
from lora_cache.models.tokenizer import Tokenizer

Decode = Callable[[Sequence[int]], str]


def decoding(tokenizer: Tokenizer, sampling: Sampling, reply: Reply) -> tuple[Decode, dict[int, str]]:
    """Returns the function that decodes the answer, and the tokens that it leaves out and a stop string spells."""
    if not sampling.skip_special_tokens:
        return tokenizer.decode_all, {}
    hidden = special_tokens_in(sampling.stop, tokenizer)
    if not (reply.has_parts or reply.output_format):
        return tokenizer.decode, hidden
    return _keeping_markers(tokenizer), {token_id: text for token_id, text in hidden.items() if text not in MARKERS}


@functools.lru_cache(8)  # Detokenizers that have the same function share what they learn.
def _keeping_markers(tokenizer: Tokenizer) -> Decode:
    """Leaves out the special tokens, except for those that grammars and the reader of a reply take for text."""
    hidden = {token.id for token in tokenizer.added_tokens.values() if token.special and token.content not in MARKERS}
    return lambda token_ids: tokenizer.decode_all([token_id for token_id in token_ids if token_id not in hidden])
