"""What a default start of Ray does to the machine, seen from outside the user's process."""

import ipaddress
import json
import os
import re
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.error import HTTPError

import psutil
import pytest

from rayscreen import RayscreenError
from rayscreen.search.engines.ray_tune import session, settings
from rayscreen.search.engines.ray_tune.session import ray_session
from tests.search.ray_tune.tools import PATIENCE, fetch, survivors, wait_for


@contextmanager
def default_run(home, *arguments):
    """With none of Ray's variables, and a temp folder too long for its sockets."""
    temp = home.parent / ("long" * 30)
    temp.mkdir()
    variables = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    variables |= {"HOME": str(home), "TMPDIR": str(temp), "PYTHONPATH": os.pathsep.join(sys.path)}
    variables["PYTHONWARNINGS"] = "ignore:This process:DeprecationWarning"  # about its fork
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-u", Path(__file__).with_name("default_run.py"), *arguments]
    with subprocess.Popen(command, env=variables, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def read_banner(process):
    lines = (line for line in process.stdout if not line.startswith("Compiling"))
    line = next(lines, None) or process.stderr.read()
    found = re.fullmatch(r"Ray dashboard: (\S+) \(log in with the token in (\S+)\)\n", line)
    assert found, line
    return found[1], Path(found[2])


def is_loopback(host):
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def sockets(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            yield from process.net_connections()


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


def test_a_default_run_is_private_silent_and_leaves_nothing(home):
    with default_run(home, "search") as process:
        dashboard, token = read_banner(process)
        assert json.loads(process.stdout.readline()) == {"home": str(home), "done": 48, "cpus": 1}
        driver = psutil.Process(process.pid)
        children = driver.children(recursive=True)
        found = list(sockets([driver, *children]))
        assert sum(one.status == psutil.CONN_LISTEN for one in found) > 3
        assert all(is_loopback(end.ip) for one in found for end in (one.laddr, one.raddr) if end)

        with pytest.raises(HTTPError, match="401"):
            fetch(f"{dashboard}/api/jobs/")
        assert "default_run.py" in fetch(f"{dashboard}/api/jobs/", token.read_text())
        assert token.parent.stat().st_mode & 0o077 == 0

        # This file in its home is what keeps the dashboard from asking cloud metadata addresses.
        (server,) = [p for p in survivors(children) if "dashboard.py" in " ".join(p.cmdline())]
        private = Path(server.environ()["HOME"])
        assert (private / "ray_bootstrap_config.yaml").is_file()

        print(file=process.stdin, flush=True)
        after = json.loads(process.stdout.readline())
        assert after == {"changed": [], "running": False}
        assert not survivors(children)
        assert not private.exists()
        assert not token.exists()
        assert process.communicate("\n", PATIENCE) == ("", "")
    assert not list(home.glob("*ray*"))


def test_a_driver_that_is_killed_in_a_search_leaves_nothing(home):
    with default_run(home, "search") as process:
        _, token = read_banner(process)
        # Not through the link session_latest, which Ray replaces while it starts.
        wait_for(lambda: list(token.parent.glob("ray/session_2*/rayscreen-tune-*")))
        children = psutil.Process(process.pid).children(recursive=True)
        private = Path(children[0].environ()["HOME"])
        assert len(children) > 5
        assert private.exists()
    wait_for(lambda: not survivors(children))
    assert not private.exists()
    assert not token.exists()
    assert not list(home.parent.glob("long*/*"))


def test_a_head_that_was_started_early_and_never_used_leaves_nothing():
    variables, before = dict(os.environ), set(psutil.Process().children())
    with session.head_start("local", 1):
        (head,) = set(psutil.Process().children()) - before
        folder = Path(wait_for(lambda: "head.py" in str(head.cmdline()) and head.cmdline())[-2])
        assert folder.is_dir()
        children = wait_for(lambda: head.children(recursive=True))
    assert not survivors([head, *children])
    assert not folder.exists()
    assert variables == dict(os.environ)


def test_a_head_that_never_answers_is_given_up(monkeypatch):
    monkeypatch.setattr(session, "_START_SECONDS", 0)
    before = set(psutil.Process().children())
    with pytest.raises(RayscreenError, match="not ready after"), ray_session("local"):
        pass
    assert set(psutil.Process().children()) <= before


def test_the_users_own_token_is_used_and_kept(home, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home))
    for name in ("RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"):
        monkeypatch.delenv(name, raising=False)
    (token := home / ".ray" / "auth_token").parent.mkdir()
    token.write_text("a" * 64)
    with settings.ensured_token(tmp_path):
        assert settings.local_cluster_settings(tmp_path)["RAY_AUTH_TOKEN_PATH"] == str(token)
    assert token.read_text() == "a" * 64


def test_variables_are_put_back_when_the_first_to_set_them_leaves_first(monkeypatch):
    monkeypatch.delenv("TUNE_EXAMPLE", raising=False)
    first, second = (settings.environment({"TUNE_EXAMPLE": "1"}) for _ in range(2))
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert os.environ["TUNE_EXAMPLE"] == "1"
    assert "TUNE_EXAMPLE" not in os.environ


def test_a_listener_is_found_and_only_loopback_passes():
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert server.getsockname() in session.listeners([psutil.Process()])
    session.check_loopback({("127.0.0.1", 1), ("::1", 1), ("::ffff:127.0.0.1", 1)})
    for host in ("0.0.0.0", "::", "192.0.2.1", "::ffff:192.0.2.1"):
        with pytest.raises(RayscreenError, match=f"stopped, as it listened on {host} "):
            session.check_loopback({("127.0.0.1", 1), (host, 2)})


@pytest.mark.parametrize("address", ["127.0.0.1", "ray://127.0.0.1:1", "http://127.0.0.1:1", ":1"])
def test_an_address_of_the_wrong_kind_is_refused(address):
    with pytest.raises(RayscreenError, match="HOST:PORT"), ray_session(address):
        pass


def test_an_address_where_nothing_listens_is_refused():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(RayscreenError, match="no Ray cluster answers"), ray_session(address):
            pass
