"""The servers that a benchmark can drive: this one over gRPC, or any with an OpenAI-style /v1/completions."""

import contextlib
import http.client
import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol
from urllib.parse import urlsplit

from lora_cache.client.blocking import Client
from lora_cache.errors import InvalidArgumentError, LoraCacheError, UnavailableError
from lora_cache.messages import Sampling, Tier
from server.bench.workloads import Request

# This callback is told the size of each chunk of a stream as it arrives. None asks for the answer in one piece.
OnTokens = Callable[[int], None] | None

# This size is assumed for a model whose config is out of reach. Few models have a smaller vocabulary.
COMMON_VOCAB_SIZE = 32000
_SILENCE_SECONDS = 1800


class Reply(NamedTuple):
    output_tokens: int
    cached_prompt_tokens: int | None  # This is None if the server does not say.
    adapter_found_in: Tier | None = None


class Target(Protocol):
    vocab_size: int

    def complete(self, request: Request, adapter: str | None, on_tokens: OnTokens) -> Reply:
        """Generates an answer, and ignores the end-of-sequence token. Many threads call this at once."""


class GrpcTarget:
    """A lora-cache server, reached over gRPC. Its adapters are named by decimal task ids."""

    def __init__(self, client: Client, vocab_size: int, model: str = "") -> None:
        self._client, self.vocab_size, self._model = client, vocab_size, model

    def sampling(self, request: Request) -> Sampling:
        return Sampling(
            max_tokens=request.output_tokens, temperature=request.temperature, top_p=request.top_p, ignore_eos=True
        )

    def complete(self, request: Request, adapter: str | None, on_tokens: OnTokens) -> Reply:
        sampling = self.sampling(request)
        task_id = None if adapter is None else int(adapter)
        usage = None
        if on_tokens is None:
            usage = self._client.generate(
                request.prompt, lora_task_id=task_id, sampling=sampling, model=self._model
            ).usage
        else:
            for delta in self._client.stream(
                request.prompt, lora_task_id=task_id, sampling=sampling, model=self._model
            ):
                on_tokens(len(delta.token_ids))
                usage = delta.usage
        if usage is None:
            raise LoraCacheError("The server's answer ended without its token counts.")
        return Reply(usage.output_tokens, usage.cached_prompt_tokens, usage.adapter_found_in)


class OpenAiTarget:
    """A server with OpenAI's API. Its adapters are model names or, for llama.cpp, the numbers of its `lora` field."""

    def __init__(self, url: str, *, model: str = "", key: str = "") -> None:
        self._url = url
        try:
            self._parts = urlsplit(url if "://" in url else f"http://{url}")
            if self._parts.scheme not in ("http", "https") or not self._parts.hostname or self._parts.port == 0:
                raise ValueError
        except ValueError:
            raise InvalidArgumentError(f"--url must look like http://127.0.0.1:8000, not {url!r}.") from None
        self._headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        with self._call("/v1/models") as response:
            models = json.load(response)["data"]
            self.model = model or str(models[0]["id"])
            # If the server says which base model each entry belongs to, other bases and their adapters are left out.
            ours = [each for each in models if each.get("parent") == self.model]
            listed = ours if ours or models[0].get("owned_by") == "lora-cache" else models
            self.adapters = [str(each["id"]) for each in listed if each["id"] != self.model]
            self._is_llama_cpp = models[0].get("owned_by") == "llamacpp"
            self.vocab_size = int((models[0].get("meta") or {}).get("n_vocab", COMMON_VOCAB_SIZE))
        if self._is_llama_cpp:
            with self._call("/lora-adapters") as response:
                self.adapters = [str(each["id"]) for each in json.load(response)]

    def complete(self, request: Request, adapter: str | None, on_tokens: OnTokens) -> Reply:
        streaming = {} if on_tokens is None else {"stream": True, "stream_options": {"include_usage": True}}
        with self.post(request, adapter, **streaming) as response:
            usage = json.load(response)["usage"] if on_tokens is None else self._read_events(response, on_tokens)
            cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
            return Reply(int(usage["completion_tokens"]), cached_tokens)

    def post(
        self, request: Request, adapter: str | None, **fields: object
    ) -> contextlib.AbstractContextManager[http.client.HTTPResponse]:
        body = {"prompt": request.prompt, "max_tokens": request.output_tokens, "ignore_eos": True}
        body |= {"temperature": request.temperature, "top_p": request.top_p}
        if self._is_llama_cpp:
            # Adapters left out of this list are off, but an empty list means the server's own defaults.
            body["lora"] = [{"id": int(adapter or 0), "scale": 0 if adapter is None else 1}]
            body |= {"top_k": 0, "min_p": 0} if request.temperature else {}  # Its defaults are not OpenAI's.
        else:
            body["model"] = self.model if adapter is None else adapter
        return self._call("/v1/completions", json.dumps(body | fields).encode())

    def _read_events(self, response: http.client.HTTPResponse, on_tokens: Callable[[int], None]) -> dict[str, Any]:
        usage = None
        for line in response:
            payload = line.removeprefix(b"data:").strip()
            if not line.startswith(b"data:") or payload == b"[DONE]":
                continue
            event = json.loads(payload)
            if "error" in event:
                raise LoraCacheError(f"{self._url} failed a request: {str(event['error'])[:300]}")
            usage = event.get("usage") or usage
            # Events carry no token counts, so each counts as one token, except for an empty last one.
            on_tokens(sum(bool(each["text"]) or not each.get("finish_reason") for each in event.get("choices", ())))
        if usage is None:
            raise LoraCacheError(f"{self._url} ended a stream without its token counts. Try --no-stream.")
        return dict(usage)

    @contextlib.contextmanager
    def _call(self, path: str, body: bytes | None = None) -> Iterator[http.client.HTTPResponse]:
        """Sends one request. It uses the standard library's light client, as it may share cores with the server."""
        parts = self._parts
        connect = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        try:
            with contextlib.closing(connect(parts.netloc, timeout=_SILENCE_SECONDS)) as connection:
                prefix = parts.path.rstrip("/").removesuffix("/v1")
                connection.request("GET" if body is None else "POST", prefix + path, body, self._headers)
                response = connection.getresponse()
                if response.status != 200:
                    reason = response.read(300).decode(errors="replace")
                    raise LoraCacheError(f"{self._url} answered {path} with status {response.status}: {reason}")
                yield response
        except (OSError, http.client.HTTPException) as error:
            raise UnavailableError(f"No HTTP answer from {self._url}: {error}") from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise LoraCacheError(f"{self._url} did not answer {path} as the OpenAI API does: {error!r}") from None
