"""`lora-cache adapters upload`, `list`, `delete`, `history`, `rollback`, `rename`, `pin` and `unpin`."""

import json
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Exit, Option

from lora_cache.errors import InvalidArgumentError, LoraCacheError, UnavailableError
from lora_cache.messages import Adapter, Tier
from lora_cache.units import format_bytes
from lora_cache.validation import parse_task_id
from lora_cache.wire import MAX_PAGE_SIZE
from server.commands.options import AdapterDigest, AsJson, BaseModel, Connect, find_task_id, with_client
from server.terminal import console, one_line, print_error, print_warning

if TYPE_CHECKING:
    from lora_cache import Client

IdOrName = Annotated[str, Argument(metavar="ADAPTER", help="A task id or a name.")]


@with_client
def upload(
    connect: Connect,
    source: Annotated[str, Argument(metavar="SOURCE", help="An adapter, a hub name, or a folder of adapters.")],
    lora_task_id: Annotated[
        int | None, Option("--id", metavar="N", min=0, help="The task id. Without it, the server picks one.")
    ] = None,
    name: Annotated[str, Option("--name", metavar="NAME", help="A unique name.", show_default=False)] = "",
    replace: Annotated[bool, Option("--replace", help="Swap the weights if the id or name is taken.")] = False,
    model: BaseModel = "",
) -> None:
    """Upload an adapter, or each one in a folder under its own folder's name."""
    from lora_cache.adapters.sources import find_adapters

    folders = find_adapters(source)
    if folders and (lora_task_id is not None or name):
        raise InvalidArgumentError(
            f"{source} is a folder of adapters, so --id and --name do not apply: name one of them"
        )
    with connect() as client:
        if folders:
            _upload_all(client, folders, replace, model)
        else:
            _report_upload(
                client.upload_adapter(source, lora_task_id=lora_task_id, name=name, replace=replace, model=model)
            )


def _upload_all(client: "Client", folders: Sequence[Path], replace: bool, model: str) -> None:
    from rich.progress import track

    # A folder named with digits is that task id. Those go first, so that the server picks none of them for another.
    ordered = sorted(folders, key=lambda folder: parse_task_id(folder.name) is None)
    uploaded: list[int] = []
    screen = console()
    for folder in track(ordered, "Uploading", console=screen, transient=True, disable=not screen.is_terminal):
        lora_task_id = parse_task_id(folder.name)
        name = folder.name if lora_task_id is None else ""
        try:
            adapter = client.upload_adapter(folder, lora_task_id=lora_task_id, name=name, replace=replace, model=model)
        except UnavailableError:
            raise  # The remaining uploads would all fail in the same way.
        except LoraCacheError as error:
            print_error(f"{folder.name}: {error}")
        else:
            uploaded.append(adapter.lora_task_id)
            _report_upload(adapter)
    print(f"Uploaded {len(uploaded)} of {len(folders)} adapters")
    if evicted := set(uploaded) - {adapter.lora_task_id for adapter in client.list_adapters()}:
        print_warning(f"the host tier is full, and has already evicted {len(evicted)} of them: raise --host-cache")
    if len(uploaded) < len(folders):
        raise Exit(1)


def _report_upload(adapter: Adapter) -> None:
    print(f"Uploaded {_label(adapter)}: rank {adapter.max_rank}, {format_bytes(adapter.size_bytes)}")
    for warning in adapter.warnings:
        print_warning(f"{_label(adapter)}: {warning}")


@with_client
def list_adapters(connect: Connect, as_json: AsJson = False) -> None:
    """List the server's adapters."""
    with connect() as client:
        if as_json:
            return _print_json(_pages(client))
        _print_table(_pages(client), with_models=len(client.stats().models) > 1)


def _pages(client: "Client") -> Iterator[list[Adapter]]:
    """Yields the adapters a page at a time. There is always a first page, even if it is empty."""
    yield (page := client.list_adapters(limit=MAX_PAGE_SIZE))
    while len(page) == MAX_PAGE_SIZE:
        yield (page := client.list_adapters(after=page[-1].lora_task_id, limit=MAX_PAGE_SIZE))


def _print_json(pages: Iterable[list[Adapter]]) -> None:
    """Prints one JSON array. Each page is encoded as an array of its own, and loses its brackets."""
    opening = "["
    for page in filter(None, pages):
        print(opening + json.dumps([*map(vars, page)], indent=2)[1:-2], end="", flush=True)
        opening = ","
    print("[]" if opening == "[" else "\n]")


