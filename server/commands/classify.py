"""`lora-cache classify`."""

import dataclasses
import json
from typing import Annotated

from typer import Argument, Option

from server.commands.generate import read_prompt
from server.commands.options import AdapterDigest, AsJson, Connect, adapter_for_request, with_client


@with_client
def classify(
    connect: Connect,
    prompt: Annotated[str, Argument(metavar="PROMPT", help="The text to classify. - reads standard input.")],
    adapter: Annotated[str, Option("--id", metavar="ADAPTER", help="The classifier's task id or name.")],
    digest: AdapterDigest = "",
    chat: Annotated[bool, Option("--chat", help="Send the text as a user's message, in the chat template.")] = False,
    as_json: AsJson = False,
) -> None:
    """Print a classifier's or a reward model's logit and probability for each label."""
    request = read_prompt(prompt, chat=chat)
    with connect() as client:
        result = client.classify(request, lora_task_id=adapter_for_request(client, adapter), adapter_digest=digest)
    if as_json:
        print(json.dumps(dataclasses.asdict(result), indent=2))
        return
    print(f"{'LABEL':>5}  {'LOGIT':>10}  {'PROBABILITY':>11}")
    for label, (logit, probability) in enumerate(zip(result.logits, result.probabilities, strict=True)):
        print(f"{label:5}  {logit:10.4f}  {probability:11.4f}")
