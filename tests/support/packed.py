"""Random quantised weights, in every packing that a back end must run."""

import math
import zlib
from dataclasses import replace

import torch

from lora_cache.models.formats.packed import PackedMatrix, code_values
from lora_cache.models.spec import GROUP_UNIT, Packing

WHOLE_ROW = 0
PACKINGS = {
    "int4": {"bits": 4, "group_size": 32, "scale_dtype": "float16", "table": "int4"},
    "int4-even": {"bits": 4, "group_size": 64},
    "int8": {"bits": 8, "group_size": 32, "scale_dtype": "float16"},
    "nf4": {"bits": 4, "group_size": 64, "table": "nf4"},
    "fp4": {"bits": 4, "group_size": 64, "table": "fp4"},
    "e4m3": {"bits": 8, "group_size": 128, "table": "e4m3"},
    "int8-by-row": {"bits": 8, "group_size": WHOLE_ROW},
    "int4-zeros": {"bits": 4, "group_size": 128, "has_zeros": True},
    "int8-zeros": {"bits": 8, "group_size": 64, "has_zeros": True},
    "int4-gathered": {"bits": 4, "group_size": 32, "has_zeros": True, "gathers": True},
}


def packed_spec(spec, name):
    """The spec with every matrix that can be in this packing. A gathered matrix also gets a group of padding."""

    def packed(module, columns, **changes):
        fields = PACKINGS[name] | changes
        group_size = math.gcd(fields["group_size"], columns)
        columns += group_size * fields.get("gathers", 0)
        packing = Packing(**fields | {"group_size": group_size}, columns=columns)
        return module if group_size % GROUP_UNIT else replace(module, packing=packing)

    def stack(*modules):
        return tuple(packed(module, module.inputs) for module in modules)

    def layer(old):
        new = replace(old, qkv=stack(*old.qkv), attention_out=stack(old.attention_out)[0])
        return new.with_mlps(lambda mlp: replace(mlp, up=stack(*mlp.up), down=stack(mlp.down)[0]))

    embedding, head = (packed(end, spec.hidden_size, gathers=False) for end in (spec.embedding, spec.head))
    return replace(spec, weight_format=name, embedding=embedding, head=head, layers=tuple(map(layer, spec.layers)))


def random_packed(spec):
    """The decoder's `read_packed`. Its matrices depend on their names alone, and keep activations near one."""

    def read(module):
        packing, generator = module.packing, torch.Generator().manual_seed(zlib.crc32(module.path.encode()))
        rows, inputs = module.outputs, module.inputs
        if module.path == spec.embedding.path:
            rows, inputs = inputs, rows
        values = torch.from_numpy(code_values(packing))
        finite = values.isfinite().nonzero().flatten()
        codes = finite[torch.randint(len(finite), (rows, packing.columns), generator=generator)].byte()
        if packing.bits == 4:
            codes = codes[:, ::2] | codes[:, 1::2] << 4
        scales = (torch.rand(rows, packing.groups, generator=generator) + 0.5) / (values[finite].std() * inputs**0.5)
        scales *= torch.randint(2, scales.shape, generator=generator) * 2 - 1
        zeros = order = None
        if packing.has_zeros:
            zeros = torch.randint(len(values), scales.shape, generator=generator).byte()
        if packing.gathers:  # The modules of a stack share one order, and each expert has its own.
            generator.manual_seed(zlib.crc32(module.path.rpartition(".")[0].encode()))
            order = (torch.randperm(packing.columns, generator=generator) % inputs).int()
        return PackedMatrix(packing, codes, scales.to(getattr(torch, packing.scale_dtype)), zeros, order)

    return read
