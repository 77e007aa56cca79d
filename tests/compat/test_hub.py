"""Downloads, from `file:` addresses."""

import hashlib

import pytest
import torch

from refflow.compat.supplied import hub


@pytest.fixture
def published(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "home"))
    torch.save({"weight": torch.arange(3)}, path := tmp_path / "net.pth")
    return path.rename(tmp_path / f"net-{hashlib.sha256(path.read_bytes()).hexdigest()[:8]}.pth")


def test_a_checkpoint_is_fetched_once_into_pytorchs_cache(published):
    fetched = hub.load_state_dict_from_url(published.as_uri(), check_hash=True)
    published.unlink()
    for state in fetched, torch.hub.load_state_dict_from_url(published.as_uri()):
        assert state["weight"].tolist() == [0, 1, 2]


def test_a_wrong_hash_leaves_no_file(published, tmp_path):
    published.write_bytes(b"something else")
    with pytest.raises(RuntimeError, match="hash"):
        hub.load_state_dict_from_url(published.as_uri(), check_hash=True)
    assert not list((tmp_path / "home/hub/checkpoints").iterdir())
