"""Processes that share a cache share the compiling."""

import subprocess
import sys
from pathlib import Path

import locket

from pvdask._loops import rows
from pvdask._loops.usual import usual_loops
from tests.support import quick_compiling


def test_every_usual_loop_compiles_for_its_listed_types():
    for loop, types in usual_loops():
        loop.compile(types)
        assert types in loop.signatures


def test_a_process_compiles_other_loops_while_the_one_it_needs_is_taken(tmp_path):
    program = """
import sys, numpy as np
from pvdask._loops import rows
print(rows.column_counts.stats.cache_path, flush=True)
sys.stdin.readline()
print("counted", rows.column_counts(np.int32([0, 2, 2]), 3).tolist())
"""
    environment = quick_compiling(tmp_path) | {"NUMBA_DEBUG_CACHE": "1", "PYTHONUNBUFFERED": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], env=environment, **pipes) as child:
        lock = Path(child.stdout.readline().strip(), f"{rows.__name__}.column_counts.lock")
        with locket.lock_file(lock):
            print(file=child.stdin, flush=True)
            assert "take_rows" in next(line for line in child.stdout if "data saved" in line)
        assert "counted [1, 0, 2]" in child.stdout.read()
