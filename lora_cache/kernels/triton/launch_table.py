"""How the kernels are launched. `benchmarks/gpu_tune.py` prints a row for the GPU that it runs on."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class LaunchSettings:
    """Block sizes are powers of two. Those in bytes hold fewer values of a wider dtype or head.

    A count of programs is for each multiprocessor. SGMV's programs all run at once, and so share its registers.
    """

    shrink_programs: int = 4
    shrink_block_bytes: int = 8192  # of A
    shrink_warps: int = 4
    shrink_stages: int = 3

    expand_programs: int = 3
    tile_rows: int = 16  # tokens of one adapter that go through `tl.dot` together
    vector_columns: int = 512  # outputs of one token that a program expands at once
    tile_columns: int = 128  # the same for a longer tile
    expand_warps: int = 4
    expand_waves: int = 1  # the grid is this many times the programs that run at once

    attention_programs: int = 4  # keys are split until there are this many
    min_split_keys: int = 128  # but no finer than this
    decode_key_bytes: int = 8192
    decode_warps: int = 4
    decode_stages: int = 3  # one more than the buffers for K and V
    prefill_lines: int = 64  # heads of tokens in a tile; fewer if a head takes over 256 bytes
    prefill_key_bytes: int = 8192
    prefill_warps: int = 4
    prefill_stages: int = 3

    in_place_rows: int = 256  # a step with more rows unpacks quantised weights for cuBLAS
    packed_programs: int = 4  # columns are split until there are this many
    packed_outputs: int = 64
    packed_columns: int = 128
    packed_warps: int = 4
    packed_stages: int = 3
    has_warp_groups: bool = False  # four warps multiply together, which changes the best order of the codes

    expert_outputs: int = 64  # these three are for a step that gives each expert few rows
    expert_columns: int = 128
    expert_stages: int = 4
    expert_pairs: int = 64  # the most rows of one expert that go through `tl.dot` together
    expert_lora_programs: int = 3

    sample_block: int = 4096  # logits that a row's program reads at once
    sample_warps: int = 32

    shrinks_beside: bool = True  # in a graph, shrink forks from the base matmul and does not follow it
    launches_early: bool = False  # a kernel is set up while the one before it runs; this needs compute capability 9.0


# By compute capability. A GPU without a row takes the defaults, which fit the least shared memory of any since sm_80.
LAUNCH_TABLE: dict[tuple[int, int], LaunchSettings] = {
    (8, 0): LaunchSettings(prefill_lines=128, prefill_warps=8, expert_pairs=128),
    (9, 0): LaunchSettings(
        vector_columns=1024,
        prefill_lines=128,
        prefill_key_bytes=16384,
        prefill_warps=8,
        has_warp_groups=True,
        expert_pairs=128,
    ),
}


def launch_settings(capability: tuple[int, int]) -> LaunchSettings:
    return LAUNCH_TABLE.get(capability, LaunchSettings())
