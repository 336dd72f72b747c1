"""An adapter's LoRA on experts, as the entries that follow its other modules in a step's tables.

A model may have tens of thousands of expert targets, which are too many to upload in each step. But nearly every
adapter treats a layer's experts alike, so that expert e's entry is the first expert's plus e times a step. Only a
module for which that fails has an entry listed for each expert.
"""

import numpy as np
import triton.language as tl

from lora_cache.adapters import layout as layouts
from lora_cache.adapters.layout import ABSENT, Layout
from lora_cache.models.spec import EXPERT_TARGETS, MixtureSpec, ModelSpec
from lora_cache.step.batch import Table

# An entry describes one module of one expert. The scale is its float32 bits. A LoRA on the gate and the up projection
# together becomes an entry for each, and the up projection's has no A, because it shares the gate's.
RANK, SCALE, A_OFFSET, B_OFFSET, GAIN_OFFSET, BIAS_OFFSET, ENTRY_COLUMNS = map(tl.constexpr, range(7))
_ENTRY = ENTRY_COLUMNS.value
# A module has the first expert's entry, then the step, and then how far ahead its list of entries is, or zero.
STEP, LISTED, MODULE_COLUMNS = map(tl.constexpr, (_ENTRY, 2 * _ENTRY, 2 * _ENTRY + 1))
GATE, UP, DOWN, MODULES = map(tl.constexpr, range(4))
# A mixture has its modules, and then the largest rank among them, or ABSENT if the adapter leaves them all alone.
MOST_RANK = tl.constexpr(MODULES.value * MODULE_COLUMNS.value)
MIXTURE_COLUMNS = tl.constexpr(MOST_RANK.value + 1)


def first_expert_target(spec: ModelSpec) -> int:
    """Returns how many of the targets are not an expert's. They come first."""
    return len(spec.targets) - EXPERT_TARGETS * sum(len(mixture.experts) for mixture in spec.mixtures)


def most_listed_entries(spec: ModelSpec) -> int:
    """Returns the size of the lists of an adapter that treats no two experts alike."""
    return int(sum(len(mixture.experts) for mixture in spec.mixtures) * MODULES.value * ENTRY_COLUMNS.value)


def expert_table(spec: ModelSpec, layout: Layout | None) -> Table:
    """Returns a row for each mixture and then any lists, flattened. The base model has no layout."""
    table = np.zeros((len(spec.mixtures), MIXTURE_COLUMNS.value), np.int64)
    table[:, MOST_RANK.value] = ABSENT
    if layout is None:
        return table.ravel()
    lists, end, target = [], table.size, first_expert_target(spec)
    for index, mixture in enumerate(spec.mixtures):
        entries = _entries(mixture, layout, target)
        target += EXPERT_TARGETS * len(mixture.experts)
        ranks = entries[..., RANK.value]
        if ranks.any() or (entries[..., BIAS_OFFSET.value] != ABSENT).any():
            table[index, MOST_RANK.value] = ranks.max()
        for module, listed in enumerate(entries):
            start, steps = index * MIXTURE_COLUMNS.value + module * MODULE_COLUMNS.value, np.diff(listed, axis=0)
            columns = table.ravel()[start:]
            if (steps == steps[:1]).all():
                columns[: LISTED.value] = np.append(listed[0], steps[:1].sum(0))  # A single expert has no step.
            else:
                columns[LISTED.value] = end - start
                lists.append(listed.ravel())
                end += listed.size
    return np.concatenate([table.ravel(), *lists])


def _entries(mixture: MixtureSpec, layout: Layout, first_target: int) -> Table:
    """Returns [module, expert, ENTRY_COLUMNS]."""
    targets = slice(first_target, first_target + EXPERT_TARGETS * len(mixture.experts))
    modules, width, hidden = layout.modules[targets], mixture.experts[0].down.inputs, mixture.router.inputs
    a_offsets, inputs = modules[:, layouts.ROW_OFFSET], np.tile([hidden, hidden, hidden, width], len(mixture.experts))
    columns = (
        *(modules[:, layouts.RANK], layout.scales[targets].view(np.int32), a_offsets, a_offsets + inputs),
        *(modules[:, layouts.GAIN_OFFSET], modules[:, layouts.BIAS_OFFSET]),
    )
    gate, up, fused, down = np.column_stack(columns).reshape(-1, EXPERT_TARGETS, ENTRY_COLUMNS.value).swapaxes(0, 1)
    is_fused = fused[:, RANK.value] > 0
    gate[is_fused] = up[is_fused] = fused[is_fused]
    up[is_fused, A_OFFSET.value] = ABSENT
    up[is_fused, B_OFFSET.value] += width
    return np.stack([gate, up, down])
