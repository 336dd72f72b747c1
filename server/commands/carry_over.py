"""`lora-cache adapters carry-over`."""

import warnings
from typing import Annotated

from typer import Argument, Option

from server.terminal import one_line, print_warning


def carry_over(
    old_model: Annotated[str, Argument(metavar="OLD_MODEL", help="The model that the adapters were uploaded to.")],
    new_model: Annotated[str, Argument(metavar="NEW_MODEL", help="A quantised copy of it, or its original.")],
    adapter_store: Annotated[str, Option(metavar="DIR", help="The store, which no server may have open.")],
) -> None:
    """Move a store's adapters to a quantised copy of their base model."""
    from lora_cache import carry_over_adapters

    with warnings.catch_warnings(record=True) as caught:
        count = carry_over_adapters(adapter_store, old_model, new_model)
    for each in caught:
        print_warning(str(each.message))
    if count:
        print(one_line(f"Carried {count:,} adapter{'s' * (count != 1)} over from {old_model} to {new_model}."))
    else:
        print(one_line(f"The store has no adapters of {old_model}, so nothing has changed."))
