"""`lora-cache generate`."""

import dataclasses
import json
import sys
from typing import Annotated

from typer import Argument, Option

from lora_cache.errors import InvalidArgumentError
from lora_cache.messages import Prompt, Sampling
from server.commands.options import AdapterDigest, AsJson, BaseModel, Connect, adapter_for_request, with_client
from server.terminal import printable


@with_client
def generate(
    connect: Connect,
    prompt: Annotated[str, Argument(metavar="PROMPT", help="The text to continue. - reads standard input.")],
    adapter: Annotated[
        str | None, Option("--id", metavar="ADAPTER", help="A task id or a name. Without it, the base model answers.")
    ] = None,
    digest: AdapterDigest = "",
    model: BaseModel = "",
    chat: Annotated[bool, Option("--chat", help="Send the text as a user's message, in the chat template.")] = False,
    max_tokens: Annotated[int, Option("--max-tokens", metavar="N", min=0, help="0 takes the server's default.")] = 0,
    temperature: Annotated[float, Option("--temperature", metavar="T", help="0 is greedy.")] = 0.0,
    top_p: Annotated[float, Option("--top-p", metavar="P", help="0 turns it off.")] = 0.0,
    top_k: Annotated[int, Option("--top-k", metavar="K", min=0, help="0 turns it off.")] = 0,
    seed: Annotated[int | None, Option("--seed", metavar="N", min=0, help="Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, Option("--stop", metavar="TEXT", help="End before this. Repeatable.")] = None,
    as_json: AsJson = False,
) -> None:
    """Send a prompt, and print the answer as it comes."""
    request = read_prompt(prompt, chat=chat)
    sampling = Sampling(
        max_tokens=max_tokens, temperature=temperature, top_p=top_p, top_k=top_k, seed=seed, stop=stop or ()
    )
    with connect() as client:
        lora_task_id = None if adapter is None else adapter_for_request(client, adapter)
        generation = client.submit(
            request, lora_task_id=lora_task_id, sampling=sampling, model=model, adapter_digest=digest
        )
        if as_json:
            print(json.dumps(dataclasses.asdict(generation.result()), indent=2))
            return
        for delta in generation:
            print(printable(delta.text) if sys.stdout.isatty() else delta.text, end="", flush=True)
        print()


def read_prompt(argument: str, *, chat: bool) -> Prompt:
    text = _read_standard_input() if argument == "-" else argument
    return [{"role": "user", "content": text}] if chat else text


def _read_standard_input() -> str:
    data = sys.stdin.buffer.read()
    try:
        return data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidArgumentError(f"standard input is not UTF-8 text: see byte {error.start}") from None
