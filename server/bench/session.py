"""One call of `lora-cache bench`: finds the server and adapters, runs each workload, and tabulates the results."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

from rich import box
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table

from lora_cache.client.blocking import Client
from lora_cache.errors import InvalidArgumentError, LoraCacheError, NotFoundError
from server.bench.adapters import uploaded_adapters
from server.bench.driver import Summary, drive, summarise, warm_up
from server.bench.targets import COMMON_VOCAB_SIZE, GrpcTarget, OpenAiTarget, Target
from server.bench.workloads import Load, Workload, adapter_ranks, make_users
from server.terminal import console, print_warning

# An `Upload` puts adapters of the given ranks on the server, and calls back after each one.
Upload = Callable[[Sequence[int], Callable[[], None]], AbstractContextManager[list[str]]]


@dataclass(frozen=True)
class Subject:
    target: Target
    model: str
    adapters: list[str]  # These are used when there is no `upload`.
    upload: Upload | None = None


def openai_subject(url: str, model: str, key: str, names: Sequence[str]) -> Subject:
    target = OpenAiTarget(url, model=model, key=key)
    # The names are checked first, because some servers answer an unknown name with the base model.
    _require_known(names, target.adapters)
    return Subject(target, target.model, list(names) or target.adapters)


@contextmanager
def grpc_subject(connect: Callable[[], Client], model: str, names: Sequence[str]) -> Iterator[Subject]:
    with connect() as client:
        served = min(client.stats().models, key=lambda each: each.name != model)
        # This is slow to import, so it waits until the server has answered.
        from lora_cache.models.checkpoint import read_spec

        listed = [each for each in client.list_adapters() if each.model == served.name]
        task_ids = {key: str(each.lora_task_id) for each in listed for key in (each.name, str(each.lora_task_id))}
        _require_known(names, list(task_ids))
        adapters = list(dict.fromkeys(task_ids[name] for name in names or task_ids))
        try:
            spec = read_spec(model or served.name)
        except LoraCacheError as error:
            if model:
                raise
            print_warning(f"Only the server's own adapters can be used, unless --model gives its config. {error}")
            spec = None
        target = GrpcTarget(client, spec.vocab_size if spec else COMMON_VOCAB_SIZE, served.name)
        upload = partial(uploaded_adapters, client, spec, model=served.name) if spec and not names else None
        yield Subject(target, served.name, adapters, upload)


def measure(
    subject: Subject, workloads: Sequence[Workload], load: Load, *, runs: int, stream: bool
) -> dict[Workload, Summary]:
    needs = {workload: adapter_ranks(workload, load) for workload in workloads}
    for workload, ranks in needs.items():
        if subject.upload is None and len(ranks) > len(subject.adapters):
            raise InvalidArgumentError(
                f"The {workload} workload needs {len(ranks)} of the server's adapters, and has {len(subject.adapters)}."
                " Load more, lower --users or --zipf-adapters, or name other workloads."
            )
    target, summaries, errors = subject.target, {}, console(stderr=True)
    columns = (TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    # The progress bar is redrawn rarely, because the server may need these cores.
    with Progress(
        *columns, console=errors, transient=True, refresh_per_second=1, disable=not errors.is_terminal
    ) as bar:
        for workload, ranks in needs.items():
            task = bar.add_task(f"{workload}: adapters", total=len(ranks))
            advance = partial(bar.advance, task)
            with subject.upload(ranks, advance) if subject.upload else nullcontext(subject.adapters) as adapters:
                warm_up(target, workload, load, adapters)
                traffic = [make_users(workload, load, target.vocab_size, run) for run in range(runs)]
                bar.reset(task, description=workload, total=sum(len(user.requests) for run in traffic for user in run))
                summaries[workload] = summarise(
                    [drive(target, users, adapters, stream=stream, on_answer=advance) for users in traffic]
                )
    return summaries


def as_table(summaries: dict[Workload, Summary]) -> Table:
    def pair(p50: float | None, p99: float | None) -> str:
        return "-" if p50 is None or p99 is None else " / ".join(f"{ms:,.{int(ms < 100)}f}" for ms in (p50, p99))

    def share(rate: float | None) -> str:
        return "-" if rate is None else f"{rate:.0%}"

    headings = ("Output\ntokens/s", "First token, ms\np50 / p99", "Next token, ms\np50 / p99", "Adapter\nhits")
    figures = (Column(heading, justify="right") for heading in (*headings, "Prefix\nhits"))
    table = Table("Workload", *figures, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for workload, summary in summaries.items():
        table.add_row(
            workload,
            f"{summary.tokens_per_second:,.1f}",
            pair(summary.first_token_ms_p50, summary.first_token_ms_p99),
            pair(summary.between_tokens_ms_p50, summary.between_tokens_ms_p99),
            share(summary.adapter_device_hit_rate),
            share(summary.prefix_hit_rate),
        )
    return table


def _require_known(names: Sequence[str], known: Sequence[str]) -> None:
    for name in names:
        if name not in known:
            raise NotFoundError(f"The server lists no adapter {name!r}.")
