"""Converts between the dataclasses of `messages` and their gRPC messages, for both the server and the clients."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from numbers import Integral
from typing import Any, TypeVar

from lora_cache.errors import InvalidArgumentError
from lora_cache.messages import (
    Adapter,
    AdapterUsage,
    Bottleneck,
    CacheStats,
    Chat,
    Classification,
    Completion,
    EntryStats,
    Eviction,
    FinishReason,
    HitRates,
    ModelStats,
    OutputFormat,
    Prompt,
    Sampling,
    TenantUsage,
    Tier,
    TierStats,
    ToolCall,
    Usage,
    Version,
)
from lora_cache.v1 import lora_cache_pb2 as pb
from lora_cache.validation import check_adapter

MAX_REQUEST_BYTES = 32 << 20  # This limits one message. An upload consists of many.
DEFAULT_PAGE_SIZE = 100
MAX_PAGE_SIZE = 1000
MAX_TASK_ID = 2**64 - 1

_TIERS = {tier: pb.Tier.Value(f"TIER_{tier.name}") for tier in Tier}
_TIERS_BY_NUMBER = {number: tier for tier, number in _TIERS.items()}
_REASONS = {reason: pb.FinishReason.Value(f"FINISH_REASON_{reason.name}") for reason in FinishReason}
_REASONS_BY_NUMBER = {number: reason for reason, number in _REASONS.items()}
_BOTTLENECKS = {kind: pb.Bottleneck.Value(f"BOTTLENECK_{kind.name}") for kind in Bottleneck}
_BOTTLENECKS_BY_NUMBER = {number: kind for kind, number in _BOTTLENECKS.items()}

_T = TypeVar("_T")


@contextmanager
def encoding(argument: str) -> Iterator[None]:
    """Turns protobuf's refusal of a value, such as a negative count, into an error that names the argument."""
    try:
        yield
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise InvalidArgumentError(f"{argument} is not valid: {error}") from None


