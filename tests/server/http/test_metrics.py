"""/metrics on a real server, read with Prometheus's parser."""

import threading
import time
import urllib.error
import urllib.request
from itertools import pairwise

import pytest
from prometheus_client.parser import text_string_to_metric_families

from lora_cache.engine import handle_of
from server.http import metrics
from tests.support.serving import ENDLESS, exactly, serving, wait_for_requests, wait_until


class Page:
    def __init__(self, server):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"{server.http_url}/metrics", timeout=30) as response:
            assert response.headers["content-type"].startswith("text/plain; version=0.0.4")
            self.families = {each.name: each for each in text_string_to_metric_families(response.read().decode())}
        self.samples = [sample for family in self.families.values() for sample in family.samples]

    def sample(self, name, **labels):
        (sample,) = (each for each in self.samples if each.name == name and labels.items() <= each.labels.items())
        return sample

    def __call__(self, name, **labels):
        return self.sample(name if ":" in name else f"lora_cache_{name}", **labels).value

    def adapters(self, state):
        """As the Gateway API Inference Extension reads them."""
        listed = self.sample("vllm:lora_requests_info").labels[f"{state}_lora_adapters"]
        return {name.strip() for name in listed.split(",")} - {""}


def page_when(server, condition):
    """A scrape may lag a moment behind the engine."""
    pages = []
    wait_until(lambda: pages.append(Page(server)) or condition(pages[-1]), seconds=20)
    return pages[-1]


def test_the_counts_are_the_engines(long_model, adapter_folders):
    with serving(long_model, device_cache="200KiB", watermark=0) as server:
        client, empty = server.client, Page(server)
        for task_id, folder in enumerate(adapter_folders):
            client.upload_adapter(folder, lora_task_id=task_id)
        for task_id in (0, 0, 1, 2, 3):
            client.generate([5] * 40, lora_task_id=task_id, sampling=exactly(3))
        for answer in [server.engine.submit([token_id] * 10, sampling=exactly(250)) for token_id in (6, 7)]:
            answer.result()
        stats = client.stats()
        assert stats.preemptions and stats.device.adapters.evictions and stats.device.kv_blocks.hits
        page = page_when(
            server,
            lambda page: (
                page("tier_bytes", tier="device", kind="kv") == stats.device.kv_bytes
                and page("preemptions_total")
                and not page("vllm:num_requests_running")
            ),
        )
    for name, tier in (("device", stats.device), ("host", stats.host)):
        by_kind = [page("tier_bytes", tier=name, kind=kind) for kind in ("adapter", "kv", "free")]
        assert by_kind == [tier.adapter_bytes, tier.kv_bytes, tier.free_bytes]
        assert sum(by_kind) == page("tier_capacity_bytes", tier=name)
        for kind, entries in (("adapter", tier.adapters), ("kv", tier.kv_blocks)):
            counts = [
                page(each, tier=name, kind=kind)
                for each in ("entries", "hits_total", "misses_total", "evictions_total")
            ]
            assert counts == [entries.resident, entries.hits, entries.misses, entries.evictions]
    assert page("preemptions_total") == stats.preemptions
    assert page("requests_total", outcome="length") == 7
    assert (page("prompt_tokens_total"), page("output_tokens_total")) == (220, 515)
    for name, count in {"adapter_load": 4, "queue": 7, "time_to_first_token": 7, "time_between_tokens": 508}.items():
        family = page.families[f"lora_cache_{name}_seconds"]
        buckets = [(float(each.labels["le"]), each.value) for each in family.samples if "le" in each.labels]
        assert all(low[0] < high[0] and low[1] <= high[1] for low, high in pairwise(buckets))
        assert (family.type, buckets[-1]) == ("histogram", (float("inf"), count))
        assert page(f"{name}_seconds_count") == count and page(f"{name}_seconds_sum") > 0
    assert len(page.samples) == len(empty.samples)
    # Cached KV fills the device, yet all of it can be reclaimed.
    assert stats.device.kv_bytes and page("vllm:kv_cache_usage_perc") == 0


def test_what_a_router_reads(long_model, adapter_folders, monkeypatch):
    with serving(long_model, max_batch_size=1) as server:
        client = server.client
        for task_id, name in enumerate(['say "é" \\n', "x,y", " x", "", "queued"]):
            adapter = client.upload_adapter(adapter_folders[0], lora_task_id=task_id, name=name)
        for task_id in range(3):
            client.generate("a", lora_task_id=task_id, sampling=exactly(1))
        started_at = time.time()
        answers = [server.engine.submit("a", lora_task_id=task_id, sampling=ENDLESS) for task_id in (3, 4, 4, None)]
        wait_for_requests(client, running=1, waiting=3)
        page = page_when(server, lambda page: page("vllm:num_requests_waiting") == 3)
        assert page("vllm:num_requests_running") == 1
        assert page.adapters("running") - {"queued"} == {'say "é" \\n', "1", "2", "3"}
        assert page.adapters("waiting") == {"queued"}
        assert started_at <= page("vllm:lora_requests_info", max_lora=str(2**26 // adapter.size_bytes)) <= time.time()
        blocks = 2**26 // (16 * client.stats().models[0].kv_bytes_per_token)
        assert page("vllm:cache_config_info", block_size="16", num_gpu_blocks=str(blocks)) == 1
        assert {family.type for name, family in page.families.items() if name.startswith("vllm:")} == {"gauge"}
        # Under load, the other metrics catch up once a second.
        page_when(server, lambda later: later("output_tokens_total") > page("output_tokens_total"))
        usage = "vllm:kv_cache_usage_perc"
        page_when(server, lambda page: page(usage) == page("tier_pinned_bytes", tier="device") / 2**26 > 0)

        monkeypatch.setattr(metrics, "MAX_LIST_CHARACTERS", 8)
        for answer in reversed(answers):
            answer.cancel()
        client.delete_adapter(4)
        page = page_when(server, lambda page: not page.adapters("waiting") and "queued" not in page.adapters("running"))
        assert page.adapters("running") == {"1", "2", "3"}  # the latest to be loaded, and no part of a name
        assert page("requests_total", outcome="cancelled") == 4


def test_scrapes_share_one_snapshot_and_do_not_wait_for_it(long_model, monkeypatch):
    with serving(long_model) as server:
        rendered, snapshots, step_ended = [], [], threading.Event()
        activity, render = handle_of(server.engine).activity, metrics.generate_latest
        before = Page(server).samples
        monkeypatch.setattr(metrics, "generate_latest", lambda family: rendered.append(family.name) or render(family))

        def after_a_long_step():
            snapshots.append(None)
            step_ended.wait()
            return activity()

        monkeypatch.setattr(type(handle_of(server.engine)), "activity", lambda _: after_a_long_step())
        try:
            page_when(server, lambda _: snapshots)
            assert [Page(server).samples for _ in range(5)] == [before] * 5 and len(snapshots) == 1
        finally:
            step_ended.set()
        page_when(server, lambda _: len(snapshots) > 2)
        assert not rendered
        server.client.generate("a", sampling=exactly(1))
        page_when(server, lambda page: page("output_tokens_total"))
        assert "lora_cache_time_between_tokens_seconds" not in rendered

        server.engine.close()
        with pytest.raises(urllib.error.HTTPError, match="503"):
            page_when(server, lambda _: False)
