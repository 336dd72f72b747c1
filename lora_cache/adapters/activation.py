"""Activated LoRA: an adapter that acts only from its *invocation*, a sequence of tokens in the prompt.

Everything before the invocation is computed by the base model alone, so that KV is shared with the base model's
requests and with those of every other activated adapter.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

from lora_cache.adapters.layout import RANK, AdapterDescription
from lora_cache.errors import InvalidArgumentError
from lora_cache.models.json_file import Fields, quoted
from lora_cache.models.spec import ModelSpec

FIELD = "alora_invocation_tokens"
MAX_INVOCATION_TOKENS = 1024


def with_invocation(description: AdapterDescription, config: Fields, spec: ModelSpec) -> AdapterDescription:
    """Adds the config's invocation, if it has one, to the description and to its digest."""
    if not (tokens := config.get(FIELD)):
        return description
    vocab_size = description.vocab_size or spec.vocab_size
    is_list = isinstance(tokens, list) and len(tokens) <= MAX_INVOCATION_TOKENS
    if not (is_list and all(type(token) is int and 0 <= token < vocab_size for token in tokens)):
        raise config.wrong(FIELD, f"a list of at most {MAX_INVOCATION_TOKENS} token ids from 0 to {vocab_size - 1}")
    if problem := _why_not_activated(description, config, spec):
        raise InvalidArgumentError(f"{FIELD} is set, but {problem}")
    digest = hashlib.sha256(f"{description.digest} from {tokens}".encode()).hexdigest()
    return replace(description, digest=digest, invocation_tokens=tuple(tokens))


def _why_not_activated(description: AdapterDescription, config: Fields, spec: ModelSpec) -> str | None:
    if (task := config.get("task_type")) != "CAUSAL_LM":
        return f"task_type is {quoted(task)}, and PEFT activates an adapter only for CAUSAL_LM; train it with that"
    if config.flag("use_dora"):
        return "so is use_dora, and PEFT does not define the two together; train it with one of them"
    if description.layout.modules[spec.target_index[spec.embedding.path], RANK]:
        return "the adapter targets the embedding, which PEFT cannot activate; train it without that target"
    if any(spec.targets[index].mixture_part for index in description.layout.modules[:, RANK].nonzero()[0]):
        return "the adapter targets routers or experts, which PEFT cannot activate; train it without those targets"
    if description.saved_modules or description.vocab_size:
        return (
            "the adapter has saved modules or a resized vocabulary, which would act before the invocation too; "
            "train its LoRA alone, with an invocation of tokens that the base model has"
        )
    return None


def first_adapted_position(prompt_ids: Sequence[int], invocation: Sequence[int]) -> int | None:
    """Returns where the invocation's last occurrence starts, or None if the adapter never acts on this prompt.

    A plain adapter acts from position 0. The ids are searched as reversed text, because `str.find` takes linear time
    on any input, and this runs between two steps.
    """
    if not invocation:
        return 0
    prompt, wanted = (f",{','.join(map(str, reversed(ids)))}," for ids in (prompt_ids, invocation))
    if (found := prompt.find(wanted)) < 0:
        return None
    tokens_after = prompt.count(",", 0, found)
    return len(prompt_ids) - tokens_after - len(invocation)
