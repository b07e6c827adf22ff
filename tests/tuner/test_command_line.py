import json

import pytest
from tuning_helpers import run_python, trials_in

from tuner.cli.commands import main

OPERATORS = """
from tvm import te
import adjoint

def scale(x, ids):
    return te.compute((ids.shape[0],), lambda i: te.sqrt(x[ids[i]]), name="[bold]y")

def broken(x):
    return x.nonsense

def number(x):
    return 3
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "ops.py").write_text(OPERATORS)


@pytest.fixture
def run(capsys):
    def command(line):
        assert main(line.split()) == 0
        return capsys.readouterr()

    return command


def test_help_imports_nothing_heavy():
    text = run_python(
        "from tuner.cli.commands import main; main(['--help']); main(['tune', '--help'])\n"
        "assert not {'tvm', 'numpy', 'rich', 'msgspec'} & sys.modules.keys()",
        prelude="import sys\n",
    )
    assert all(name in text for name in ["tune", "grad", "check", "bench", "show", "export"])


def test_tune_bench_show_and_export(run, tmp_path):
    operator = "ops.py:scale -s 90 -s n:int64 --size n=500"
    out, err = run(f"tune {operator} --trials 3 --workers 1")
    assert "[bold]y" in out and "whole program" in out and out.endswith("log: logs/scale.jsonl\n")
    assert "3 trials" in err and len(trials_in("logs/scale.jsonl")) == 3
    result = json.loads(run(f"tune {operator} --trials 0 --json").out)
    assert result["tuned_seconds"] == result["summary"]["tuned_seconds"] > 0
    times = json.loads(run(f"bench {operator} --log logs/scale.jsonl --seconds 0.05 --json").out)
    assert times.keys() == {"default", "tuned"} and times["tuned"]["seconds"] > 0
    assert json.loads(run("show logs/scale.jsonl --json --plot best.png").out) == [
        result["summary"]
    ]
    assert (tmp_path / "best.png").read_bytes().startswith(b"\x89PNG")
    run("export logs/scale.jsonl -f csv -o scale.csv")
    assert len((tmp_path / "scale.csv").read_text().splitlines()) == 5


def test_grad(run):
    assert "dist[i, j] = sum(" in run("grad l1_distance").out
    assert len(json.loads(run("grad matmul -s 3x4 -s 4x5 --json").out)["outputs"]) == 3


@pytest.mark.parametrize(
    "operator",
    ["l1_distance", "matmul", "conv3x3", "layer_norm --order 2", "ops.py:scale -s 9 -s 4:int32"],
)
def test_check(run, operator):
    assert json.loads(run(f"check {operator} --json").out)["ok"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("tune nothing", "neither FILE.py:FUNCTION nor one of l1_distance"),
        ("tune gone.py:f", "no file gone.py"),
        ("tune ops.py:f", "defines no function 'f'"),
        ("tune ops.py:scale -s 4", "one --shape for each of (x, ids); got 1"),
        ("tune ops.py:broken -s 4", "ops.py:9: AttributeError"),
        ("tune ops.py:number -s 4", "returns a te.Tensor"),
        ("tune matmul -s 4x-4 -s 4x4", "is not a shape"),
        ("tune matmul --dtype real", "is not a dtype"),
        ("tune matmul --target gpu", "target"),
        ("tune matmul --trials many", "--trials"),
        ("tune matmul --size n", "NAME=INTEGER"),
        ("tune matmul --log ops.py", "ops.py:2: not a te-adjoint tuning log"),
        ("show gone.jsonl", "does not exist"),
        ("export ops.py -o x -f pdf", "must be one of"),
        ("frobnicate", "No such command"),
    ],
)
def test_a_mistake_gives_one_line(capsys, line, message):
    assert main(line.split()) != 0
    out, err = capsys.readouterr()
    assert not out and err.startswith("error: ") and err.count("\n") == 1 and message in err
