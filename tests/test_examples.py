"""Runs each example at a small size, and checks what it prints."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def numbers_printed(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        lines = capsys.readouterr().out.splitlines()
        rows = [re.findall(r"(?<!\S)-?(?:\d\S*|nan|inf)", line) for line in lines]
        return np.array([row for row in rows if row], float)

    return numbers_printed


def test_digits_follows_pytorch(run):
    _, ours, theirs, *seconds = run("digits", "--epochs", "3", "--batches", "10").T
    np.testing.assert_allclose(ours, theirs, rtol=1e-3)
    assert ours[-1] < 0.7 * ours[0]
    assert np.shape(seconds) == (2, 3)


def test_a_selective_scan_follows_pytorch(run):
    _, ours, theirs, *_ = run("selective_scan", "--steps", "8").T
    np.testing.assert_allclose(ours, theirs, rtol=1e-3)
    assert ours[-1] < 0.6 * ours[0]


def test_a_graph_attention_network_follows_pytorch(run):
    _, ours, theirs, *_ = run("graph_attention", "--steps", "3").T
    np.testing.assert_allclose(ours, theirs, rtol=1e-3)
    assert ours[-1] < 0.6 * ours[0]


def test_gradient_penalty_follows_pytorch(run):
    _, distance, their_distance, penalty, their_penalty = run("gradient_penalty", "--steps", "40").T
    np.testing.assert_allclose([distance, penalty], [their_distance, their_penalty], atol=1e-3)
    assert distance[-1] > 1.5 and penalty[-1] < penalty[0] / 2


def test_only_the_straight_through_estimator_learns(run):
    true, estimated = run("straight_through")
    assert true[0] > 10
    assert estimated.tolist() == [0, 12, 12]


def test_only_the_clipped_gradient_converges(run):
    true, clipped = run("clipped_gradients")
    assert not true[1] < true[0]
    assert clipped[0] > 1000 and clipped[1] < 0.01


def test_the_architecture_page_shows_what_the_compiler_prints(capsys):
    runpy.run_path(str(EXAMPLES / "inside.py"))
    page = (EXAMPLES.parent / "docs" / "architecture.md").read_text()
    levels = capsys.readouterr().out.strip().split("\n\n")
    assert len(levels) == 3
    assert [level for level in levels if f"```text\n{level}\n```" not in page] == []
