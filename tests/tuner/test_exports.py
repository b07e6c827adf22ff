import csv

import pytest
from msgspec.structs import replace
from tuning_helpers import product, run_python, trials_in

import tuner
from tuner.log import logfile


def test_merging_drops_repeats(tuned, log_copy, tmp_path):
    logfile.append(log_copy, extra := replace(trials_in(log_copy)[0], times=[1.0]))
    tuner.export([tuned[1], log_copy], tmp_path / "merged")
    assert tuner.read_log(tmp_path / "merged") == [*tuner.read_log(tuned[1]), extra]


def test_the_best_records_compile_to_the_same_kernel(tuned, tmp_path):
    tuner.export(tuned[1], tmp_path / "best", "best")
    assert len(tuner.read_log(tmp_path / "best")) == 3
    assert tuner.compile(*product(), log=tmp_path / "best").source() == tuned[0].source()


def test_csv_keeps_names_as_text(log_copy, tmp_path):
    logfile.append(log_copy, replace(tuner.read_log(log_copy)[0], name='=SUM(1,"2")\n'))
    tuner.export(log_copy, tmp_path / "log.csv", "csv")
    with open(tmp_path / "log.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [float(row["seconds"]) for row in rows[:-1]] == [t.seconds for t in trials_in(log_copy)]
    assert {row["name"] for row in rows} == {'\'=SUM(1,"2")\n'}


def test_code(tuned, tmp_path):
    tuner.export(tuned[1], tmp_path / "source", "source")
    assert [file.read_text() for file in (tmp_path / "source").iterdir()] == [tuned[0].source()]
    tuner.export(tuned[1], tmp_path / "script", "tvmscript")
    (file,) = (tmp_path / "script").iterdir()
    assert "def main(" in file.read_text()


REPLAY = """
import numpy as np, tvm
from tvm.s_tir import meta_schedule as ms

database = ms.database.JSONDatabase(work_dir=folder)
assert len(database) == 2
for record in database.get_all_tuning_records():
    schedule = database.query_schedule(record.workload.mod, record.target, "main")
    shapes = [tuple(map(int, buffer.ty.shape)) for buffer in schedule.mod["main"].params]
    arrays = [tvm.runtime.tensor(np.random.default_rng(0).random(s, "float32")) for s in shapes]
    tvm.compile(schedule.mod, record.target)["main"](*arrays)
    a, b, *rest = (array.numpy() for array in arrays)
    rights = [a @ b] if len(rest) == 1 else [a @ b, rest[0] @ b.T, a.T @ rest[0]]
    for result, right in zip(rest[-len(rights):], rights):
        np.testing.assert_allclose(result, right, rtol=1e-4)
assert not {"tuner", "schedules", "adjoint"} & sys.modules.keys()
"""


def test_stock_tvm_replays_the_database(log_copy, tmp_path):
    tuner.tune(*tuner.training_step(*product(256, 192, 160)), trials=1, log=log_copy)
    tuner.export(log_copy, tmp_path / "db", "metaschedule")
    run_python(f"folder = {str(tmp_path / 'db')!r}{REPLAY}")


def test_devices_are_never_mixed(log_copy, tmp_path):
    logfile.append(log_copy, replace(tuner.read_log(log_copy)[-1], device="other"))
    assert [summary.trials for summary in tuner.summarize(log_copy)] == [8, 0]
    with pytest.raises(ValueError, match="cannot tell devices apart"):
        tuner.export(log_copy, tmp_path / "db", "metaschedule")
    tuner.export(log_copy, tmp_path / "other", device="other")
    assert len(tuner.read_log(tmp_path / "other")) == 2


def test_nothing_is_overwritten_unasked(tuned, log_copy):
    before = log_copy.read_bytes()
    with pytest.raises(FileExistsError):
        tuner.export(tuned[1], log_copy, "csv")
    with pytest.raises(ValueError, match="one of the logs"):
        tuner.export(log_copy, log_copy, "best", overwrite=True)
    assert log_copy.read_bytes() == before
