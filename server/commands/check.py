"""`lora-cache adapters check`."""

import functools
import json
from typing import Annotated

from typer import Argument, Option

from lora_cache.errors import InvalidArgumentError
from lora_cache.models.json_file import quoted
from lora_cache.units import format_exact
from server.commands.options import AsJson
from server.terminal import one_line, print_error, print_warning

DTYPES = ("auto", "float32", "bfloat16", "float16")


def check(
    source: Annotated[
        str, Argument(metavar="SOURCE", help="An adapter's folder, file or hub name; or a folder of them.")
    ],
    model: Annotated[str, Option("--model", metavar="MODEL", help="The base model: a hub name or a folder.")],
    dtype: Annotated[str, Option(metavar="|".join(DTYPES), help="As `serve` would be given it.")] = "auto",
    as_json: AsJson = False,
) -> None:
    """Check and size an adapter as an upload would, without a server."""
    if dtype not in DTYPES:
        raise InvalidArgumentError(f"--dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")

    import torch

    from lora_cache.adapters.prepare import prepare_adapter
    from lora_cache.adapters.sources import find_adapters, open_source
    from lora_cache.adapters.text import TextReader
    from lora_cache.models.checkpoint import Checkpoint
    from lora_cache.models.tokenizer import Tokenizer

    checkpoint = Checkpoint(model)
    dtype = checkpoint.spec.checkpoint_dtype if dtype == "auto" else dtype
    text_reader = functools.cache(lambda: TextReader(checkpoint, Tokenizer(checkpoint.folder)))

    def report(adapter: str) -> None:
        with open_source(adapter) as files, prepare_adapter(files, checkpoint, getattr(torch, dtype)) as prepared:
            found = text_reader().describe(prepared.description, files.text) if files.text else prepared.description
        text = found.text and {
            "chat_template": found.text.chat_template,
            "end_token_ids": found.text.end_token_ids,
            "added_tokens": {token.content: token.id for token in found.text.added_tokens},
            "removed_token_ids": found.text.removed_token_ids,
            "named_tokens": dict(found.text.named_tokens),
        }
        if as_json:
            figures = {"dtype": dtype, "size_bytes": found.size_bytes, "max_rank": found.layout.max_rank}
            names = {"target_modules": found.target_modules, "digest": found.digest, "warnings": found.warnings}
            saved = {"saved_modules": found.saved_modules, "vocab_size": found.vocab_size, "labels": found.labels}
            activation = {"invocation_tokens": found.invocation_tokens}
            print(json.dumps({"source": adapter} | figures | names | saved | activation | {"text": text}))
            return
        print(f"{one_line(adapter)}: ok")
        print(f"  size     {format_exact(found.size_bytes)} in {dtype}")
        print(f"  rank     {found.layout.max_rank}")
        print(f"  modules  {', '.join(found.target_modules)}")
        if found.saved_modules:
            print(f"  saved    {', '.join(found.saved_modules)}")
        if found.vocab_size:
            print(f"  tokens   {found.vocab_size:,}, where the base model has {checkpoint.spec.vocab_size:,}")
        if found.labels:
            print(f"  labels   {found.labels:,}")
        if found.invocation_tokens:
            print(f"  acts     from the tokens {list(found.invocation_tokens)}")
        for setting, value in (text or {}).items():
            if value:
                print(f"  text     {setting} {quoted(value)}")
        print(f"  digest   {found.digest}", flush=True)
        for warning in found.warnings:
            print_warning(warning)

    adapters, refused = find_adapters(source), 0
    if not adapters:
        report(source)
    for folder in adapters:
        try:
            report(str(folder))
        except InvalidArgumentError as error:
            print_error(f"{folder}: {error}")
            refused += 1
    if refused:
        raise InvalidArgumentError(f"{refused} of {len(adapters)} adapters would be refused")
