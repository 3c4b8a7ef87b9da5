"""A pool of worker processes that outlives any of them: a device error or a hang costs only the current task."""

import json
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from queue import Empty, SimpleQueue


def _run_task(worker, task, timeout):
    """Returns the worker's reply, or `None` if it has exited or has been killed after `timeout` seconds."""
    timer = threading.Timer(timeout, worker.kill)
    timer.start()
    try:
        print(json.dumps(task), file=worker.stdin, flush=True)
        return json.loads(worker.stdout.readline())
    except (BrokenPipeError, json.JSONDecodeError):
        return None
    finally:
        timer.cancel()


def run_tasks(command, tasks, report_result, *, worker_count, deadline, log):
    """Calls `report_result(task | reply)` for each task that ends before `deadline`, a value of `time.monotonic`.

    A worker runs `command`, reads one task from each line of its input, and replies with one line; both are JSON
    objects. If it exits, the reply is an `error`, and a new worker takes the next task.
    """
    pending = SimpleQueue()
    for task in tasks:
        pending.put(task)
    report_lock = threading.Lock()

    def serve_until_failure(worker):
        while (remaining_seconds := deadline - time.monotonic()) > 0:
            task = pending.get_nowait()
            reply = _run_task(worker, task, remaining_seconds)
            if reply is None and time.monotonic() >= deadline:
                return
            with report_lock:
                report_result(task | (reply or {"error": f"the worker exited with status {worker.wait()}"}))
            if reply is None:
                return

    def supervise_worker(_):
        while not pending.empty() and time.monotonic() < deadline:
            worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True)
            try:
                serve_until_failure(worker)
            except Empty:
                pass
            finally:
                worker.kill()
                worker.communicate()

    with ThreadPoolExecutor(worker_count) as executor:
        list(executor.map(supervise_worker, range(worker_count)))
