"""Translates between adapters and the names that clients give them, such as HTTP's `model`."""

import asyncio
from typing import TYPE_CHECKING

from lora_cache.engine import handle_of
from lora_cache.messages import Adapter
from lora_cache.validation import check_integer, parse_task_id
from server.context import ServerContext, answered

if TYPE_CHECKING:
    from lora_cache import Engine

_LONGER_THAN_ANY_NAME = 300


def is_base_model(engine: "Engine", name: str) -> bool:
    return any(model.name == name for model in handle_of(engine).models)


def model_name_of(engine: "Engine", adapter: Adapter) -> str:
    """Returns the adapter's name, or its task id if it has no name or a base model has the same one."""
    return adapter.name if adapter.name and not is_base_model(engine, adapter.name) else str(adapter.lora_task_id)


async def find_task_id(engine: "Engine", id_or_name: str, *, latest: bool = False) -> int:
    """Returns the task id that the text stands for.

    A request leaves `latest` off. Then a name that another replica has just moved may still give its old id.
    """
    task_id = parse_task_id(id_or_name)
    await answered(handle_of(engine).look_up(id_or_name if task_id is None else task_id))
    if task_id is None and (latest or (task_id := handle_of(engine).known_task_id(id_or_name)) is None):
        # This asks the engine's thread, which alone can say when and why a missing adapter left.
        name = id_or_name[:_LONGER_THAN_ANY_NAME]
        return await asyncio.to_thread(handle_of(engine).task_id_of, name, for_request=not latest)
    return check_integer("lora_task_id", task_id)  # A larger number could be the key of another tenant's adapter.


async def find_adapter(context: ServerContext, id_or_name: str) -> Adapter:
    task_id = await find_task_id(context.engine, id_or_name, latest=True)
    return await context.run_adapter_call(context.engine.get_adapter, task_id)
