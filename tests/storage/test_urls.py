"""Telling a URL from a path, wherever a user gives one."""

import pytest

import outlast
from outlast import train
from outlast.cli import main
from outlast.errors import UsageError
from outlast.platforms.launch_builder import build_launch

MISTYPED = ["s3:/b/x", "s3:b", "s3//b", "S3://b", "s3:///b", "s3://", "gcs:/b", "hdfs:/b", "x://b"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "train.py").touch()
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("location", MISTYPED)
def test_a_mistyped_url_never_becomes_a_folder(project, location, capfd):
    before = sorted(project.iterdir())
    for flag in ("--run-dir", "--checkpoint-dir", "--log-dir"):
        with pytest.raises(UsageError, match=rf"^{flag}: {location}[: ].* put \./ in front"):
            build_launch([flag, location, "train.py"])
    for command in ("status", "stop", "timeline -o a.html", "verify"):
        assert main.main([*command.split(), location]) == 2
        assert "a URL must begin with" in capfd.readouterr().err
    with pytest.raises(UsageError, match="a URL must begin with"):
        outlast.load(location)
    assert sorted(project.iterdir()) == before


def test_a_trainer_refuses_a_url_that_pathlib_has_mangled(notebook):
    config = train.RunConfig("run", type(notebook.folder)("s3://bucket"))
    with pytest.raises(UsageError, match="a URL must begin with"):
        train.DataParallelTrainer(lambda: None, run_config=config).fit()
    assert not list(notebook.folder.glob("s3*"))


@pytest.mark.parametrize("location", ["./s3:/b", "runs/10:30/a", "lr:0.1", "s3/b", "~/run"])
def test_a_path_with_a_colon_or_a_tilde_is_a_path(monkeypatch, location):
    monkeypatch.setenv("HOME", "/home/me")
    asked = build_launch([f"--run-dir={location}", "train.py"])
    assert asked.rendezvous.run_dir == location.replace("~", "/home/me")
