"""Classifier and reward heads: which token they read, which requests they take, and what they answer."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from lora_cache.engine.prompts import settled
from lora_cache.errors import InvalidArgumentError
from lora_cache.messages import Chat, Classification, Completion, Prompt
from lora_cache.models.json_file import Fields, read_object

# These are transformers' values for a config that has no `pad_token_id`. The other families then have none.
_DEFAULT_PAD_TOKEN_IDS = {
    "gemma2": 0,
    "gemma3": 0,
    "gemma3_text": 0,
    "ministral3": 11,
    "olmo2": 1,
    "olmo3": 1,
    "phi3": 32000,
    "smollm3": 128004,
}


def read_pad_token_id(config_file: Path) -> int | None:
    """Returns the `pad_token_id` that transformers finds in a base model's config."""
    config = Fields(read_object(config_file), config_file.name)
    text_config = config.section("text_config").values or config.values
    family = text_config.get("model_type") or config.get("model_type")
    found = text_config.get("pad_token_id", _DEFAULT_PAD_TOKEN_IDS.get(str(family)))
    return found if isinstance(found, int) else None


def without_generation_prompt(prompt: Prompt) -> Prompt:
    """Returns the prompt as a classifier reads it. Its chats end with their last message, unless they say otherwise."""
    if isinstance(prompt := settled(prompt), Chat):
        return replace(prompt, add_generation_prompt=bool(prompt.add_generation_prompt))
    return prompt


def drop_padding(prompt_ids: list[int], pad_token_id: int | None) -> None:
    """Cuts the padding off a prompt's end, because a head reads the last other token, or else the first token."""
    while len(prompt_ids) > 1 and prompt_ids[-1] == pad_token_id:
        prompt_ids.pop()


def check_use(lora_task_id: int | None, labels: int, *, classifies: bool) -> None:
    """Refuses to generate with a classifier, and to classify with anything else."""
    if labels and not classifies:
        raise InvalidArgumentError(
            f"adapter {lora_task_id} is a classifier, so it cannot generate or score tokens: "
            "use classify (POST /classify)"
        )
    if classifies and not labels:
        culprit = "the base model" if lora_task_id is None else f"adapter {lora_task_id}"
        raise InvalidArgumentError(
            f"{culprit} has no classifier head: classify needs an adapter that was trained with task_type SEQ_CLS"
        )


def classification_of(label_logits: list[float], ended: Completion) -> Classification:
    """Returns the answer of a request to classify, given the completion that it ended with.

    As in vLLM, the probabilities are the softmax of the logits, but the sigmoid of a reward model's single logit.
    """
    assert ended.usage is not None
    logits = np.array(label_logits)
    total = np.logaddexp.reduce(logits) if len(logits) > 1 else np.logaddexp(logits[0], 0)
    return Classification(
        logits=label_logits,
        probabilities=np.exp(logits - total).tolist(),
        usage=ended.usage,
        adapter_digest=ended.adapter_digest,
        request_id=ended.request_id,
    )
