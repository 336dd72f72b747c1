"""Reads classifiers' logits out of a step's output rows, on the host or on the device."""

import math
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from lora_cache.device import Download, on_device


class PooledRow(NamedTuple):
    """An output row of a classifier. The kernels give its logits in the row's first `labels` columns."""

    request_id: int
    row: int
    labels: int


class LabelLogits:
    """Queues the copy of the labels' logits to the host. Only `wait` waits for the device."""

    def __init__(self, logits: Tensor, rows: Sequence[PooledRow]) -> None:
        self._rows = rows
        with on_device(logits.device):
            self._values = Download(torch.cat([logits[row, :labels] for _, row, labels in rows]))

    def wait(self) -> dict[int, list[float]]:
        """Returns the logits by request id. It leaves out any request whose logits are not all finite."""
        values = iter(self._values.wait().tolist())
        found = {request_id: list(islice(values, labels)) for request_id, _, labels in self._rows}
        return {request_id: logits for request_id, logits in found.items() if all(map(math.isfinite, logits))}