def whole_number(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not 0 <= int(value) <= MAX_TASK_ID:
        raise InvalidArgumentError(f"{name} must be a whole number from 0 to {MAX_TASK_ID}, not {value!r:.80}")
    return int(value)


def adapter_fields(id_or_name: object) -> dict[str, Any]:
    """Returns the field by which a request names this adapter."""
    adapter = check_adapter(id_or_name)
    return {"adapter_name" if isinstance(adapter, str) else "lora_task_id": adapter}


def _decode(kind: type[_T], message: Any, **converted: Any) -> _T:
    """Builds a dataclass from the message's fields of the same names. Values in `converted` take their place."""
    names = (field.name for field in fields(kind))  # type: ignore[arg-type]
    return kind(**{name: converted[name] if name in converted else getattr(message, name) for name in names})


def encode_tier(tier: Tier | None) -> pb.Tier.ValueType:
    return pb.TIER_UNSPECIFIED if tier is None else _TIERS[Tier(tier)]


def decode_tier(number: pb.Tier.ValueType) -> Tier | None:
    if number != pb.TIER_UNSPECIFIED and number not in _TIERS_BY_NUMBER:
        raise InvalidArgumentError(f"there is no tier number {number}")
    return _TIERS_BY_NUMBER.get(number)


def encode_request(
    prompt: Prompt, adapter: int | str | None, sampling: Sampling | None, model: str, cache_salt: str, digest: str = ""
) -> pb.GenerateRequest:
    request = pb.GenerateRequest(**{} if adapter is None else adapter_fields(adapter))
    with encoding("the prompt"):
        request.MergeFrom(_encode_prompt(prompt))
    for name, value in (("model", model), ("cache_salt", cache_salt), ("adapter_digest", digest)):
        with encoding(name):
            request.MergeFrom(pb.GenerateRequest(**{name: value}))  # type: ignore[arg-type]
    if sampling is not None:
        if not isinstance(sampling, Sampling):
            raise InvalidArgumentError(f"sampling must be a Sampling, not a {type(sampling).__name__}")
        for name, value in vars(sampling).items():
            with encoding(name):
                encoded: Any = _encode_output_format(value) if name == "output_format" else value
                request.sampling.MergeFrom(pb.Sampling(**{name: encoded}))
    check_message_size(request.ByteSize())
    return request


def as_classify_request(request: pb.GenerateRequest) -> pb.ClassifyRequest:
    # A ClassifyRequest is a GenerateRequest without its sampling, so the same bytes stand for both.
    return pb.ClassifyRequest.FromString(request.SerializeToString())


def check_message_size(size_bytes: int) -> int:
    if size_bytes > MAX_REQUEST_BYTES:
        raise InvalidArgumentError(f"the request takes {size_bytes:,} bytes, over {MAX_REQUEST_BYTES:,}")
    return size_bytes


def _encode_prompt(prompt: Any) -> pb.GenerateRequest:
    if isinstance(prompt, str):
        return pb.GenerateRequest(prompt=prompt)
    if isinstance(prompt, Chat):
        if not (request := _encode_prompt(prompt.messages)).HasField("chat"):
            raise ValueError("a chat needs a list of at least one message")
        if prompt.add_generation_prompt is not None:
            request.chat.add_generation_prompt = bool(prompt.add_generation_prompt)
        request.chat.continue_final_message = bool(prompt.continue_final_message)
        request.chat.chat_template_kwargs = json.dumps(dict(prompt.chat_template_kwargs))
        request.chat.tools.extend(map(json.dumps, prompt.tools or ()))
        request.chat.tool_choice = _as_json_text(prompt.tool_choice)
        request.chat.parallel_tool_calls = bool(prompt.parallel_tool_calls)
        return request
    if isinstance(prompt, bytes | bytearray | Mapping):
        raise TypeError(f"give text, a list of token ids or a list of chat messages, not {type(prompt).__name__}")
    items = list(prompt)
    if not any(isinstance(item, Mapping) for item in items):
        return pb.GenerateRequest(token_ids=pb.TokenIds(ids=items))
    return pb.GenerateRequest(chat=pb.Chat(messages=map(_encode_message, items)))


def _encode_message(message: object) -> pb.Chat.Message:
    if not isinstance(message, Mapping) or "role" not in message or not message.keys() & {"content", "tool_calls"}:
        raise ValueError('each chat message needs a "role" and a "content"')
    plain: dict[str, Any] = {name: message[name] for name in ("role", "content") if isinstance(message.get(name), str)}
    others = {name: value for name, value in message.items() if name not in plain}
    return pb.Chat.Message(**plain, other_members=json.dumps(others) if others else "")


def _encode_output_format(output_format: object) -> pb.OutputFormat | None:
    if output_format is None:
        return None
    if not isinstance(output_format, OutputFormat):
        raise TypeError(f"it must be an OutputFormat, not a {type(output_format).__name__}")
    if output_format.choice is not None:
        return pb.OutputFormat(choice=pb.OutputFormat.Choice(options=output_format.choice))
    if output_format.json_schema is not None:
        return pb.OutputFormat(json_schema=_as_json_text(output_format.json_schema))
    if output_format.regex is not None:
        return pb.OutputFormat(regex=output_format.regex)
    return pb.OutputFormat(grammar=output_format.grammar or "")


def _as_json_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def decode_prompt(request: pb.GenerateRequest | pb.ClassifyRequest) -> Prompt:
    match request.WhichOneof("input"):
        case "prompt":
            return request.prompt
        case "token_ids":
            return list(request.token_ids.ids)
        case "chat":
            return _decode_chat(request.chat)
    raise InvalidArgumentError("the request has no input: set prompt, token_ids or chat")


def _decode_chat(chat: pb.Chat) -> Chat:
    choice = chat.tool_choice or "auto"
    return Chat(
        [_decode_message(message) for message in chat.messages],
        chat.add_generation_prompt if chat.HasField("add_generation_prompt") else None,
        chat.continue_final_message,
        _decode_json("chat_template_kwargs", chat.chat_template_kwargs or "{}"),
        tools=[_decode_json("a tool", tool) for tool in chat.tools],
        tool_choice=_decode_json("tool_choice", choice) if choice.lstrip().startswith("{") else choice,
        parallel_tool_calls=chat.parallel_tool_calls or not chat.HasField("parallel_tool_calls"),
    )


def _decode_message(message: pb.Chat.Message) -> dict[str, Any]:
    decoded: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.tool_calls:
        calls = [_decode(ToolCall, call) for call in message.tool_calls]
        decoded["tool_calls"] = Completion(tool_calls=calls).message()["tool_calls"]
    if message.tool_call_id:
        decoded["tool_call_id"] = message.tool_call_id
    if not isinstance(others := _decode_json("other_members", message.other_members or "{}"), dict):
        raise InvalidArgumentError("other_members must be a JSON object")
    return decoded | others


def _decode_json(name: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"{name} is not valid JSON: {error}") from None


def _decode_output_format(message: pb.OutputFormat) -> OutputFormat:
    given = {field.name: value for field, value in message.ListFields()}
    return OutputFormat(choice=list(message.choice.options)) if "choice" in given else OutputFormat(**given)


def decode_sampling(message: pb.Sampling) -> Sampling:
    return _decode(
        Sampling,
        message,
        seed=message.seed if message.HasField("seed") else None,
        stop=tuple(message.stop),
        stop_token_ids=tuple(message.stop_token_ids),
        allowed_token_ids=tuple(message.allowed_token_ids),
        logit_bias=dict(message.logit_bias),
        add_special_tokens=message.add_special_tokens or not message.HasField("add_special_tokens"),
        skip_special_tokens=message.skip_special_tokens or not message.HasField("skip_special_tokens"),
        output_format=_decode_output_format(message.output_format) if message.HasField("output_format") else None,
    )


def encode_completion(completion: Completion) -> pb.GenerateResponse:
    """Encodes an answer or a delta. It runs for every token of a stream, so it skips the fields that are empty."""
    response = pb.GenerateResponse(
        text=completion.text,
        token_ids=completion.token_ids,
        adapter_digest=completion.adapter_digest,
        system_fingerprint=completion.system_fingerprint,
    )
    if completion.logprobs:
        response.logprobs.extend(completion.logprobs)
    for likeliest in completion.top_logprobs:
        response.top_logprobs.add(token_ids=list(likeliest), logprobs=list(likeliest.values()))
    if completion.prompt_logprobs:
        response.prompt_logprobs.extend(completion.prompt_logprobs)
    for likeliest in completion.prompt_top_logprobs:
        response.prompt_top_logprobs.add(token_ids=list(likeliest), logprobs=list(likeliest.values()))
    if completion.reasoning:
        response.reasoning = completion.reasoning
    for call in completion.tool_calls:
        response.tool_calls.add(**vars(call))
    if completion.index:
        response.index = completion.index
    if completion.finish_reason:
        response.finish_reason = _REASONS[completion.finish_reason]
    if usage := completion.usage:
        response.usage.CopyFrom(_encode_usage(usage))
    return response


def decode_completion(response: pb.GenerateResponse, request_id: str = "") -> Completion:
    usage = _decode_usage(response.usage) if response.HasField("usage") else None
    return Completion(
        text=response.text,
        token_ids=response.token_ids[:],
        logprobs=response.logprobs[:],
        top_logprobs=_decode_likeliest(response.top_logprobs[:]),
        finish_reason=_REASONS_BY_NUMBER.get(response.finish_reason),
        usage=usage,
        adapter_digest=response.adapter_digest,
        system_fingerprint=response.system_fingerprint,
        prompt_logprobs=response.prompt_logprobs[:],
        prompt_top_logprobs=_decode_likeliest(response.prompt_top_logprobs[:]),
        reasoning=response.reasoning,
        tool_calls=[_decode(ToolCall, call) for call in response.tool_calls[:]],
        index=response.index,
        request_id=request_id,
    )


def encode_classification(result: Classification) -> pb.ClassifyResponse:
    converted: dict[str, Any] = vars(result) | {"usage": _encode_usage(result.usage)}
    del converted["request_id"]  # It travels in the call's metadata.
    return pb.ClassifyResponse(**converted)


def decode_classification(response: pb.ClassifyResponse, request_id: str = "") -> Classification:
    lists = {"logits": response.logits[:], "probabilities": response.probabilities[:]}
    return _decode(Classification, response, usage=_decode_usage(response.usage), request_id=request_id, **lists)


def _encode_usage(usage: Usage) -> pb.Usage:
    return pb.Usage(**vars(usage) | {"adapter_found_in": encode_tier(usage.adapter_found_in)})


def _decode_usage(message: pb.Usage) -> Usage:
    return _decode(Usage, message, adapter_found_in=decode_tier(message.adapter_found_in))


def _decode_likeliest(positions: list[pb.TopLogprobs]) -> list[dict[int, float]]:
    return [dict(zip(top.token_ids, top.logprobs, strict=True)) for top in positions]


def encode_adapter(adapter: Adapter) -> pb.Adapter:
    converted: dict[str, Any] = {"tiers": map(encode_tier, adapter.tiers), "pinned_in": encode_tier(adapter.pinned_in)}
    return pb.Adapter(**vars(adapter) | converted)


def decode_adapter(message: pb.Adapter) -> Adapter:
    return _decode(
        Adapter,
        message,
        target_modules=tuple(message.target_modules),
        tiers=tuple(map(decode_tier, message.tiers)),
        pinned_in=decode_tier(message.pinned_in),
        warnings=tuple(message.warnings),
    )


def encode_history(versions: list[Version]) -> pb.GetAdapterHistoryResponse:
    return pb.GetAdapterHistoryResponse(versions=[pb.Version(**vars(version)) for version in versions])


def decode_history(message: pb.GetAdapterHistoryResponse) -> list[Version]:
    return [_decode(Version, each, uploaded_at=each.uploaded_at or None) for each in message.versions]


def encode_usage(tenants: list[TenantUsage]) -> pb.GetUsageResponse:
    def tenant(usage: TenantUsage) -> pb.TenantUsage:
        converted: dict[str, Any] = {"adapters": map(vars, usage.adapters)}
        return pb.TenantUsage(**vars(usage) | converted)

    return pb.GetUsageResponse(tenants=map(tenant, tenants))


def decode_usage(message: pb.GetUsageResponse) -> list[TenantUsage]:
    def adapter(row: pb.AdapterUsage) -> AdapterUsage:
        return _decode(AdapterUsage, row, lora_task_id=row.lora_task_id if row.HasField("lora_task_id") else None)

    return [_decode(TenantUsage, each, adapters=tuple(map(adapter, each.adapters))) for each in message.tenants]


def encode_stats(stats: CacheStats) -> pb.CacheStats:
    def tier(stats: TierStats) -> dict[str, Any]:
        entries = {"adapters": vars(stats.adapters), "kv_blocks": vars(stats.kv_blocks)}
        return vars(stats) | entries | {"hit_rates": [vars(point) for point in stats.hit_rates]}

    converted: dict[str, Any] = {
        "device": tier(stats.device),
        "host": tier(stats.host),
        "models": [vars(model) for model in stats.models],
        "bottleneck": _BOTTLENECKS[stats.bottleneck],
        "adapter_evictions": [vars(each) | {"tier": encode_tier(each.tier)} for each in stats.adapter_evictions],
    }
    return pb.CacheStats(**vars(stats) | converted)


def decode_stats(message: pb.CacheStats) -> CacheStats:
    def tier(stats: pb.TierStats) -> TierStats:
        adapters, kv_blocks = _decode(EntryStats, stats.adapters), _decode(EntryStats, stats.kv_blocks)
        hit_rates = tuple(_decode(HitRates, point) for point in stats.hit_rates)
        return _decode(TierStats, stats, adapters=adapters, kv_blocks=kv_blocks, hit_rates=hit_rates)

    evictions = (_decode(Eviction, each, tier=decode_tier(each.tier)) for each in message.adapter_evictions)
    return _decode(
        CacheStats,
        message,
        device=tier(message.device),
        host=tier(message.host),
        models=tuple(_decode(ModelStats, model) for model in message.models),
        bottleneck=_BOTTLENECKS_BY_NUMBER[message.bottleneck],
        adapter_evictions=tuple(evictions),
    )
