"""Loads experts, and lists a mixture's operations. The kernels are in routing.py, experts.py and expert_lora.py."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lora_cache.kernels.interface import Linear, Mixture
from lora_cache.kernels.triton import expert_tables
from lora_cache.kernels.triton.configs import Configs
from lora_cache.kernels.triton.expert_lora import expand_experts, find_runs, shrink_experts
from lora_cache.kernels.triton.experts import (
    BLOCK_COLUMNS,
    BLOCK_LINES,
    ProductConfig,
    activate,
    combine,
    gather_inputs,
    multiply_experts,
)
from lora_cache.kernels.triton.launch_table import LaunchSettings
from lora_cache.kernels.triton.packed_products import PackedProducts
from lora_cache.kernels.triton.program import ALL_REGISTERS, Launch, Operation, Rows, Series, beside, register_share
from lora_cache.kernels.triton.routing import ROUTED_EXPERTS, ROUTED_ROWS, choose_experts, group_pairs, route
from lora_cache.kernels.triton.tables import StepShape, mixture_entry
from lora_cache.models.formats.packed import PackedMatrix
from lora_cache.models.spec import GROUP_UNIT, MixtureSpec

_FEW_PAIRS, _MANY_PAIRS = 16, 64  # `multiply_experts` is compiled for blocks of these, and of `expert_pairs`
_WIDE_OUTPUTS, _WIDE_COLUMNS, _WIDE_STAGES = 128, 64, 3  # in a block of many pairs
_SUMS_IN_A_WARP = 2048


def in_one_tensor(count: int, linears: Iterator[Linear]) -> tuple[Linear, ...]:
    """Moves the experts' matrices, as they load, so that each tensor of an expert follows that of the one before."""
    stacks: dict[str, Tensor] = {}

    def moved(name: str, expert: int, tensor: Tensor) -> Tensor:
        if name not in stacks:
            stacks[name] = tensor.new_empty(count, *tensor.shape)
        return stacks[name][expert].copy_(tensor)

    def moved_linear(expert: int, linear: Linear) -> Linear:
        weight = moved("weight", expert, linear.weight)
        if not (old := linear.packed):
            return replace(linear, weight=weight)
        zeros = None if old.zeros is None else moved("zeros", expert, old.zeros)
        order = None if old.order is None else moved("order", expert, old.order)
        packed = PackedMatrix(old.packing, weight, moved("scales", expert, old.scales), zeros, order)
        return replace(linear, weight=weight, packed=packed)

    return tuple(map(moved_linear, range(count), linears))


def pair_blocks(mixture: MixtureSpec, settings: LaunchSettings) -> Iterator[tuple[int, int, float]]:
    """Yields each size of a block of pairs, and the fewest and the most rows of a step that takes it.

    A step takes the smallest block that holds an average expert's pairs with a third to spare.
    """
    fewest, largest = 1, settings.expert_pairs
    for pairs in (each for each in (_FEW_PAIRS, _MANY_PAIRS) if each < largest):
        most = pairs * 3 * len(mixture.experts) // (4 * mixture.active)
        yield pairs, fewest, most
        fewest = most + 1
    yield largest, fewest, math.inf


