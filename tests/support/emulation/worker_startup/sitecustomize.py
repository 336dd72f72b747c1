"""Gives the stand-in GPUs to the ranks of tensor parallelism, whose processes start with this folder on their path."""

from tests.support.emulation import plugin

plugin.streams.machine.defers = False
