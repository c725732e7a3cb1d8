"""The service as its user meets it. The tests share one cluster, and the last ones end it."""

import json
import stat
import subprocess
import sys
import urllib.error
from dataclasses import replace
from pathlib import Path

import pytest

from rayscreen.cli.main import main
from rayscreen.search.engines.ray_tune.service_record import ServiceRecord, find_service
from rayscreen.search.engines.ray_tune.session import check_loopback, listeners
from tests.cli.commands import Run, contents, wave, write
from tests.search.ray_tune.tools import fetch, survivors, wait_for

SPACE = "C: {low: 0.1, high: 100, log: true}\ngamma: {low: 0.1, high: 3, log: true}\n"
ODD_FILE = "it's $(touch pwned) ; é.csv"
SHORT = ["--space", "space.yaml", "--sampler", "random", "--trials", "6"]
ENDLESS = ["--space", "space.yaml", "--sampler", "ga", "--trials", "100000"]
SEARCH_CV = """
import os, sys
sys.path.append("modules")
from mine import process_id
from rayscreen import SVR, SearchCV
from rayscreen.cli.main import main
from rayscreen import ray_session

with ray_session():
    search = SearchCV(SVR(), {"C": [1, 2]}, engine="ray", scoring=process_id, cv=2)
    assert search.fit([[0], [1], [2], [3]], [0, 1, 2, 3]).best_score_ != os.getpid()
    assert main(["down"]) == 1
"""


@pytest.fixture(scope="module", autouse=True)
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("service")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAYSCREEN_HOME", str(folder / "home"))
        patch.setenv("http_proxy", "http://127.0.0.1:9")  # which must never be given the token
        patch.chdir(folder)
        Path("space.yaml").write_text(SPACE)
        write(wave())
        yield folder / "home"
        main(["down", "--force"])


@pytest.fixture(scope="module")
def service():
    assert main(["up", "--workers", "2"]) == 0
    return find_service()


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        result, (out, err) = main(arguments), capsys.readouterr()
        assert result == status, err
        return err if status else out

    return run


@pytest.fixture
def until(run):
    def until(name, condition, *where):
        def look():
            listed = json.loads(run("status", "--json", *where))
            (found,) = (each for each in listed if each["name"] == name)
            assert condition(found) or found["state"] != "failed", found["reason"]
            return condition(found) and found

        return wait_for(look)

    return until


def is_over(search):
    return search["state"] not in ("waiting", "running")


@pytest.mark.parametrize("record", ["{", "[]", '{"pid": 1}', "stale"])
def test_a_stale_or_damaged_record_does_no_harm(run, home, record):
    home.mkdir(exist_ok=True)
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as bystander:
        ServiceRecord(bystander.pid, "mark", "127.0.0.1:9", "127.0.0.1:9", "", 1, "", "").save()
        if record != "stale":
            (home / "service.json").write_text(record)
        assert find_service() is None
        assert run("status", "--json") == "[]\n"
        assert "rayscreen up" in run("tune", "data.csv", "--detach", status=1)
        assert "not up" in run("down")
        bystander.communicate(b"\n")
    assert bystander.returncode == 0


def test_it_is_private(service, home, run):
    keeper = service.keeper()
    addresses = listeners([keeper, *keeper.children(recursive=True)])
    assert len(addresses) > 3
    check_loopback(addresses)
    with pytest.raises(urllib.error.HTTPError, match="401"):
        fetch(f"http://{service.dashboard}/api/jobs/")
    assert stat.S_IMODE((home / "service.json").stat().st_mode) == 0o600
    again = run("up")
    assert "already" in again
    assert service.dashboard in again
    assert service.token not in again
    assert find_service() == service


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["data.csv", "--target", "nothing"], "nothing"),
        (["absent.csv"], "absent.csv"),
        (["data.csv", "--space", "absent.yaml"], "absent.yaml"),
        (["data.csv", "--out", "somewhere"], "fetch"),
        (["data.csv", "--resume"], "--name"),
        (["--resume", "--name", "unknown"], "no search 'unknown'"),
        *((["data.csv", f"--name={name}"], "cannot name") for name in ("../up", "a b", "*", "-x")),
    ],
)
def test_a_refusal_comes_before_anything_is_sent(service, run, arguments, cause):
    assert cause in run("tune", *arguments, "--detach", status=1)
    assert run("status", "--json") == "[]\n"


