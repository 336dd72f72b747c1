"""The `lora-cache` command."""

import importlib.metadata
import os
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from lora_cache.errors import LoraCacheError, missing_dependency
from server.commands import adapters, bench, carry_over, check, classify, demo, generate, plan, serve, stats, usage
from server.terminal import print_error

app = typer.Typer(
    help="An inference server for a base model and thousands of LoRA adapters.",
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
adapters_app = typer.Typer(help="Upload, list, change and check adapters.", rich_markup_mode=None)


def _print_version(asked: bool) -> None:
    if asked:
        installed = (importlib.metadata.distributions(name=name) for name in ("lora-cache", "lora-cache-client"))
        print("lora-cache", next(each.version for found in installed for each in found))
        raise typer.Exit


@app.callback()
def _top_level(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Declares the flags that come before a command."""


app.command()(demo.demo)
app.command()(serve.serve)
app.command()(plan.plan)
app.command()(generate.generate)
app.command()(classify.classify)
app.command()(stats.stats)
app.command()(usage.usage)
app.command()(bench.bench)
app.add_typer(adapters_app, name="adapters")
adapters_app.command()(adapters.upload)
adapters_app.command("list")(adapters.list_adapters)
adapters_app.command()(adapters.delete)
adapters_app.command()(adapters.history)
adapters_app.command()(adapters.rollback)
adapters_app.command()(adapters.rename)
adapters_app.command()(adapters.pin)
adapters_app.command()(adapters.unpin)
adapters_app.command()(check.check)
adapters_app.command("carry-over")(carry_over.carry_over)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status. An error is one line on standard error."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if arguments in ([], ["adapters"]):
        arguments.append("--help")
    # By default gRPC writes a line outside our log for each failed TLS handshake, and any stranger can cause those.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    command = typer.main.get_command(app)
    _add_variables(command)
    try:
        return command.main(arguments, prog_name="lora-cache", standalone_mode=False) or 0
    except typer.TyperException as error:
        print_error(error.format_message())
        return error.exit_code
    except (LoraCacheError, OSError) as error:
        print_error(str(error))
        return 1
    except ModuleNotFoundError as error:
        print_error(missing_dependency(error))
        return 1


def _add_variables(command: Any) -> None:
    """Lets LORA_CACHE_SOME_FLAG stand for --some-flag, in this command and those under it."""
    for option in command.params:
        if option.param_type_name != "option" or option.name == "version":  # Images often set a *_VERSION variable.
            continue
        variable = "LORA_CACHE_" + max(option.opts, key=len).lstrip("-").replace("-", "_").upper()
        # Kubernetes sets LORA_CACHE_PORT=tcp://... in every pod beside a Service named lora-cache.
        if not os.environ.get(variable, "").startswith("tcp://"):
            option.envvar, option.show_envvar = variable, True
    for subcommand in getattr(command, "commands", {}).values():
        _add_variables(subcommand)


if __name__ == "__main__":
    sys.exit(main())
