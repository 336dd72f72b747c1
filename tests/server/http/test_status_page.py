"""The status page, in a browser."""

import os
import shutil
import threading

import pytest
from selenium.common.exceptions import JavascriptException
from selenium.webdriver import Keys

from lora_cache import Sampling
from lora_cache.adapter_sources.folder import FolderSource
from lora_cache.units import format_bytes
from tests.server.http.browser import open_browser
from tests.support.serving import ENDLESS, fronts_of, serving, wait_until

MARKUP = "<img src=x onerror=alert(1)><b>&amp;"


class Page:
    def __init__(self, browser):
        self.browser = browser

    def find(self, selector):
        return self.browser.find_element("css selector", selector)

    def each(self, selector, expression="each.textContent"):
        """In one script, since a refresh may replace the elements."""
        script = f"return [...document.querySelectorAll(arguments[0])].map(each => {expression})"
        return self.browser.execute_script(script, selector)

    def wait_for(self, selector, text):
        wait_until(lambda: any(text in each for each in self.each(selector)), seconds=30)

    def compare(self):
        self.find("#send").click()
        self.wait_for("#send", "Send")
        return dict(zip(self.each("article h3"), self.each("article p"), strict=True))


@pytest.fixture(scope="module")
def browser():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "localhost,127.0.0.1")
        if (browser := open_browser()) is None:
            (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium and chromedriver on PATH")
        with browser:
            yield browser


@pytest.fixture
def page(browser):
    browser.get_log("browser")
    yield Page(browser)
    browser.get("about:blank")


def test_it_shows_the_cache_as_it_changes(page, long_model, adapter_folders, client):
    size_bytes = client.upload_adapter(adapter_folders[0]).size_bytes
    with serving(long_model, device_cache="64MiB", host_cache=3 * size_bytes, speculate=4) as small:
        page.browser.get(small.http_url)
        page.wait_for("#state", "Live")
        assert page.find("#no-adapters").is_displayed()
        assert not page.find("#drafts").is_displayed()
        for task_id, name, folder in zip((1, 2, 3, 2**64 - 1), ("a", "b", MARKUP, ""), adapter_folders, strict=True):
            small.client.upload_adapter(folder, lora_task_id=task_id, name=name)
        small.client.generate("x" * 2000, lora_task_id=3, sampling=Sampling(max_tokens=1))
        page.wait_for("#device .legend", f"Cached KV{format_bytes(small.client.stats().device.kv_bytes)}")

        stats, size = small.client.stats(), format_bytes(size_bytes)
        assert page.each("#adapters tr", "[...each.cells].map(cell => cell.textContent)") == [
            ["b", "2", "host", "8", size, "0"],
            [MARKUP, "3", "devicehost", "8", size, "0"],
            ["(no name)", str(2**64 - 1), "host", "8", size, "0"],
        ]
        parts = (size_bytes, 0, stats.device.kv_bytes, stats.device.free_bytes)
        shares = page.each("#device .bar span", "each.style.flexGrow / 1000")
        assert shares == pytest.approx([part / stats.device.capacity_bytes for part in parts], rel=1e-4)
        assert page.each("#evictions bdi") == ["a"]
        assert page.each("#evictions p") == [stats.adapter_evictions[0].reason]

        assert page.each("#device .curves .pinned text:not(.rate)") == [
            format_bytes(point.capacity_bytes) for point in stats.device.hit_rates
        ]
        assert page.each("#host .curves .adapters .own .rate") == ["100%"]

        running = small.client.submit("Hello", lora_task_id=2, sampling=ENDLESS)
        page.wait_for("#running", "1")
        assert page.each("#device .legend .pinned") != ["Pinned KV0 B"]
        assert int(page.each("#tokens-per-second")[0].replace(",", "")) > 0
        assert "of recent step time" in page.each("#advice")[0]
        running.cancel()
        small.client.generate([7] * 9, sampling=Sampling(max_tokens=9, allowed_token_ids=[7]))
        stats = small.client.stats()
        page.wait_for("#drafts", f"% of {stats.draft_tokens:,} drafts accepted")
        assert page.find("#drafts").is_displayed()

        assert page.each("main img, main b") == []
        loaded = page.browser.execute_script("return performance.getEntriesByType('resource').map(each => each.name)")
        assert {name.startswith(small.http_url) for name in loaded} == {True}
        assert page.browser.get_log("browser") == []
    page.wait_for("#state", "No answer")


def test_side_by_side_with_a_key(page, server, client, adapter_folders):
    for task_id, name in enumerate(("first", MARKUP, "left out")):
        client.upload_adapter(adapter_folders[task_id], lora_task_id=task_id, name=name)
    with fronts_of(server.engine, api_key="open sesame") as keyed:
        page.browser.get(keyed.http_url)
        page.wait_for("#state", "Locked")
        assert not page.find("main").is_displayed()
        page.find("#key").send_keys("wrong", Keys.ENTER)
        page.wait_for("#key-note", "not one of")
        page.find("#key").send_keys("open sesame", Keys.ENTER)
        page.wait_for("#state", "Live")
        page.browser.refresh()
        page.wait_for("#state", "Live")

        page.find("#adapters tr:last-child input").click()
        page.find("#prompt").clear()
        page.find("#prompt").send_keys("Hello")
        for prompt in ([{"role": "user", "content": "Hello"}], "Hello"):
            assert page.compare() == {
                label: client.generate(prompt, lora_task_id=task_id, sampling=Sampling(max_tokens=128)).text
                for label, task_id in (("Base model", None), ("first", 0), (MARKUP, 1))
            }
            page.find("#as-chat").click()
        assert page.each("#answers img, #answers b") == []


def test_long_lists_come_in_pages(page, server, client, adapter_folders):
    for task_id in range(51):
        server.engine.upload_adapter(adapter_folders[0], lora_task_id=task_id, name=f"tenant-{task_id}")
    page.browser.get(server.http_url)
    for button, name, rows in ((None, "tenant-49", 50), ("#next", "tenant-50", 1), ("#previous", "tenant-0", 50)):
        if button:
            page.find(button).click()
        page.wait_for("#adapters", name)
        assert len(page.each("#adapters tr")) == rows


def test_a_ticked_adapter_answers_under_its_present_name_or_drops_out(page, server, client, adapter_folders):
    for task_id in range(52):
        server.engine.upload_adapter(adapter_folders[0], lora_task_id=task_id, name=f"tenant-{task_id}")
    page.browser.get(server.http_url)
    page.wait_for("#adapters", "tenant-49")
    page.find("#next").click()
    page.wait_for("#adapters", "tenant-51")
    client.upload_adapter(adapter_folders[1], lora_task_id=0, name="renamed", replace=True)
    client.delete_adapter(1)
    assert [*page.compare()] == ["Base model", "renamed", "tenant-2"]


def test_it_shows_a_source_and_its_faults_and_fetches_nothing(page, long_model, adapter_folders, tmp_path, monkeypatch):
    def rows():
        return page.each("#adapters tr", "[...each.cells].slice(1, 5).map(cell => cell.textContent)")

    root, may_walk, walk = tmp_path / "source", threading.Event(), FolderSource.walk
    for task_id in range(51):
        shutil.copytree(adapter_folders[0], root / str(task_id))
    (root / "1" / "adapter_config.json").write_text('{"peft_type": "IA3"}')
    monkeypatch.setattr(FolderSource, "walk", lambda *arguments: may_walk.wait(30) and walk(*arguments))
    with serving(long_model, adapter_source=root, adapter_source_refresh=0) as server:
        page.browser.get(server.http_url)
        page.wait_for("#state", "Waiting for the list of adapters")
        may_walk.set()
        page.wait_for("#state", "Live")
        assert rows()[0] == ["0", "source", "–", "–"]  # noqa: RUF001

        page.find("#next").click()  # The first three stay ticked, and one of them cannot be served.
        wait_until(lambda: len(rows()) == 1)
        assert not any(each.digest for each in server.engine.list_adapters())
        assert [*page.compare()] == ["Base model", "0", "1", "2"]
        assert "cannot be served" in page.each("article footer.error")[0]

        size = format_bytes(server.engine.pin_adapter(50, "host").size_bytes)
        wait_until(lambda: rows() == [["50", "host, pinnedsource", "8", size]])
        root.rename(tmp_path / "unmounted")
        server.engine.get_adapter(50)
        page.wait_for("#adapters .warning", "warning")
        assert "as it was last fetched" in page.each("#adapters .warning", "each.title")[0]
        page.find("#previous").click()
        page.wait_for("#listing-warnings", "This list may lack some adapters")


def test_a_host_eviction_stays_in_sight(page, long_model, adapter_folders, client):
    size_bytes = client.upload_adapter(adapter_folders[0]).size_bytes
    with serving(long_model, device_cache=3 * size_bytes // 2, host_cache=2 * size_bytes) as small:
        for task_id, name in enumerate(("pirate", "butler", "json")):
            small.engine.upload_adapter(adapter_folders[task_id], lora_task_id=task_id, name=name)
        for index in range(44):
            small.engine.generate([1], lora_task_id=1 + index % 2, sampling=Sampling(max_tokens=1))
        page.browser.get(small.http_url)
        page.wait_for("#evictions", "pirate left the host tierthe upload of adapter 'json'")
        assert page.each("#evictions bdi")[:2] == ["pirate", "butler"]


def test_it_keeps_a_selection_fits_a_phone_and_notices_a_frozen_server(page, server, client, adapter_folders):
    client.upload_adapter(adapter_folders[0], lora_task_id=123456, name="n" * 200)
    phone = {"width": 375, "height": 700, "deviceScaleFactor": 1, "mobile": False}
    page.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    page.browser.get(server.http_url)
    page.wait_for("#adapters", "123456")
    assert max(page.each("#adapters td", "each.getBoundingClientRect().right")) <= 375
    page.browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})

    page.each("#adapters td:nth-child(2)", "getSelection().selectAllChildren(each)")
    client.upload_adapter(adapter_folders[1], name="later")
    page.wait_for("#adapters", "later")
    assert page.browser.execute_script("return getSelection().toString()") == "123456"

    page.browser.execute_cdp_cmd("Fetch.enable", {})  # From now on the browser holds every request back.
    try:
        wait_until(lambda: "No answer" in page.each("#state")[0], seconds=15)
    finally:
        page.browser.execute_cdp_cmd("Fetch.disable", {})
    page.wait_for("#state", "Live")


def test_it_has_two_themes_and_a_policy_against_markup(page, server):
    page.browser.get(server.http_url)
    for scheme, is_bright in (("dark", False), ("light", True)):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        page.browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        (red,) = page.each("body", r"getComputedStyle(each).backgroundColor.match(/\d+/)[0]")
        assert (int(red) > 128) == is_bright
    with pytest.raises(JavascriptException, match="TrustedHTML"):
        page.browser.execute_script("document.body.innerHTML = '<b>markup</b>'")


def test_a_form_on_another_site_deletes_nothing(page, server, client, adapter_folders):
    client.upload_adapter(adapter_folders[0], name="a=b")
    page.browser.get(
        f'data:text/html,<form method=post enctype=text/plain action="{server.http_url}/v1/unload_lora_adapter">'
        """<input name='{"lora_name": "a' value='b"}'><button>Go</button></form>"""
    )
    page.find("button").click()
    page.wait_for("body", "a page of another site")
    assert [adapter.name for adapter in client.list_adapters()] == ["a=b"]
