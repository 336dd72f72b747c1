from lora_cache.catalog import departures
from lora_cache.owners import adapter_key


def test_the_oldest_departure_is_forgotten_first(monkeypatch):
    monkeypatch.setattr(departures, "REMEMBERED_DEPARTURES", 2)
    record = departures.Departures()
    for task_id in (1, 2, 1, 3):
        record.record(task_id, "", now=0, how="deleted")
    assert ["was deleted" in str(record.not_found(task_id, now=1)) for task_id in (1, 2, 3)] == [True, False, True]


def test_one_tenants_deletes_do_not_make_the_server_forget_anothers_loss(monkeypatch):
    monkeypatch.setattr(departures, "REMEMBERED_DEPARTURES", 2)
    record = departures.Departures()
    record.record(adapter_key("acme", 7), "", now=0, how="evicted", why="an upload needed the room")
    for task_id in range(5):
        record.record(adapter_key("beta", task_id), "", now=0, how="deleted")
    assert record.lost_id(adapter_key("acme", 7)) == adapter_key("acme", 7)