@dataclass(frozen=True)
class MixtureOperations:
    """The launches of one layer's mixture. Those for adapters have empty grids in a step that has none."""

    mixture: Mixture
    x: Rows
    configs: Configs
    packed: PackedProducts
    arena: Tensor

    def all(self, router_shrink: Launch, update: Tensor) -> list[Operation]:
        """update = the weighted sum of each row's experts."""
        buffers, settings, x = self.packed.buffers, self.configs.settings, self.x.values
        up, down, active = self.mixture.up[0], self.mixture.down[0], self.mixture.spec.active
        y, activated = buffers["base"], buffers["activated"]
        gate_lora = expert_tables.GATE.value, len(up.widths)
        down_lora = expert_tables.DOWN.value, len(down.widths)
        up_shrink = Series((self._find_runs(), self._lora(shrink_experts, *gate_lora, x, up.inputs, active)))
        down_shrink = self._lora(shrink_experts, *down_lora, activated, down.inputs, 1)
        return [
            *beside(self._route(), router_shrink, settings),
            self._choose(),
            self._group(),
            *beside(self._multiply(up, x, active, y), up_shrink, settings),
            self._lora(expand_experts, *gate_lora, y, down.inputs),
            self._elementwise(activate, active, y, activated, width=down.inputs),
            *beside(self._multiply(down, activated, 1, y), down_shrink, settings),
            self._lora(expand_experts, *down_lora, y, down.outputs),
            self._elementwise(combine, 1, buffers["shares"], y, update, width=down.outputs),
        ]

    def _route(self) -> Launch:
        router = self.mixture.router
        arguments = *self._step, self.x.values, router.weight, router.inputs, *self._buffers("router_logits")
        blocks = -(-router.outputs // ROUTED_EXPERTS.value)
        return self._launch(route, lambda shape: (-(-self.x.count_in(shape) // ROUTED_ROWS.value), blocks), arguments)

    def _choose(self) -> Launch:
        router, (tables, partials, logits) = self.mixture.router, self._buffers("tables", "partials", "router_logits")
        arguments = (
            *(tables, self.arena, partials, self.x.part, router.first_target, router.inputs),
            *(logits, self._entry, *self._buffers("chosen", "shares", "owners")),
        )
        programs = self.configs.settings.expand_programs
        most = self.packed.processors * programs
        launch = self._launch(choose_experts, lambda shape: (min(self.x.count_in(shape), most),), arguments)
        return replace(launch, max_registers=register_share(programs, launch.warps))

    def _group(self) -> Launch:
        arguments = *self._step, *self._buffers("chosen", "members", "member_counts"), self._capacity
        return self._launch(group_pairs, lambda shape: (self._experts * (self.x.count_in(shape) > 0),), arguments)

    def _find_runs(self) -> Launch:
        arguments = *self._buffers("owners", "members", "member_counts", "runs", "run_counts"), self._capacity
        return self._launch(find_runs, self._if_adapted(self._experts), arguments)

    def _lora(self, kernel: object, first_module: int, modules: int, *operands: object) -> Launch:
        programs = self.configs.settings.expert_lora_programs
        tables, *lists, shrunk, run_counts = self._buffers(
            "tables", "owners", "members", "runs", "shrunk", "run_counts"
        )
        arguments = tables, self.arena, *lists, self._capacity, shrunk, self._entry, run_counts, first_module, modules
        launch = self._launch(kernel, self._if_adapted(self.packed.processors * programs), (*arguments, *operands))
        return replace(launch, max_registers=register_share(programs, launch.warps))

    def _multiply(self, linear: Linear, x: Tensor, sharing: int, out: Tensor) -> Series:
        """Every step has the same launches, and those that are for other sizes do nothing."""
        launches = []
        if linear.packed and (order := linear.packed.order) is not None:
            chosen, gathered = self._buffers("chosen", "gathered")
            operands = chosen, order, x, linear.inputs, sharing, gathered
            launches.append(self._elementwise(gather_inputs, self.mixture.spec.active, *operands, width=len(order)))
            x, sharing = gathered, 1
        for pairs, fewest, most in pair_blocks(self.mixture.spec, self.configs.settings):
            if fewest <= self._capacity:
                launches.append(self._multiply_blocks(linear, (x, sharing, out), pairs, fewest, most))
        return Series(tuple(launches))

    def _multiply_blocks(
        self, linear: Linear, operands: tuple[object, ...], pairs: int, fewest: int, most: float
    ) -> Launch:
        config, matrix = self._product_config(pairs, linear.packed is not None), linear.packed
        weights: tuple[object, ...] = linear.weight, None, None, linear.outputs, linear.inputs
        packing = None
        if matrix:
            weights = matrix.codes, matrix.scales, matrix.zeros, linear.outputs, matrix.packing.columns
            packing = self.packed.config(matrix.packing, config.block_outputs, config.block_columns)

        def grid(shape: StepShape) -> tuple[int]:
            """Each expert's last block may have only one pair."""
            rows = self.x.count_in(shape)
            count = rows * self.mixture.spec.active * (fewest <= rows <= most)
            blocks = min(count, (count + self._experts * (config.block_pairs - 1)) // config.block_pairs)
            return (blocks * -(-linear.outputs // config.block_outputs),)

        arguments = *self._buffers("members", "member_counts"), self._capacity, *weights, *operands, config, packing
        warps = max(config.block_pairs * config.block_outputs // _SUMS_IN_A_WARP, 4)
        return replace(self._launch(multiply_experts, grid, arguments), warps=warps, max_registers=ALL_REGISTERS)

    def _product_config(self, pairs: int, is_packed: bool) -> ProductConfig:
        settings = self.configs.settings
        if self.packed.dtype == torch.float32:  # Without tensor cores, a thread holds whole rows of both operands.
            return ProductConfig(min(pairs, _MANY_PAIRS), settings.expert_outputs, GROUP_UNIT, _WIDE_STAGES)
        if pairs == _FEW_PAIRS:
            return ProductConfig(pairs, settings.expert_outputs, settings.expert_columns, settings.expert_stages)
        # Unpacking takes registers, so packed weights come in narrower blocks.
        return ProductConfig(
            pairs, settings.expert_outputs if is_packed else _WIDE_OUTPUTS, _WIDE_COLUMNS, _WIDE_STAGES
        )

    def _elementwise(self, kernel: object, lines_in_a_row: int, *operands: object, width: int) -> Launch:
        def grid(shape: StepShape) -> tuple[int, int]:
            return -(-self.x.count_in(shape) * lines_in_a_row // BLOCK_LINES.value), -(-width // BLOCK_COLUMNS.value)

        return self._launch(kernel, grid, (*self._step, *operands, width))

    def _launch(
        self, kernel: object, grid: Callable[[StepShape], tuple[int, ...]], arguments: tuple[object, ...]
    ) -> Launch:
        """Every kernel takes the mixture's constants last."""
        config = self.configs.mixture(self.mixture.spec)
        return Launch(kernel, grid, (*arguments, config), early=self.configs.settings.launches_early)

    def _if_adapted(self, programs: int) -> Callable[[StepShape], tuple[int]]:
        return lambda shape: (programs if shape.adapters and self.x.count_in(shape) else 0,)

    def _buffers(self, *names: str) -> list[Tensor]:
        return [self.packed.buffers[name] for name in names]

    @property
    def _step(self) -> tuple[Tensor, int]:
        """The arguments from which a kernel finds how many rows the step has."""
        return self.packed.buffers["tables"], self.x.part

    @property
    def _capacity(self) -> int:
        """Each expert's list has room for every row of a step."""
        return len(self.x.values)

    @property
    def _experts(self) -> int:
        return len(self.mixture.up)

    @property
    def _entry(self) -> int:
        return mixture_entry(self.configs.spec, self.mixture.spec)
