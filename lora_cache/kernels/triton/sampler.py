"""Makes the host sampler's choices on the GPU, where the logits are. Only reading the results waits for it."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lora_cache.device import HostResults, explain_out_of_memory, on_device, staged, upload
from lora_cache.kernels.triton.launch_table import LaunchSettings, launch_settings
from lora_cache.kernels.triton.sample import (
    ALTERNATIVES,
    RECORD_WORDS,
    UNIFORM,
    choose,
    fill_planes,
    report_logprobs,
    set_marks,
)
from lora_cache.messages import Sampling
from lora_cache.sampling.state import Bitmask, KnownToken, RowState, SamplingState
from lora_cache.step.result import Choice, plain_choice

# A row's record, in the order of `sample.py`. The uniform number, the mask and the drafts are left at zero.
_pack_record = struct.Struct("5i7f20x").pack
_LISTS = struct.Struct("4i")  # the record's end, which says where its mask and drafts are
_LEAST_COLUMNS = 16384  # a row of scratch memory must hold a block
_SMALL_ROW_BYTES = 4096  # a bound on a row's record and token, with torch's rounding
_UPDATE_BLOCK, _UPDATE_WARPS = 512, 4
_TINY = float(np.finfo(np.float32).tiny)
# Scores are computed in several passes, and must have the same bits in each. So no product is fused into a sum.
_OPTIONS = {"num_stages": 1, "enable_fp_fusion": False}


def kept_bytes(rows: int, columns: int) -> int:
    """The device memory that a sampler keeps: marks and biases for as many requests as a step has rows."""
    return 2 * 4 * rows * max(columns, _LEAST_COLUMNS)


def passing_bytes(rows: int, columns: int) -> int:
    """A bound on what it takes during a step: for each row the candidates, a mask, and fewer drafts than rows."""
    return rows * (4 * max(columns, _LEAST_COLUMNS) + columns // 8 + 4 * rows + _SMALL_ROW_BYTES)


@dataclass(slots=True)
class _Slot:
    """What the sampler keeps for one answer. An answer that loses its slot gets another, filled from its state."""

    index: int
    record: bytes
    unending: Bitmask | None  # allows all but the tokens that `min_tokens` bans
    last_step: int = 0
    marked: int = 0  # how much of the state's history the device has


@dataclass
class _Tables:
    """What one step sends to the device."""

    end: int  # of the table so far, in words
    records: list[bytes] = field(default_factory=list)
    lists: list[bytes] = field(default_factory=list)  # masks and drafts
    uniforms: list[float] = field(default_factory=list)  # for each row
    marks: dict[int, int] = field(default_factory=dict)  # by offset in the planes
    new: list[tuple[int, SamplingState]] = field(default_factory=list)  # answers that have just got a slot
    spare: list[int] | None = None  # the serials whose slots may be taken, the longest unused last

    def add(self, words: NDArray[np.int32]) -> int:
        """Appends a list to the table, and returns where it starts."""
        self.lists.append(words.tobytes())
        self.end += len(words)
        return self.end - len(words)


class DeviceChoices:
    """The choices of one step, which may not have run yet."""

    def __init__(self, token_ids: Tensor, results: HostResults, alternatives: NDArray[np.int32]) -> None:
        self.token_ids, self._results, self._alternatives = token_ids, results, alternatives

    def wait(self) -> list[Choice | None]:
        words = self._results.wait().numpy()
        choices = [plain_choice(token_id) if token_id >= 0 else None for token_id in words[:, 0].tolist()]
        if words.shape[1] > 1:
            for row, count in enumerate(self._alternatives.tolist()):
                if count >= 0 and (choice := choices[row]):
                    own = words[row, : 2 + 2 * count]
                    logprob, *others = own[1::2].view(np.float32).tolist()
                    likeliest = dict(zip(own[2::2].tolist(), others, strict=True))
                    choices[row] = Choice(choice.token_id, logprob, likeliest or None)
        return choices


class DeviceSampler:
    """Samples steps of up to `rows` rows of up to `columns` logits, and leaves the logits as they are.

    A request's prompt and bias go to the device once. After that, each step sends only its new tokens.
    """

    def __init__(self, device: torch.device, rows: int, columns: int, settings: LaunchSettings | None = None) -> None:
        capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
        settings = settings or launch_settings(capability)
        self._device, self._rows, self._columns = device, rows, max(columns, _LEAST_COLUMNS)
        self._block, self._warps = settings.sample_block, settings.sample_warps
        self._compiled: dict[object, Any] = {}
        assert settings.sample_block <= self._columns <= settings.sample_block**2
        self._slots: dict[int, _Slot] = {}  # by the state's serial
        self._steps = 0
        with on_device(device), explain_out_of_memory(device, "the sampler", kept_bytes(rows, columns)):
            self._planes = torch.empty(2 * rows, self._columns, dtype=torch.int32, device=device)
            # This step launches every kernel, so that each is compiled before a request needs it.
            state = SamplingState(Sampling(presence_penalty=1, logprobs=True), (), ())
            state.record(0)
            self(torch.zeros(1, 1, dtype=torch.float32, device=device), [state]).wait()

    def __call__(self, logits: Tensor, states: Sequence[RowState]) -> DeviceChoices:
        rows, width = logits.shape
        assert rows == len(states) <= self._rows and width <= self._columns and logits.stride(1) == 1
        tables, planes, columns = self._tabulate(states), self._planes, self._columns
        words = np.frombuffer(bytearray().join(tables.records + tables.lists), np.int32)
        records = words[: rows * RECORD_WORDS.value].reshape(rows, RECORD_WORDS.value)
        records.view(np.float32)[:, UNIFORM.value] = tables.uniforms
        alternatives = np.minimum(records[:, ALTERNATIVES.value], width)
        result_words = max(2 + 2 * int(alternatives.max(initial=-1)), 1)
        with on_device(self._device), (results := HostResults((rows, result_words), planes)) as result_rows:
            tokens = planes.new_empty(rows, dtype=torch.int64)
            if rows:
                self._fill_new_slots(tables.new)
                self._set_marks(tables.marks)
                inputs = logits, logits.stride(0), width, upload(words, planes.new_empty(len(words)))
                outputs = result_rows, result_words, self._block
                scratch = logits.new_empty((rows, columns))
                self._launch(choose, rows, self._warps, *inputs, planes, columns, scratch, tokens, *outputs)
                if result_words > 1:
                    self._launch(report_logprobs, rows, self._warps, *inputs, *outputs)
        return DeviceChoices(tokens, results, alternatives)

    def _launch(self, kernel: Any, programs: int, warps: int, *arguments: object) -> None:
        """Each kernel has one specialisation, so later launches skip Triton's search for it."""
        if compiled := self._compiled.get(kernel.fn):
            compiled[programs, 1, 1](*arguments)
        else:
            self._compiled[kernel.fn] = kernel[programs,](*arguments, num_warps=warps, **_OPTIONS)

    def _tabulate(self, states: Sequence[RowState]) -> _Tables:
        """This loop is most of the sampler's host time, so a usual row takes few calls."""
        tables = _Tables(end=len(states) * RECORD_WORDS.value)
        records, uniforms, marks = tables.records, tables.uniforms, tables.marks
        slots, columns = self._slots, self._columns
        self._steps = step = self._steps + 1
        for state in states:
            if isinstance(state, KnownToken):
                records.append(_pack_record(-1, -1, *state, *[0] * 8))
                uniforms.append(0)
                continue
            slot = slots.get(state.serial) or self._admit(state, states, tables)
            slot.last_step, history = step, state.history
            while slot.marked < len(history):
                token_id, count = history[slot.marked]
                marks[slot.index * columns + token_id] = count + 1
                slot.marked += 1
            uniforms.append(state.draw())
            if state.mask is None and slot.unending is None and not state.drafts:
                records.append(slot.record)
            else:
                records.append(slot.record[: -_LISTS.size] + _LISTS.pack(*self._mask_and_drafts(state, slot, tables)))
        return tables

    def _mask_and_drafts(self, state: SamplingState, slot: _Slot, tables: _Tables) -> tuple[int, int, int, int]:
        mask = None if state.mask is None else state.mask[: -(-self._columns // 32)]
        if slot.unending is not None and len(state.banned_ids):
            mask = slot.unending if mask is None else mask & slot.unending[: len(mask)]
        mask_start, mask_words = (0, 0) if mask is None else (tables.add(mask), len(mask))
        return mask_start, mask_words, tables.add(np.array(state.drafts, np.int32)), tables.end

    def _admit(self, state: SamplingState, states: Sequence[RowState], tables: _Tables) -> _Slot:
        """Gives an answer a slot. Once all are taken, it is the longest unused one that this step does not need."""
        slots = self._slots
        if (index := len(slots)) == self._rows:
            if tables.spare is None:
                others = slots.keys() - {each.serial for each in states if isinstance(each, SamplingState)}
                tables.spare = sorted(others, key=lambda serial: -slots[serial].last_step)
            index = slots.pop(tables.spare.pop()).index
        sampling, unending = state.sampling, None
        alternatives = sampling.top_logprobs if sampling.logprobs or sampling.top_logprobs else -1
        marks_row = index if state.counts_penalised or state.repeats_penalised else -1
        biases_row = self._rows + index if state.bias else -1
        record = _pack_record(marks_row, biases_row, -1, alternatives, *_numbers(sampling, self._columns))
        if len(ending_ids := state.ending_ids):
            unending = np.full(-(-self._columns // 32), -1, np.int32)
            np.bitwise_and.at(unending, ending_ids >> 5, ~(1 << (ending_ids & 31)).astype(np.int32))
        tables.new.append((index, state))
        slots[state.serial] = slot = _Slot(index, record, unending)
        return slot

    def _fill_new_slots(self, new: list[tuple[int, SamplingState]]) -> None:
        """Writes the prompts' marks and the biases. Answers that share a prompt or a bias share its list."""
        lists: dict[int, NDArray[np.int32]] = {}  # of (token, value), by the id of what each was made from
        jobs = []
        for index, state in new:
            if state.counts_penalised or state.repeats_penalised:
                jobs.append((index, key := id(state.ids_in_prompt)))
                if key not in lists:
                    lists[key] = _pairs(state.ids_in_prompt, 1)
            if bias := state.bias:
                jobs.append((self._rows + index, key := id(bias)))
                if key not in lists:
                    token_ids = np.arange(len(bias.values)) if bias.token_ids is None else bias.token_ids
                    lists[key] = _pairs(token_ids, bias.values.view(np.int32))
        if jobs:
            ends = dict(zip(lists, 3 * len(jobs) + np.cumsum([len(each) for each in lists.values()]), strict=True))
            header = np.array([(row, ends[key] - len(lists[key]), ends[key]) for row, key in jobs], np.int32)
            with staged(np.concatenate([header.ravel(), *lists.values()]), self._planes) as words:
                self._launch(fill_planes, len(jobs), _UPDATE_WARPS, self._planes, self._columns, words, _UPDATE_BLOCK)

    def _set_marks(self, marks: dict[int, int]) -> None:
        if count := len(marks):
            with staged(np.array([*marks, *marks.values()], np.int64), self._planes) as updates:
                programs = -(-count // _UPDATE_BLOCK)
                self._launch(set_marks, programs, _UPDATE_WARPS, self._planes, updates, count, _UPDATE_BLOCK)


def _pairs(token_ids: NDArray[np.int64], values: NDArray[np.int32] | int) -> NDArray[np.int32]:
    pairs = np.empty(2 * len(token_ids), np.int32)
    pairs[::2], pairs[1::2] = token_ids, values
    return pairs


def _numbers(sampling: Sampling, columns: int) -> tuple[float, ...]:
    """Returns a record's words from TOP_K to FREQUENCY_PENALTY."""
    top_k = sampling.top_k if sampling.top_k < columns else 0
    top_p = max(sampling.top_p, _TINY) if 0 < sampling.top_p < 1 else 0
    temperature = max(sampling.temperature, _TINY)
    scale = math.log2(math.e) / temperature if sampling.temperature else 0
    min_p_gap = temperature * math.log(sampling.min_p) if sampling.min_p else -math.inf
    # The largest score weighs 1. So tokens that each weigh under (1 - top_p) / columns are all outside the nucleus.
    top_p_gap = temperature * math.log((1 - top_p) / columns) if top_p else -math.inf
    candidate_gap = -math.inf if top_k else max(min_p_gap, top_p_gap)  # top-p is a share of all that top-k keeps
    penalties = sampling.repetition_penalty or 1, sampling.presence_penalty, sampling.frequency_penalty
    return top_k, top_p, scale, min_p_gap, candidate_gap, *penalties
