"""Run a command once without interruption, and then again under random kills: run_with_kills.py KILL_COUNT ARG…

The outputs are the directories `uninterrupted` and `killed-N`. This is a script so that it imports once and forks for
each attempt, which requires a single-threaded process.
"""

import contextlib
import os
import random
import signal
import sys
import time

from lmextract.cli import main
from lmextract.storage import shards
from lmextract.tuning import job

required_kill_count = int(sys.argv[1])
arguments = sys.argv[2:]
job.SAVE_SECONDS = shards.SAVE_SECONDS = 0  # The jobs are shorter than the default interval between saves.

main([*arguments, "--out", "warm-up"])
start_time = time.perf_counter()
main([*arguments, "--out", "uninterrupted"])
duration = time.perf_counter() - start_time

random_source = random.Random(0)
kill_count = 0
finished_count = 0
while True:
    child_pid = os.fork()
    if child_pid == 0:
        with contextlib.suppress(BaseException):
            main([*arguments, "--out", f"killed-{finished_count}"])
            os._exit(0)
        os._exit(1)
    if kill_count < required_kill_count:
        time.sleep(random_source.uniform(0, duration * 0.6))
        os.kill(child_pid, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
    assert status in (0, -signal.SIGKILL), f"an attempt exited with status {status}"
    if status != 0:
        kill_count += 1
    elif kill_count == required_kill_count:
        break
    else:
        finished_count += 1
