"""`python -m benchmarks.device`. CI also runs it with the quick tests."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

from benchmarks.device.pool import run_tasks

WORKER_PROGRAM = """
import json, os, sys, time
for line in sys.stdin:
    action = json.loads(line)["action"]
    if action == "crash":
        os._exit(7)
    time.sleep(600 if action == "hang" else 0)
    print(json.dumps({"result": action.upper()}), flush=True)
"""


def run_actions(actions, seconds):
    results = []
    tasks = [{"action": action} for action in actions]
    command = [sys.executable, "-c", WORKER_PROGRAM]
    run_tasks(command, tasks, results.append, worker_count=1, deadline=time.monotonic() + seconds, log=None)
    return [result.get("result") or result["error"] for result in results]


def test_pool_replaces_worker_that_crashes():
    assert run_actions(["first", "crash", "last"], 300) == ["FIRST", "the worker exited with status 7", "LAST"]


def test_pool_keeps_results_from_before_deadline():
    assert run_actions(["first", "hang", "last"], 3) == ["FIRST"]


def test_command_measures_and_models_each_case(tmp_path):
    pytest.importorskip("jax_cuda13_plugin")
    pytest.importorskip("torch")
    arguments = ["--tests=", "--jobs=1", f"--output={tmp_path}", "segment_sum_documents/(jit|grad)/step"]
    subprocess.run([sys.executable, "-m", "benchmarks.device", *arguments], cwd=Path(__file__).parents[2], check=True)
    _, *records = map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines())
    assert [record["mode"] for record in records] == ["jit", "grad"]
    for record in records:
        assert record["ms"].keys() >= {"jops", "checked", "jax", "torch"}
        assert record["modelled_ms"] > 0
    assert "2 measured, 0 failed, 0 not reached" in (tmp_path / "summary.md").read_text()
