"""Requests of a model with longrope, whose KV is of no use once they are longer than the original length."""

from lora_cache.scheduler.request import Request


class RopeSwitch:
    """Gives a request that may cross its model's `rope_switch_length` two runs: a short one, and then a long one.

    The short run is scheduled as a request that ends at that length would be. So no draft, no block and no overlapped
    step reaches past it. The long run starts as a preempted request resumes, but under block keys of its own.
    """

    def __init__(self) -> None:
        self._kv_tokens: dict[Request, int] = {}  # the whole `max_kv_tokens` of each request that is in its short run

    def add(self, request: Request) -> None:
        """Takes a new request, before it has its block table."""
        if (length := request.model.rope_switch_length) is None:
            return
        request.is_long = request.num_tokens > length
        if not request.is_long and request.max_kv_tokens > length:
            self._kv_tokens[request], request.max_kv_tokens = request.max_kv_tokens, length

    def remove(self, request: Request) -> None:
        self._kv_tokens.pop(request, None)

    def take_crossed(self) -> list[Request]:
        """Makes long the requests whose short run's last token has been committed. Each then needs a new table."""
        crossed = [request for request in self._kv_tokens if len(request.token_ids) > request.max_kv_tokens]
        for request in crossed:
            request.is_long, request.num_tokens = True, len(request.token_ids)
            request.max_kv_tokens = self._kv_tokens.pop(request)
        return crossed
