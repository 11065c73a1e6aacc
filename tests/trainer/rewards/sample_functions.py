"""Reward functions, well and badly behaved, that the tests load into workers."""

import asyncio
import enum
import functools
import mmap
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path


class Colour(str, enum.Enum):
    RED = "red"


def returns(extra_info):
    return extra_info.get("result", {"score": 1, "colour": Colour.RED})


async def returns_async(extra_info):
    return extra_info["result"]


def raises(solution_str):
    raise KeyError("no such rubric")


async def raises_async(solution_str):
    sys.exit("no such rubric")


def echo(data_source, solution_str, ground_truth, extra_info=None, **kwargs):
    return {"score": 1, "seen": [data_source, solution_str, ground_truth, extra_info, kwargs]}


def only_response(solution_str):
    return len(solution_str)


async def sleeps_async(solution_str, extra_info):
    if extra_info.get("blocking"):
        time.sleep(float(solution_str))
    await asyncio.sleep(float(solution_str))
    return 1


arrivals = []


async def meets(extra_info):
    """Returns only once several calls are under way together."""
    arrivals.append(None)
    while len(arrivals) < extra_info["calls"]:
        await asyncio.sleep(0.01)
    return 1


@functools.wraps(returns_async)
def decorated(**kwargs):
    return returns_async(**kwargs)


def own_loop():
    return asyncio.run(asyncio.sleep(0, result=1))


def alarm():
    """Only a main thread may do this."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    return 1


async def alarm_async():
    return alarm()


def pid():
    return os.getpid()


def reserves():
    with mmap.mmap(-1, 64 * 2**30, flags=mmap.MAP_PRIVATE, prot=0):
        time.sleep(0.2)
    return 1


def eats(solution_str):
    held = b"x" * int(solution_str) * 2**20
    time.sleep(600 if held else 0)
    return 1


def terminates_children():
    program = subprocess.Popen(["sleep", "600"])
    fork = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
    fork.start()
    program.terminate()
    fork.terminate()
    fork.join()
    return {"score": 1, "codes": [program.wait(), fork.exitcode]}


def appends(solution_str, extra_info):
    with Path(extra_info["file"]).open("a") as file:
        file.write(solution_str)
    time.sleep(extra_info.get("seconds", 0))
    return 1


def exits():
    os._exit(3)


def prints():
    print("from Python")
    os.write(1, b"from C\n")
    return {"score": 1, "stdin": sys.stdin.read()}


def spawns_and_hangs(solution_str):
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    Path(solution_str).write_text(f"{os.getpid()} {child.pid}\n")
    # This never gives up the interpreter's lock, so no thread or signal handler of the worker can run.
    return sum(range(10**15))


def weighted(solution_str, weight=1.0):
    raise AssertionError("a check must not call this")


def misnamed(solution, rubric):
    return 1
