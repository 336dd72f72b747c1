"""Translates a request's tensors into the engine's terms, with TensorRT-LLM's defaults."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from lora_cache.engine import handle_of
from lora_cache.errors import InvalidArgumentError
from lora_cache.messages import Sampling
from lora_cache.validation import check_digest
from server.kserve import kserve_pb2 as pb
from server.kserve.models import NEUTRAL_VALUES, UNFILLED_OUTPUTS, Model, Spec
from server.kserve.tensors import Array

if TYPE_CHECKING:
    from lora_cache import Engine
    from lora_cache.engine.generation import Generation
    from lora_cache.models.tokenizer import Tokenizer

_MAX_STOPS = 64
_MAX_STOP_LENGTH = 1024
# Clients of older releases send other widths, so any type of the right kind will do.
_KINDS = {"BOOL": "b", "BYTES": "O", "INT32": "iu", "UINT64": "iu", "FP32": "fiu", "FP16": "fV"}
_NO_END_IDS = (-1, 2**32 - 1)


@dataclass(frozen=True, kw_only=True)
class Request:
    prompt: str | list[int]
    lora_task_id: int | None
    adapter_digest: str
    sampling: Sampling
    stop_sequences: list[list[int]]  # The front matches these itself, as the engine has no such stops.
    streaming: bool
    includes_prompt: bool
    outputs: Mapping[str, Spec]

    def submit(self, engine: "Engine") -> "Generation":
        return engine.submit(
            self.prompt, lora_task_id=self.lora_task_id, sampling=self.sampling, adapter_digest=self.adapter_digest
        )


def read_request(
    model: Model, inputs: Mapping[str, Array], wanted: list[str], engine: "Engine", *, excludes_input: bool
) -> Request:
    """Checks and reads the inputs. The contents of `lora_weights` and `lora_config` are left to the engine.

    `excludes_input` is the server's default for `exclude_input_in_output`.
    """
    _check_inputs(model, inputs)

    def scalar(*names: str, default: Any = None) -> Any:
        values = {inputs[name].item() for name in names if name in inputs and name in model.inputs}
        if len(values) > 1:
            raise InvalidArgumentError(f"{' and '.join(names)} are the same input, yet have different values")
        return values.pop() if values else default

    if (max_tokens := scalar("max_tokens", "request_output_len")) < 1:
        raise InvalidArgumentError(f"max_tokens (request_output_len) must be at least 1, not {max_tokens}")
    digest = check_digest(_text("adapter_digest", scalar("adapter_digest", default=b"")))
    if digest and "lora_weights" in inputs:
        raise InvalidArgumentError("adapter_digest picks a version that the server has: it cannot go with lora_weights")
    if "text_input" in model.inputs:
        prompt: str | list[int] = _text("text_input", scalar("text_input"))
        handle, task_id = handle_of(engine), scalar("lora_task_id")
        tokenizer = handle.find_model(lora_task_id=task_id).tokenizer_for(
            handle.find_description(task_id, None, digest)
        )
        stops, stop_sequences = _stop_words(inputs.get("stop_words"), tokenizer)
    else:
        prompt = _input_ids(inputs["input_ids"], scalar("input_lengths"))
        stops, stop_sequences = [], _stop_words_list(inputs.get("stop_words_list"))
    top_k, top_p = scalar("top_k", "runtime_top_k", default=0), scalar("top_p", "runtime_top_p", default=0.0)
    end_id, streaming = scalar("end_id"), scalar("stream", "streaming", default=False)
    sampling = Sampling(
        max_tokens=max_tokens,
        # Without a top_k or a top_p, TensorRT-LLM is greedy whatever the temperature.
        temperature=scalar("temperature", default=1.0) if top_k != 1 and (top_k or top_p) else 0.0,
        top_k=top_k,
        top_p=top_p,
        repetition_penalty=scalar("repetition_penalty", default=1.0),
        presence_penalty=scalar("presence_penalty", default=0.0),
        frequency_penalty=scalar("frequency_penalty", default=0.0),
        seed=scalar("seed", "random_seed", default=0),
        min_tokens=min(scalar("min_tokens", "min_length", default=1), max_tokens),
        stop=stops,
        ignore_eos=end_id is not None,
        stop_token_ids=() if end_id in (None, *_NO_END_IDS) else (end_id,),
        logprobs=scalar("return_log_probs", default=False),
    )
    if unknown := [name for name in wanted if name not in model.outputs and name not in UNFILLED_OUTPUTS]:
        raise InvalidArgumentError(f"the model {model.name!r} has no output {unknown[0]!r:.80}")
    filled = {
        **dict.fromkeys(("cum_log_probs", "output_log_probs"), sampling.logprobs),
        **{name: scalar(f"return_{name}") for name in ("num_input_tokens", "num_output_tokens")},
        **{name: name in wanted for name in ("batch_index", "sequence_index")},
    }
    return Request(
        prompt=prompt,
        lora_task_id=scalar("lora_task_id"),
        adapter_digest=digest,
        sampling=sampling,
        stop_sequences=stop_sequences,
        streaming=streaming,
        # A stream never repeats the prompt: TensorRT-LLM's clients put it in front themselves.
        includes_prompt=not (streaming or scalar("exclude_input_in_output", default=excludes_input)),
        outputs={
            name: spec for name, spec in model.outputs.items() if filled.get(name, True) and name in (wanted or [name])
        },
    )


def wanted_outputs(message: pb.InferRequest) -> list[str]:
    for output in message.outputs:
        if output.parameters:
            raise InvalidArgumentError(f"the output {output.name!r:.80} cannot go to shared memory or be classified")
    return [output.name for output in message.outputs]


def _check_inputs(model: Model, inputs: Mapping[str, Array]) -> None:
    for name, array in inputs.items():
        spec, neutral = model.inputs.get(name), NEUTRAL_VALUES.get(name, ())
        if spec:
            _check_input(name, spec, array)
        if (neutral or not spec) and not (array.size == 0 or (neutral and set(array.ravel().tolist()) <= {*neutral})):
            unless = f", unless it is {' or '.join(map(repr, neutral))}" if neutral else ""
            raise InvalidArgumentError(f"the model {model.name!r} does not support the input {name!r:.80}{unless}")
    for name, spec in model.inputs.items():
        if spec.required and name not in inputs:
            raise InvalidArgumentError(f"the model {model.name!r} needs the input {name!r}")
    lora = {"lora_task_id", "lora_weights", "lora_config"}
    if inputs.keys() & lora not in (set(), {"lora_task_id"}, lora):
        raise InvalidArgumentError("lora_weights and lora_config must come together, and with a lora_task_id")


def _check_input(name: str, spec: Spec, array: Array) -> None:
    if array.dtype.kind not in _KINDS[spec.datatype]:
        raise InvalidArgumentError(f"the input {name!r} must have the datatype {spec.datatype}")
    batch, dims = array.shape[: -len(spec.dims)], array.shape[-len(spec.dims) :]
    fits = len(dims) == len(spec.dims) and all(each in (-1, size) for each, size in zip(spec.dims, dims, strict=True))
    if batch not in ((), (1,)) or not fits:
        hint = ": send each prompt as a request of its own" if fits else ""
        raise InvalidArgumentError(f"the input {name!r} must have shape {[1, *spec.dims]}, not {[*array.shape]}{hint}")


def _text(name: str, encoded: bytes) -> str:
    try:
        return encoded.decode()
    except UnicodeDecodeError as error:
        raise InvalidArgumentError(f"{name} is not UTF-8: {error.reason} at byte {error.start}") from None


def _input_ids(padded: Array, length: int | None) -> list[int]:
    if length is not None and not 0 <= length <= padded.size:
        raise InvalidArgumentError(f"input_lengths is {length}, but input_ids has {padded.size} values")
    return list(padded.ravel()[:length].tolist())


def _stop_words(words: Array | None, tokenizer: "Tokenizer") -> tuple[list[str], list[list[int]]]:
    """Splits the stop words into strings and token sequences.

    A special token leaves no text to match, so a word that contains one is matched by its tokens.
    """
    stops, sequences = [], []
    texts = [] if words is None else [_text("a word in stop_words", word) for word in words.flat if word]
    _check_stops("stop_words", list(map(len, texts)))
    for text in texts:
        token_ids = tokenizer.encode(text, add_special_tokens=False)
        if tokenizer.decode(token_ids) == tokenizer.decode(token_ids, skip_special_tokens=False):
            stops.append(text)
        else:
            sequences.append(token_ids)
    return stops, sequences


def _stop_words_list(table: Array | None) -> list[list[int]]:
    """Reads the table of stop words. Its first row has their tokens end to end, and its second has where each ends.

    The second row is padded with -1.
    """
    token_ids, ends = ([], []) if table is None else table.reshape(table.shape[-2:]).tolist()
    bounds = list(pairwise([0, *(end for end in ends if end != -1)]))
    if not all(start <= end <= len(token_ids) for start, end in bounds):
        raise InvalidArgumentError("the second row of stop_words_list must hold rising offsets into its first, then -1")
    _check_stops("stop_words_list", [end - start for start, end in bounds if start < end])
    return [token_ids[start:end] for start, end in bounds if start < end]


def _check_stops(name: str, lengths: list[int]) -> None:
    if len(lengths) > _MAX_STOPS or max(lengths, default=0) > _MAX_STOP_LENGTH:
        raise InvalidArgumentError(f"{name} may have {_MAX_STOPS} words, each up to {_MAX_STOP_LENGTH:,} long")
