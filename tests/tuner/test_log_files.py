import base64
import codecs
import re
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import tvm
from msgspec.structs import replace
from tuning_helpers import assert_multiplies, product, run_python, trials_in
from tvm import topi

import tuner
from tuner.log import logfile, program_text
from tuner.log.history import History
from tuner.log.records import Failure, Measured, StepRecord

pytestmark = pytest.mark.filterwarnings("error::tuner.LogWarning")


def rewrite(path, change):
    records = [change(r) if isinstance(r, Measured) else r for r in tuner.read_log(path)]
    path.write_bytes(b"".join(logfile.encode(record) for record in records if record))


def test_a_log_saved_by_an_editor_reads_the_same(log_copy):
    records = tuner.read_log(log_copy)
    text = log_copy.read_bytes().replace(b"\n", b"\r\n\r\n").rstrip()
    log_copy.write_bytes(codecs.BOM_UTF8 + text)
    logfile.append(log_copy, records[1])
    assert tuner.read_log(log_copy) == [*records, records[1]]


@pytest.mark.parametrize("kept", [1, 5, 200, -2])
def test_a_torn_last_line_does_no_harm(log_copy, kept):
    records, whole = tuner.read_log(log_copy), log_copy.read_bytes()
    log_copy.write_bytes(whole + logfile.encode(records[0])[:kept])
    assert tuner.read_log(log_copy) == records
    logfile.append(log_copy, records[1])
    assert log_copy.read_bytes() == whole + logfile.encode(records[1])


@pytest.mark.parametrize(
    "line", [b'{"te_adjoint":"kernel","format":1}', b"\xff\x00", b"[" * 10**5], ids=range(3)
)
def test_a_damaged_line_is_named_and_skipped(log_copy, line):
    records, lines = tuner.read_log(log_copy), log_copy.read_bytes().splitlines(keepends=True)
    log_copy.write_bytes(b"".join([*lines[:2], line, b"\n", *lines[2:]]))
    with pytest.warns(tuner.LogWarning, match=re.escape(f"{log_copy}:3: skipped a damaged line")):
        assert tuner.read_log(log_copy) == records


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"name,time\nx,3\n", ":1: not a te-adjoint tuning log"),
        (b"no newline", ":1: not a te-adjoint tuning log"),
        (b'\n{"input": 1}\n', ":2: not a te-adjoint tuning log"),
        (b'{"te_adjoint":"future","format":2}\n', ":1: log format 2 is newer"),
    ],
)
def test_other_files_are_refused_and_left_alone(tmp_path, content, message):
    path = tmp_path / "notes"
    path.write_bytes(content)
    for function in (tuner.tune, tuner.compile):
        with pytest.raises(tuner.LogError, match=re.escape(f"{path}{message}")):
            function(*product(), log=path)
    assert path.read_bytes() == content


def test_a_full_disk_keeps_every_finished_record(log_copy):
    before = tuner.read_log(log_copy)
    room = log_copy.stat().st_size + int(2.5 * len(logfile.encode(before[1])))
    error = run_python(
        "import pathlib, resource; from tuner.log import logfile\n"
        f"path = pathlib.Path({str(log_copy)!r}); record = logfile.read_log(path)[1]\n"
        f"resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room}))\n"
        "try:\n"
        "    while True: logfile.append(path, record)\n"
        "except OSError as error: print(error)"
    )
    assert "cannot append to the log" in error and str(log_copy) in error
    assert tuner.read_log(log_copy) == before + 2 * [before[1]]


def test_writers_share_a_log(log_copy):
    before = tuner.read_log(log_copy)
    records = [replace(before[1], summary=str(n) * 9000) for n in range(100)]
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda record: logfile.append(log_copy, record), records))
    added = tuner.read_log(log_copy)[len(before) :]
    assert sorted(r.summary for r in added) == sorted(r.summary for r in records)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"device": "another CPU"}, r"another device \(another CPU\)"),
        ({"target": {"kind": "cuda", "arch": "sm_90"}}, "another target .*cuda"),
    ],
)
def test_records_of_other_hardware_are_not_applied(log_copy, change, reason):
    rewrite(log_copy, lambda record: replace(record, **change))
    with pytest.warns(tuner.LogWarning, match=reason):
        kernel = tuner.compile(*product(), log=log_copy)
    assert kernel.source() == tuner.compile(*product()).source()


def test_another_device_is_used_when_named(tuned, log_copy):
    rewrite(log_copy, lambda record: replace(record, device="far away"))
    assert tuner.compile(*product(), log=log_copy, device="far away").origins == tuned[0].origins


def test_records_of_another_workload_are_not_applied(log_copy):
    with pytest.warns(tuner.LogWarning, match="no record of it"):
        inputs, (y,) = product()
        kernel = tuner.compile(inputs, [topi.tanh(y)], log=log_copy)
    assert all(origin.fallback for origin in kernel.origins)


def test_a_missing_log_is_reported(tmp_path):
    with pytest.warns(tuner.LogWarning, match="does not exist"):
        tuner.compile(*product(), log=tmp_path / "typo.jsonl")


def test_a_stale_config_falls_back(log_copy):
    def make_stale(record):
        if isinstance(record, StepRecord):
            return replace(record, configs={key: {"gone": 1} for key in record.configs})

    rewrite(log_copy, make_stale)
    with pytest.warns(tuner.LogWarning, match="stale"):
        assert_multiplies(tuner.compile(*product(), log=log_copy))


def test_an_unfinished_run_gives_its_best_trial_unless_that_was_ever_wrong(log_copy):
    rewrite(log_copy, lambda record: None if isinstance(record, StepRecord) else record)
    best, second, *_ = sorted(trials_in(log_copy), key=lambda trial: trial.seconds)
    assert tuner.compile(*product(), log=log_copy).origins[0].config == best.config
    logfile.append(log_copy, replace(best, times=[], failure=Failure("wrong", "")))
    assert tuner.compile(*product(), log=log_copy).origins[0].config == second.config


def test_runs_are_compared_by_speedup_not_by_how_busy_the_machine_was(log_copy):
    step = tuner.read_log(log_copy)[-1]
    quiet, busy = (
        replace(step, times=[1.0], default_times=[1.1]),
        replace(step, times=[2.0], default_times=[4.0]),
    )
    assert History([quiet, busy], step.target, step.device).best_step(step.program, None) is busy


@pytest.mark.parametrize(
    ("convert", "cause"),
    [
        (lambda text: text.encode("utf-16"), "is in UTF-16"),
        (lambda text: text.encode("utf-16-be"), "is in UTF-16"),
        (lambda text: text.replace("\n", "\r").encode(), "ends its lines with CR"),
    ],
)
def test_a_log_in_another_kind_of_text_is_named_and_left_alone(log_copy, convert, cause):
    log_copy.write_bytes(content := convert(log_copy.read_text()))
    with pytest.raises(tuner.LogError, match=cause):
        tuner.tune(*product(), trials=1, log=log_copy)
    assert log_copy.read_bytes() == content


@pytest.mark.parametrize("text", ["[]", "[[], []]", "{}", "3", tvm.ir.save_json([[1], [2]])])
def test_a_graph_that_is_other_json_is_a_log_error(text):
    with pytest.raises(tuner.LogError, match="the graph of a program record"):
        program_text.restore(base64.b64encode(zlib.compress(text.encode())).decode())
