"""One tenant's uploads do not hold up another's."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

from lora_cache.adapters import text
from tests.support.serving import wait_until


def test_templates_that_compile_slowly_hold_up_only_their_tenant(start, adapter_folders, tmp_path, monkeypatch):
    server, slow = start(), shutil.copytree(adapter_folders[0], tmp_path / "slow")
    (slow / "chat_template.jinja").write_text("{{ messages }}")
    compiling, may_end = threading.Event(), threading.Event()
    monkeypatch.setattr(text, "check_template", lambda *_: (compiling.set(), may_end.wait()))
    with ThreadPoolExecutor(5) as threads:
        try:
            stuck = [threads.submit(server.acme.upload_adapter, slow, lora_task_id=each) for each in range(4)]
            wait_until(lambda: server.context.uploads == 4 and compiling.is_set())
            for task_id in range(3):
                threads.submit(server.beta.upload_adapter, adapter_folders[1], lora_task_id=task_id).result(20)
        finally:
            may_end.set()
        assert [each.result().lora_task_id for each in stuck] == [0, 1, 2, 3]
