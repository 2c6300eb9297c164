import itertools
import threading
import time

import psutil
import pytest

from koja.training import spinning


@pytest.fixture(autouse=True)
def _quick_and_unchosen(monkeypatch):
    monkeypatch.setattr(spinning, "_LOOK_EVERY_SECONDS", 0.001)
    monkeypatch.setattr(spinning, "cores_here", lambda: 4)
    for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
        monkeypatch.delenv(name, raising=False)


def use_cores(monkeypatch, used):
    """Make each look at the clocks find one more second of `used`: this process's cores, and the others'."""
    total = [0, 0, 0]

    def clocks():
        ours, others = used
        total[:] = total[0] + 1, total[1] + ours, total[2] + ours + others
        return tuple(total)

    monkeypatch.setattr(spinning, "_clocks", clocks)


def thread_ids():
    return {own.id for own in psutil.Process().threads()}


def await_new_threads(old, count):
    deadline = time.monotonic() + 30
    while len(thread_ids() - old) != count and time.monotonic() < deadline:
        time.sleep(0.01)
    assert len(thread_ids() - old) == count


@pytest.mark.parametrize(
    ("threads", "used", "is_crowded"),
    [(4, (4, 0), False), (4, (3, 1), True), (2, (2, 2), False), (2, (1.5, 2.5), True), (4, (0, 4), False)],
)
def test_a_machine_is_crowded_when_others_take_cores_that_the_run_wants(monkeypatch, threads, used, is_crowded):
    use_cores(monkeypatch, used)
    assert [*itertools.islice(spinning._looks_crowded(threads, threading.Event()), 2)] == [is_crowded] * 2


def test_more_threads_than_cores_exist_only_while_the_machine_is_crowded(monkeypatch):
    use_cores(monkeypatch, used := [3, 1])
    old = thread_ids()
    with spinning.giving_way(4):
        for others, threads_with_the_watcher in [(1, 6), (0, 1), (1, 6)]:
            used[1] = others
            await_new_threads(old, threads_with_the_watcher)
    await_new_threads(old, 0)


def test_the_users_own_policy_stands(monkeypatch):
    monkeypatch.setenv("OMP_WAIT_POLICY", "ACTIVE")
    old = thread_ids()
    with spinning.giving_way(4):
        assert thread_ids() <= old


def test_the_real_clocks_count_this_process_among_all():
    before = spinning._clocks()
    while time.process_time() < before[1] + 0.5:
        pass
    assert spinning._clocks()[2] - before[2] > 0.25
