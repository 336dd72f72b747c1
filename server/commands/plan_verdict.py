"""Says whether a load fits the budgets that `lora-cache plan` has planned, and if it does not, what would."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from lora_cache.memory_plan import MemoryPlan
from lora_cache.settings import Size
from lora_cache.units import format_bytes
from server.commands.planning import NeededBudgets, SizedModel, counted, needed_for


@dataclass(frozen=True, kw_only=True)
class Verdict:
    fits: bool
    # Each of these is the most that fits, up to what was asked for, while the others stay as they were asked for.
    adapters: int
    sequences: int
    tokens: int
    text: str


def judge(plan: MemoryPlan, watermark: Size, sized: Sequence[SizedModel], needed: NeededBudgets) -> Verdict:
    tier_bytes = plan.device_cache_bytes
    load = {"adapters": needed.adapters, "sequences": needed.sequences, "tokens": needed.tokens}

    def most(name: str) -> int:
        def is_too_much(value: int) -> bool:
            return needed_for(plan, watermark, sized, **load | {name: value}).min_device_cache_bytes > tier_bytes

        return bisect_left(range(1, load[name] + 1), True, key=is_too_much)

    sequences, tokens = most("sequences"), most("tokens")
    adapters = min(needed.adapters, plan.host_cache_bytes // sum(each.adapter_bytes for each in sized))
    faults = []
    if needed.min_device_cache_bytes > tier_bytes:
        fitting = [(sequences, needed.tokens), (needed.sequences, tokens)]
        loads = [f"{counted(count, 'sequence')} of {counted(each, 'token')}" for count, each in fitting if count * each]
        faults.append(
            f"It needs a device tier of at least {format_bytes(needed.min_device_cache_bytes)}, and this plan's has "
            f"{format_bytes(tier_bytes)}" + (f", which runs {', or '.join(loads)}." if loads else ".")
        )
    if adapters < needed.adapters:
        faults.append(
            f"The host tier holds {adapters:,} of the {counted(needed.adapters, 'adapter')}: "
            "raise --host-cache, or keep the others in an --adapter-store."
        )
    if faults:
        text = " ".join(["This load does not fit.", *faults])
    elif needed.device_cache_bytes > tier_bytes:
        text = "This load fits, but not with every adapter on the device: they are loaded from the host tier as needed."
    else:
        text = "This load fits."
    return Verdict(fits=not faults, adapters=adapters, sequences=sequences, tokens=tokens, text=text)
