"""How two sets of settings are told apart."""

from mnmt.support.settings import Settings, changes, differences


class Example(Settings):
    rate: float
    added_since: int = 3
    threads: int = 1


def test_a_key_on_either_side_alone_is_a_difference():
    old = {"same": 1, "model": {"width": 8, "dropped": True}}
    new = {"same": 1, "model": {"width": 16, "added": 0}}
    assert differences(old, new) == ["model.width: 8 → 16", "model.dropped: True → None", "model.added: None → 0"]


def test_a_key_added_since_has_its_default_and_a_free_key_may_change():
    stored = {"rate": 1, "threads": 4}
    assert changes(stored, Example(rate=1.0), "run.json", free={"threads"}) == []
    changed = Example(rate=1.0, added_since=5, threads=4)
    assert changes(stored, changed, "run.json", path="stage") == ["stage.added_since: 3 → 5"]
