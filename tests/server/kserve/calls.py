"""Calling a server as TensorRT-LLM's example clients do, with the stock tritonclient."""

import queue
from contextlib import contextmanager

import numpy as np
import tritonclient.grpc as triton
from tritonclient.utils import np_to_triton_dtype

from tests.adapters.forms import load
from tests.adapters.test_tensorrt import convert

PROMPT = "Once upon"
ENDLESS = {"max_tokens": 10**9, "end_id": -1}
MISS = "LoRA task {} not found in cache. Please send LoRA weights with request"


def connect(server):
    options = [("grpc.enable_http_proxy", 0), ("grpc.max_send_message_length", -1)]
    return triton.InferenceServerClient(server.address, channel_args=options)


def tensors(**values):
    """A scalar becomes [1, 1] and a list [1, n]; an array goes as it is."""
    inputs = []
    for name, value in values.items():
        if not isinstance(value, np.ndarray):
            items = value if isinstance(value, list) else [value]
            dtype = {str: object, bytes: object, bool: bool, float: np.float32, int: np.int32}[type(items[0])]
            value = np.array([items], np.uint64 if name in ("lora_task_id", "seed", "random_seed") else dtype)
        inputs.append(triton.InferInput(name, value.shape, np_to_triton_dtype(value.dtype)).set_data_from_numpy(value))
    return inputs


def text_inputs(**values):
    return tensors(**{"text_input": PROMPT, "max_tokens": 8} | values)


def inline(adapter_folder, lora_task_id):
    weights, table = convert(load(adapter_folder)[1], 2)
    return {"lora_task_id": lora_task_id, "lora_weights": weights, "lora_config": table}


def text_of(result):
    return result.as_numpy("text_output")[0].decode()


def ids_of(result):
    (((*token_ids,),),) = result.as_numpy("output_ids").tolist()
    assert result.as_numpy("sequence_length").tolist() == [[len(token_ids)]]
    return token_ids


def is_final(result):
    return result.get_response().parameters["triton_final_response"].bool_param


@contextmanager
def stream(client, **options):
    """Gives a queue of results and errors. Leaving half-closes the stream, and waits for the server to end it."""
    received = queue.Queue()
    client.start_stream(lambda result, error: received.put(error or result), **options)
    try:
        yield received
    except BaseException:
        client.stop_stream(cancel_requests=True)
        raise
    client.stop_stream()


def streamed(client, model, inputs, **options):
    with stream(client) as received:
        client.async_stream_infer(model, inputs, **options)
    return list(received.queue)