def test_a_short_search_finishes_beside_a_long_one(service, run, until, home):
    run("tune", "data.csv", *ENDLESS, "--detach", "--name", "long")
    write(wave(), ODD_FILE)
    until("long", lambda search: search["trials"] and search["workers"] == service.workers)
    assert "already" in run("tune", "data.csv", "--detach", "--name", "long", status=1)
    run("tune", ODD_FILE, *SHORT, "--detach", "--name", "short")
    Path(ODD_FILE).unlink()
    short = until("short", is_over)
    assert (short["state"], short["trials"]) == ("finished", 6), short["reason"]
    until("long", lambda search: search["workers"] == service.workers)
    assert [line.split()[:2] for line in run("status").splitlines()[1:]] in (
        [["long", state], ["short", "finished"]] for state in ("running", "waiting")
    )

    run("fetch", "short", "--out", "short")
    run("tune", "data.csv", *SHORT, "--engine", "local", "--out", "local")
    fetched, local = Run(Path("short")), Run(Path("local"))
    assert fetched.summary["best_params"] == local.summary["best_params"]
    assert short["best_score"] == pytest.approx(local.summary["cv_score"], rel=1e-2)
    assert stat.S_IMODE((home / "searches").stat().st_mode) == 0o700
    assert not list(home.parent.rglob("pwned"))

    before = contents("local")
    assert "holds an earlier run" in run("fetch", "long", "--out", "local", status=1)
    assert contents("local") == before


def test_a_running_or_killed_search_has_a_model(service, run, until):
    run("fetch", "long", "--out", "long")
    long = Run(Path("long"))
    early = len(long.trials)
    assert long.summary["cv_score"] == pytest.approx(long.trials.score.min())
    assert long.info["options"]["data"] == str(Path("data.csv").absolute())

    until("long", lambda search: search["trials"] > early)
    for process in service.keeper().children(recursive=True):
        if process in survivors([process]) and process.cmdline()[-1].endswith("service.detached"):
            process.kill()
    assert "killed" in until("long", is_over)["reason"]
    run("fetch", "long", "--out", "long")
    assert sum(long.summary["trials"].values()) == len(long.trials) > early
    assert long.model.predict(wave(seed=1)) == pytest.approx(wave(seed=1).y, abs=10)


def test_programs_use_it_with_their_own_modules(service):
    Path("modules").mkdir()
    Path("modules/mine.py").write_text("import os\ndef process_id(*_): return os.getpid()\n")
    done = subprocess.run([sys.executable, "-c", SEARCH_CV], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Using the service" in done.stdout
    assert "in use by process" in done.stderr


def test_a_cluster_is_used_through_its_dashboard_alone(service, run, until, monkeypatch, home):
    where = ("--address", f"http://{service.dashboard}")
    monkeypatch.setenv("RAYSCREEN_HOME", str(home.parent / "another machine"))
    monkeypatch.setenv("RAY_AUTH_TOKEN", "wrong")
    assert "token" in run("status", *where, status=1)
    monkeypatch.setenv("RAY_AUTH_TOKEN", service.token)
    wave().to_parquet("far.parquet")
    run("tune", "far.parquet", *ENDLESS, "--detach", *where)
    Path("far.parquet").unlink()
    until("far", lambda search: search["trials"], *where)
    assert "stopped" in run("stop", "far", *where)
    run("fetch", "far", "--out", "far", *where)
    assert len(Run(Path("far")).trials) == until("far", is_over, *where)["trials"]
    assert not (home / "searches" / "far").exists()


def test_an_outdated_service_takes_no_search(service, run):
    replace(service, installation="another").save()
    assert "renew" in run("tune", "data.csv", "--detach", status=1)
    service.save()


def test_searches_outlive_it(service, run, until):
    done = len(Run(Path("long")).trials)
    resume = ("tune", "--detach", "--resume", "--name", "long")
    assert "--seed was 0" in run(*resume, "--seed", "1", status=1)
    run(*resume)
    until("long", lambda search: search["trials"] > done)
    processes = [service.keeper(), *service.keeper().children(recursive=True)]
    assert "Stopped long" in run("down")
    assert survivors(processes) == []
    stopped = until("long", is_over)
    assert stopped["state"] == "stopped"
    run("fetch", "long", "--out", "long")
    before = Run(Path("long")).trials
    assert len(before) == stopped["trials"]

    run("up")
    run(*resume, "--trials", str(len(before) + 5))
    assert until("long", is_over)["state"] == "finished"
    run("fetch", "long", "--out", "long")
    after = Run(Path("long")).trials
    assert len(after) == len(before) + 5
    assert set(before.finished_at) < set(after.finished_at)