def _print_table(pages: Iterable[list[Adapter]], *, with_models: bool) -> None:
    """Prints each page as it comes, so a column may widen further down. Rich's tables take a millisecond a row."""
    from rich.cells import cell_len

    rows = [["ID", "NAME", "RANK", "SIZE", "TIERS", "PINNED", "REQUESTS", "DIGEST", "MODEL"]]
    widths = [0] * (len(rows[0]) - (not with_models))
    for page in pages:
        rows += map(_row, page)
        widths = [max([width, *(cell_len(row[column]) for row in rows)]) for column, width in enumerate(widths)]
        for row in rows:
            cells = (cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=False))
            print("  ".join(cells).rstrip())
        sys.stdout.flush()
        rows = []


def _row(adapter: Adapter) -> list[str]:
    is_known = adapter.digest or not adapter.from_source
    return [
        str(adapter.lora_task_id),
        one_line(adapter.name),
        str(adapter.max_rank) if is_known else "",
        format_bytes(adapter.size_bytes) if is_known else "",
        ",".join((*adapter.tiers, *["source"] * adapter.from_source)),
        adapter.pinned_in or "",
        str(adapter.active_requests),
        adapter.digest[:12],
        one_line(adapter.model),
    ]


@with_client
def delete(connect: Connect, adapter: IdOrName) -> None:
    """Delete an adapter. Requests already accepted finish on it."""
    with connect() as client:
        client.delete_adapter(lora_task_id := find_task_id(client, adapter))
    print(f"Deleted task {lora_task_id}")


@with_client
def history(connect: Connect, adapter: IdOrName, as_json: AsJson = False) -> None:
    """List an adapter's versions: the current one, and then those that a rollback can bring back."""
    with connect() as client:
        versions = client.adapter_history(find_task_id(client, adapter))
    if as_json:
        return print(json.dumps([*map(vars, versions)], indent=2))
    print(f"{'DIGEST':12}  {'UPLOADED':20}  {'RANK':>4}  {'SIZE':>10}")
    for each in versions:
        uploaded = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(each.uploaded_at)) if each.uploaded_at else ""
        size, mark = format_bytes(each.size_bytes), "  current" * each.current
        print(f"{each.digest[:12]:12}  {uploaded:20}  {each.max_rank:4}  {size:>10}{mark}")


@with_client
def rollback(connect: Connect, adapter: IdOrName, digest: AdapterDigest = "") -> None:
    """Serve an adapter's previous version again, or the one that --digest names."""
    with connect() as client:
        restored = client.rollback_adapter(find_task_id(client, adapter), digest=digest)
    print(f"Rolled {_label(restored)} back to {restored.digest[:12] or 'its previous version'}")
    for warning in restored.warnings:
        print_warning(f"{_label(restored)}: {warning}")


@with_client
def rename(
    connect: Connect,
    adapter: IdOrName,
    name: Annotated[str, Argument(metavar="NAME", help="The new name.")],
    replace: Annotated[bool, Option("--replace", help="Take the name from any adapter that has it.")] = False,
) -> None:
    """Give an adapter another name. It keeps its task id, its pin and its versions."""
    with connect() as client:
        renamed = client.rename_adapter(find_task_id(client, adapter), name, replace=replace)
    print(f"Renamed task {renamed.lora_task_id} to {one_line(renamed.name)}")


@with_client
def pin(
    connect: Connect,
    adapter: IdOrName,
    tier: Annotated[Literal["device", "host"], Option("--tier", help="The tier to keep it in.")] = "device",
) -> None:
    """Load an adapter into a tier and keep it there."""
    with connect() as client:
        pinned = client.pin_adapter(find_task_id(client, adapter), Tier(tier))
    print(f"Pinned {_label(pinned)} in the {tier} tier")
    for warning in pinned.warnings if pinned.from_source else ():  # One says that the pin is not stored.
        print_warning(f"{_label(pinned)}: {warning}")


@with_client
def unpin(connect: Connect, adapter: IdOrName) -> None:
    """Let an adapter be evicted again."""
    with connect() as client:
        print(f"Unpinned {_label(client.unpin_adapter(find_task_id(client, adapter)))}")


def _label(adapter: Adapter) -> str:
    return f"task {adapter.lora_task_id}" + (f" ({one_line(adapter.name)})" if adapter.name else "")
