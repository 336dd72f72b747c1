"""The records through which Python talks to the compiled code. Tables and buffers are given by address."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Record = Any  # one element of an array of the dtypes below; kernels read its fields as attributes

# What a phase does. All the threads share its tasks, and it ends before the next begins.
PRODUCT, ATTEND, LOOK_UP, KEEP_OUTPUTS, FINISH_EMBED, FINISH_QKV, FINISH_UP, FINISH_RESIDUAL, FINISH_LOGITS = range(9)
NORMALISE = 9
FINISH_PARTIAL = 10  # adds the adapter and the bias, and leaves the row to be summed over the devices
PREPARE_INPUT = 11  # rounds or reorders the input of a quantised matrix
SAVED_HEAD = 12  # multiplies by rows of a head that an adapter has saved
FINISH_SQUARES = 13  # as FINISH_PARTIAL, and also sums the squares of the queries and of the keys
# These are the phases of a mixture that are not an MLP's. experts.py describes them.
FINISH_ROUTER, GROUP, SCATTER, MIX = range(14, 18)


def _record(integers: str, reals: str = "", **nested: np.dtype[Any]) -> np.dtype[Any]:
    fields = [(name, np.int64) for name in integers.split()] + [(name, np.float32) for name in reals.split()]
    return np.dtype([*fields, *nested.items()], align=True)


# Rows of float32, `stride` values apart.
BUFFER = _record("address stride")
# A `weight` of zero means that there is no norm, and a `bias` of zero that it is not centred.
# `first` is for a norm across heads, as in `NormSpec`.
NORM = _record("weight bias size index first", "epsilon weight_offset")
# `widths` is a table with one entry for each of the `modules`.
LINEAR = _record("weight bias inputs outputs first_target modules widths")
# A quantised matrix. Its `LINEAR.weight` is the address of this record.
PACKED = _record("codes scales zeros order groups")
# The addresses of its functions in packed.py. They are zero for a matrix of floats.
PACKED_KERNELS = _record("multiply prepare_input read_row")

MIXTURE = _record("experts active renormalised hidden")

# A phase that has `expert_weights`, a table of each expert's `LINEAR.weight`, runs once for each group of pairs.
PHASE = _record(
    "kind is_output layer window rotations rotated position_embedding expert_weights",
    mixture=MIXTURE,
    linear=LINEAR,
    packed=PACKED_KERNELS,
    source=BUFFER,
    prepared=BUFFER,  # the source, as the base matmul reads it
    target=BUFFER,
    product=BUFFER,  # W x
    delta=BUFFER,  # scale * B A x
    hidden=BUFFER,
    first_norm=NORM,  # of the queries, or before the residual add
    second_norm=NORM,  # of the keys, or after the residual add
)

# Either all the rows of the batch, or the output ones. `tiles` are segments cut to at most LORA_TILE_ROWS rows;
# `row_tiles` gives each row's tile, or -1 for a row of the base model. `norm_starts` is zero in a step that has no
# saved modules, as are `norm_offsets` and `saved_embeddings` below. kernels/saved.py describes the three.
# A group of pairs is a row set too, and only it uses the last two fields.
ROW_SET = _record("count tiles tile_count row_tiles norm_starts expert first_pair")
# For each pair, in the order of the rows, `choices` has its expert, `weights` its weight and `places` its place in the
# sorted order. `groups` holds row sets, whose tables are parts of `tiles` and `row_tiles`. `ends` is for the sort.
ROUTING = _record("choices weights places groups tiles row_tiles ends")

STEP = _record(
    # The same in every step:
    "arena query_heads kv_heads head_size int8_kv gated gelu devices threads scratch scratch_bytes "
    # `layouts` holds the addresses of each layout's modules and scales; `row_blocks` each row's KV block.
    "token_ids positions row_blocks block_offsets piece_offsets layouts output_rows span_tiles span_tile_count "
    "norm_offsets saved_embeddings",
    "attention_scale attention_softcap logit_softcap embedding_multiplier residual_multiplier logit_multiplier",
    routing=ROUTING,
    all=ROW_SET,
    outputs=ROW_SET,
)


def filled(start: np.dtype[Any] | NDArray[Any], **fields: Any) -> NDArray[Any]:
    """Returns a zeroed record, or a copy of one, with these fields set. A dict sets some fields of a nested record."""
    record = np.zeros(1, start) if isinstance(start, np.dtype) else start.copy()
    for name, value in fields.items():
        record[name] = filled(record[name], **value) if isinstance(value, dict) else value
    return record
