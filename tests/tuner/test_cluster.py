import contextlib
import json
import subprocess
import sys

import pytest
from tuning_helpers import (
    assert_multiplies,
    environment,
    is_gone,
    product,
    trials_in,
    wait_until,
    workers_under,
)

import tuner
from schedules import Machine
from tuner.building.cache import GENERATOR
from tuner.workers.messages import Hardware, Reply

distributed = pytest.importorskip("distributed")
LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


@pytest.fixture
def cluster(tmp_path):
    with contextlib.ExitStack() as stack:

        def start(role, *args):
            command = [sys.executable, "-m", f"distributed.cli.dask_{role}", *LOOPBACK, *args]
            process = stack.enter_context(
                subprocess.Popen(
                    command, env=environment(), cwd=tmp_path, stderr=subprocess.DEVNULL
                )
            )
            stack.callback(process.kill)
            return process

        file = tmp_path / "scheduler.json"
        scheduler = start("scheduler", "--port", "0", "--scheduler-file", file)
        wait_until(lambda: file.exists() and file.read_text().rstrip().endswith("}"))
        address = json.loads(file.read_text())["address"]
        workers = [
            start("worker", address, "--nthreads", "1", *each) for each in (["--no-nanny"], [])
        ]
        with distributed.Client(address, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
        yield address, workers, scheduler


def test_a_nannys_limit_is_not_the_kernels_and_a_lost_scheduler_is_named(cluster, tmp_path):
    (address, (plain, _), scheduler), log = cluster, tmp_path / "log"
    plain.terminate()
    with distributed.Client(address, set_as_default=False) as client:
        wait_until(lambda: len(client.nthreads()) == 1)

    def kill(outcome):
        if outcome.trials:
            scheduler.kill()

    with pytest.raises(tuner.TuningError, match="was lost"):
        tuner.tune(*product(), trials=50, log=log, cluster=address, progress=kill)
    assert trials_in(log)[0].target == Machine.of("llvm").target


def test_a_lost_worker_loses_only_its_candidate(cluster, tmp_path):
    (address, (victim, survivor), _), orphans = cluster, []

    def kill_one(outcome):
        if outcome.trials >= 3 and not orphans:
            orphans.extend(workers_under(victim.pid))
            victim.kill()

    log = tmp_path / "log"
    kernel = tuner.tune(*product(), trials=10, log=log, cluster=address, progress=kill_one)
    assert_multiplies(kernel)
    failures = [trial.failure.kind for trial in trials_in(log) if trial.failure]
    assert len(trials_in(log)) == 10 and failures == ["lost"]
    assert tuner.compile(*product(), log=log).origins == kernel.origins
    wait_until(
        lambda: orphans and all(map(is_gone, orphans)) and not workers_under(survivor.pid), 20
    )


def test_only_workers_with_the_same_hardware_and_release_are_used():
    from tuner.workers.cluster import _commonest

    def reply(device, generator=GENERATOR):
        return Reply(hardware=Hardware({"kind": "llvm"}, device, generator))

    outdated = [reply("c", "old")] * 3
    assert _commonest([reply("a"), reply("b"), None, reply("a"), *outdated]).device == "a"
    with pytest.raises(tuner.TuningError, match="another release"):
        _commonest(outdated)
