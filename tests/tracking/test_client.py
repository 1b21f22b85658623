import pytest
import wandb

from pomona.tracking.client import WandbConfig, read_wandb_setting


@pytest.mark.parametrize("sources", ["user", "user wandb", "user .wandb", "user wandb environment"])
def test_settings_resolve_as_in_wandb(tmp_path, monkeypatch, sources):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path / "user"))
    monkeypatch.delenv("WANDB_BASE_URL")
    for port, source in enumerate(sources.split(), 1):  # the last source takes precedence
        url = f"http://127.0.0.1:{port}"
        if source == "environment":
            monkeypatch.setenv("WANDB_BASE_URL", url)
        else:
            (tmp_path / source).mkdir()
            (tmp_path / source / "settings").write_text(f"[default]\nbase_url = {url}\n")
    settings = wandb.Settings(settings_system=str(tmp_path / "user" / "settings"))
    settings.update_from_system_settings()
    settings.update_from_env_vars({"WANDB_BASE_URL": url} if "environment" in sources else {})
    assert read_wandb_setting("base_url") == settings.base_url == url
    assert WandbConfig().get_destination(offline=False) == f"{url} /pomona"


def test_destination_follows_the_mode_in_the_settings_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("WANDB_BASE_URL")
    monkeypatch.delenv("WANDB_MODE")
    assert WandbConfig(entity="team").get_destination() == "online team/pomona"
    (tmp_path / "settings").write_text("[default]\nmode = offline\n")
    assert WandbConfig(entity="team").get_destination() == "offline team/pomona"
