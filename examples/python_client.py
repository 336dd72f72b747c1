"""Uploads an adapter to a running server, and streams an answer from it.

lora-cache serve HuggingFaceTB/SmolLM2-135M-Instruct
python examples/python_client.py server/demo_adapters/pirate
"""

import argparse

from lora_cache import Client, NotFoundError, Sampling

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("adapter", help="a PEFT folder or a hub name")
parser.add_argument("--task-id", type=int, default=7)
parser.add_argument("--server", default="127.0.0.1:50051")
arguments = parser.parse_args()


def ask(client: Client) -> None:
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    for delta in client.stream(chat, lora_task_id=arguments.task_id, sampling=Sampling(max_tokens=40)):
        print(delta.text, end="", flush=True)
    print()


with Client(arguments.server) as client:
    try:
        ask(client)
    # The adapter was never uploaded, or it was evicted from a server that has no --adapter-store.
    except NotFoundError:
        client.upload_adapter(arguments.adapter, lora_task_id=arguments.task_id)
        ask(client)
