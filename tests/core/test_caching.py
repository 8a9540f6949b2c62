import threading
from concurrent.futures import ThreadPoolExecutor

from cubesr.core.caching import cached_property


def test_instances_compute_at_the_same_time_and_once():
    both = threading.Barrier(2, timeout=30)

    class Meeting:
        @cached_property
        def place(self):
            return both.wait()

    meetings = [Meeting(), Meeting()]
    with ThreadPoolExecutor(2) as pool:
        places = list(pool.map(lambda meeting: meeting.place, meetings))
    assert sorted(places) == [0, 1]
    assert [meeting.place for meeting in meetings] == places
