from lora_cache.catalog import departures


def test_the_oldest_departure_is_forgotten_first(monkeypatch):
    monkeypatch.setattr(departures, "REMEMBERED_DEPARTURES", 2)
    record = departures.Departures()
    for task_id in (1, 2, 1, 3):
        record.record(task_id, "", now=0, how="deleted")
    assert ["was deleted" in str(record.not_found(task_id, now=1)) for task_id in (1, 2, 3)] == [True, False, True]
