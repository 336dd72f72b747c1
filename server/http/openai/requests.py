"""OpenAI's two kinds of request, translated for the engine."""

import re
from dataclasses import dataclass
from typing import Any

from lora_cache.messages import Prompt, Sampling
from lora_cache.validation import MAX_TOP_LOGPROBS, check_text
from server.http.parameters import REQUIRED, Parameters
from server.http.replies import BadRequestError

MAX_CHOICES = 256  # `n` times the prompts
_COMPLETION_TOKENS = 16  # OpenAI's default. A chat has none, and runs to the model's length.
_MOST_TOKENS = 2**32 - 1

# Parameters of OpenAI's and vLLM's that we lack, and the values at which they ask for nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "allowed_token_ids": ([],),
    "bad_words": ([],),
    "echo": (False,),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "min_p": (0,),
    "priority": (0,),
    "response_format": ({"type": "text"},),
    "skip_special_tokens": (True,),
    "spaces_between_special_tokens": (True,),
    "use_beam_search": (False,),
}
_NEUTRAL_IN_COMPLETIONS = _NEUTRAL | {"add_special_tokens": (True,), "suffix": ("",)}
_NEUTRAL_IN_CHATS = _NEUTRAL | {
    "add_generation_prompt": (True,),
    "add_special_tokens": (False,),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "metadata": ({},),
    "modalities": (["text"],),
    "parallel_tool_calls": (True, False),
    "service_tier": ("auto", "default"),
    "store": (False,),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "verbosity": ("medium",),
}


@dataclass(frozen=True, kw_only=True)
class Order:
    """What one HTTP request asks for: `n` answers to each prompt."""

    is_chat: bool
    model: str
    prompts: list[Prompt]
    n: int
    sampling: Sampling
    cache_salt: str
    return_token_ids: bool
    stream: bool
    usage_at_end: bool
    usage_in_each_chunk: bool


def parse_completion(body: Parameters) -> Order:
    prompt = body.take("prompt", str, list, default=REQUIRED)
    prompts = prompt if prompt and isinstance(prompt, list) and isinstance(prompt[0], str | list) else [prompt]
    for each in prompts:
        if not isinstance(each, str | list) or (each and isinstance(each[0], dict)):
            raise BadRequestError("prompt must be a string, token ids, or an array of either", "prompt")
    alternatives = body.take_count("logprobs", 0, MAX_TOP_LOGPROBS)
    max_tokens = body.take_count("max_tokens", 1, _MOST_TOKENS, _COMPLETION_TOKENS)
    order = _order(body, prompts, _sampling(body, max_tokens, alternatives), is_chat=False)
    body.refuse_the_rest(_NEUTRAL_IN_COMPLETIONS | {"best_of": (order.n, 1)})
    return order


def parse_chat(body: Parameters) -> Order:
    listed = body.take("messages", list, default=REQUIRED)
    if not listed:
        raise BadRequestError("messages is empty", "messages")
    messages = [_message(message, f"messages[{index}]") for index, message in enumerate(listed)]
    alternatives = body.take_count("top_logprobs", 0, MAX_TOP_LOGPROBS, 0)
    if not body.take("logprobs", bool):
        if alternatives:
            raise BadRequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        alternatives = None
    limits = [body.take_count(name, 1, _MOST_TOKENS, _MOST_TOKENS) for name in ("max_tokens", "max_completion_tokens")]
    order = _order(body, [messages], _sampling(body, min(limits), alternatives), is_chat=True)
    body.refuse_the_rest(_NEUTRAL_IN_CHATS | {"best_of": (order.n, 1)})
    return order


def _order(body: Parameters, prompts: list[Prompt], sampling: Sampling, *, is_chat: bool) -> Order:
    n = body.take_count("n", 1, MAX_CHOICES, 1)
    if n * len(prompts) > MAX_CHOICES:
        raise BadRequestError(f"{len(prompts):,} prompts with n={n} pass the limit of {MAX_CHOICES} choices", "prompt")
    body.take("user", str)  # the caller's own label, which asks nothing of a server
    options = Parameters(body.take("stream_options", dict, default={}), "stream_options")
    order = Order(
        is_chat=is_chat,
        model=body.take("model", str, default=REQUIRED),
        prompts=prompts,
        n=n,
        sampling=sampling,
        cache_salt=body.take("cache_salt", str, default=""),
        return_token_ids=body.take("return_token_ids", bool, default=False),
        stream=body.take("stream", bool, default=False),
        usage_at_end=options.take("include_usage", bool, default=False),
        usage_in_each_chunk=options.take("continuous_usage_stats", bool, default=False),
    )
    options.refuse_the_rest({"include_obfuscation": (False,)})
    return order


def _sampling(body: Parameters, max_tokens: int, alternatives: int | None) -> Sampling:
    top_p = body.take("top_p", float, default=1)
    top_k = max(0, body.take_count("top_k", -1, _MOST_TOKENS, 0))  # vLLM's clients turn it off with -1
    seed = body.take_count("seed", -(2**63), 2**64 - 1)
    return Sampling(
        max_tokens=max_tokens,
        min_tokens=body.take_count("min_tokens", 0, _MOST_TOKENS, 0),
        temperature=body.take("temperature", float, default=1),
        # Zero turns the engine's top_p off, but OpenAI's leaves only the likeliest token.
        top_p=0 if top_p == 1 else top_p,
        top_k=1 if top_p == 0 else top_k,
        repetition_penalty=body.take("repetition_penalty", float, default=0),
        presence_penalty=body.take("presence_penalty", float, default=0),
        frequency_penalty=body.take("frequency_penalty", float, default=0),
        seed=None if seed is None else seed % 2**64,
        stop=body.take("stop", str, list) or (),
        stop_token_ids=body.take("stop_token_ids", list, default=()),
        ignore_eos=body.take("ignore_eos", bool, default=False),
        logprobs=alternatives is not None,
        top_logprobs=alternatives or 0,
        logit_bias=_logit_bias(body.take("logit_bias", dict, default={})),
    )


def _logit_bias(biases: dict[str, Any]) -> dict[int, float]:
    for token, bias in biases.items():
        if not re.fullmatch("[0-9]{1,10}", token) or type(bias) not in (int, float) or not -100 <= bias <= 100:
            raise BadRequestError("logit_bias maps decimal token ids to numbers from -100 to 100", "logit_bias")
    return {int(token): bias for token, bias in biases.items()}


def _message(value: object, path: str) -> dict[str, str]:
    fields = Parameters(value, path)
    role, name = (
        fields.take("role", str, default=REQUIRED),
        check_text(f"{path}.name", fields.take("name", str, default="")),
    )
    content = fields.take("content", str, list)
    fields.refuse_the_rest({"annotations": ([],), "tool_calls": ([],)})  # an answer of ours, sent back as it came
    if content is None:
        raise BadRequestError(f"{path}.content is required", f"{path}.content", code="missing_required_parameter")
    if isinstance(content, list):
        content = "\n".join(_text_part(part, f"{path}.content[{index}]") for index, part in enumerate(content))
    # "developer" is OpenAI's newer word, which open models' templates do not know.
    return {"role": "system" if role == "developer" else role, "content": content} | ({"name": name} if name else {})


def _text_part(value: object, path: str) -> str:
    fields = Parameters(value, path)
    if (kind := fields.take("type", str, default=REQUIRED)) != "text":
        raise BadRequestError(f"{path} is of type {kind!r:.80}; only text is supported", f"{path}.type")
    text: str = fields.take("text", str, default=REQUIRED)
    fields.refuse_the_rest()
    return text
