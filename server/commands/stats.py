"""`lora-cache stats`."""

import contextlib
import json
import time
from dataclasses import asdict
from typing import Annotated

from typer import Option

from lora_cache.errors import UnavailableError
from server.commands.options import AsJson, Connect, with_client
from server.terminal import console, one_line

_REFRESH_SECONDS = 0.5


@with_client
def stats(
    connect: Connect,
    watch: Annotated[bool, Option("--watch", help="Keep drawing until Ctrl-C. With --json, a line each time.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show what both tiers hold, and what limits throughput."""
    from rich.console import Group
    from rich.live import Live

    from server.commands.stats_view import stats_view

    output = console()
    with connect() as client:
        snapshot = client.stats()
        if not watch:
            if as_json:
                print(json.dumps(asdict(snapshot), indent=2))
            else:
                output.print(stats_view(snapshot, output.width))
            return
        is_live = output.is_terminal and not as_json
        live = Live(console=output, auto_refresh=False, screen=True)
        with contextlib.suppress(KeyboardInterrupt), live if is_live else contextlib.nullcontext():
            trouble = ""
            while True:
                if as_json:
                    print(json.dumps(asdict(snapshot)), flush=True)
                elif is_live:
                    live.update(Group(*filter(None, [trouble]), stats_view(snapshot, output.width)), refresh=True)
                else:
                    output.print(stats_view(snapshot, output.width), "")
                time.sleep(_REFRESH_SECONDS)
                try:
                    snapshot, trouble = client.stats(), ""
                except UnavailableError as error:
                    # A live view waits out a restart, but a script needs to be told of the failure.
                    if not is_live:
                        raise
                    trouble = f"These figures are old. {one_line(str(error))}\n"
