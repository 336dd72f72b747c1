"""The bounds on a step, which a back end sizes its buffers for."""

from dataclasses import dataclass

BLOCK_TOKENS = 16
_LEAST_OUTPUT_ROWS = 32  # so that a server with a small batch does not score a prompt one token a step


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


@dataclass(frozen=True, kw_only=True)
class BatchLimits:
    max_batch_size: int
    max_batch_tokens: int
    max_model_len: int

    @property
    def max_output_rows(self) -> int:
        """How many rows of a step may have logits. Each takes memory for the whole vocabulary."""
        return max(self.max_batch_size, min(_LEAST_OUTPUT_ROWS, self.max_batch_tokens))

    @property
    def max_spans(self) -> int:
        """A request has at most two spans in a step. They part where its scoring ends, or its adapter starts."""
        return 2 * self.max_batch_size
