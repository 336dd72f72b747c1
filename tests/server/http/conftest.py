import pytest

from lora_cache.engine import handle_of
from tests.server.http.clients import openai_client


@pytest.fixture
def api(server, adapter_folders):
    """OpenAI's client of a server that has the adapter "tuned" as task 7."""
    server.client.upload_adapter(adapter_folders[0], lora_task_id=7, name="tuned")
    with openai_client(server) as api:
        yield api


@pytest.fixture
def base(server):
    return handle_of(server.engine).models[0].stats.name
