import os

import refflow
from refflow.serialization import drafts
from refflow.serialization.destination import writing


def abandon(folder):
    with drafts.new_draft(str(folder), "a.pt") as file:
        return file.name


def test_the_draft_of_a_live_save_stays(tmp_path):
    with writing(tmp_path / "a.pt") as slow:
        slow.write(b"slow")
        refflow.save(1, tmp_path / "a.pt")
        assert len(os.listdir(tmp_path)) == 2
    assert (tmp_path / "a.pt").read_bytes() == b"slow"


def test_only_drafts_are_removed(tmp_path):
    others = [".a.pt.tmp", ".a.pt.backup.tmp", ".notes.0123456789ab.tmp", "a.pt.0123456789ab.tmp"]
    for name in [*others, ".a.pt.0123456789ab.tmp"]:  # as 0.1.0 named its drafts
        (tmp_path / name).touch()
    abandon(tmp_path)
    refflow.save(1, tmp_path / "a.pt")
    assert sorted(os.listdir(tmp_path)) == sorted([*others, "a.pt"])


def test_the_draft_of_another_host_stays_until_it_is_old(tmp_path, monkeypatch):
    draft = abandon(tmp_path)
    monkeypatch.setattr(drafts, "_host", lambda: "0" * 8)
    refflow.save(1, tmp_path / "a.pt")
    os.utime(draft, (0, 0))
    refflow.save(1, tmp_path / "a.pt")
    assert os.listdir(tmp_path) == ["a.pt"]


def test_a_draft_that_is_removed_before_it_is_locked_is_made_again(tmp_path, monkeypatch):
    lock = drafts.fcntl.flock

    def interrupted(file, how):
        monkeypatch.undo()
        drafts.remove_abandoned(str(tmp_path), "b.pt")
        lock(file, how)

    monkeypatch.setattr(drafts.fcntl, "flock", interrupted)
    refflow.save(1, tmp_path / "a.pt")
    assert refflow.load(tmp_path / "a.pt") == 1


def test_a_large_folder_is_searched_only_now_and_then(tmp_path):
    for number in range(600):
        (tmp_path / str(number)).touch()
    drafts.remove_abandoned(str(tmp_path), "a.pt")
    draft, stayed = abandon(tmp_path), []
    for _ in range(3):
        drafts.remove_abandoned(str(tmp_path), "a.pt")
        stayed.append(os.path.exists(draft))
    assert stayed == [True, True, False]
