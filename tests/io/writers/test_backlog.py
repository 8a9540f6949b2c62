"""Writes that go on behind the tasks."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from cubesr.io.writers.backlog import Backlog


def test_a_task_goes_on_until_the_backlog_is_full_and_leaving_waits_for_all():
    disk, written = threading.Event(), []
    with Backlog(2) as backlog, ThreadPoolExecutor(1) as task:
        adds = [task.submit(backlog.add, lambda n: disk.wait() and written.append(n), n) for n in range(3)]
        adds[1].result()
        is_held_up = not wait(adds[2:], 0.05).done
        disk.set()
    assert is_held_up
    assert sorted(written) == [0, 1, 2]


@pytest.mark.parametrize("later_writes", [0, 2])
def test_an_error_stops_later_writes_and_is_never_lost(later_writes):
    written = []

    def write_all():
        with Backlog(1) as backlog:
            backlog.add(lambda: 1 / 0)
            for number in range(later_writes):
                backlog.add(written.append, number)

    with pytest.raises(ZeroDivisionError):
        write_all()
    assert not written


def test_a_copy_on_a_worker_writes_in_its_task():
    assert pickle.loads(pickle.dumps(Backlog(2))).add(threading.get_ident) == threading.get_ident()
