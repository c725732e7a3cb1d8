import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import cvxopt  # noqa: F401  (its BLAS has one thread whatever the limit)
import numba
import numpy as np
import pytest
from llvmlite.binding import ffi
from numba.core.compiler_lock import global_compiler_lock
from threadpoolctl import ThreadpoolController, threadpool_info, threadpool_limits

from rayscreen import SVR
from rayscreen.qp.gram import Sample
from rayscreen.system import threads


def limits():
    return [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]


def test_our_threads_follow_the_blas_limit_and_leave_it_as_it_was():
    threads._blas.cache_clear()
    for limit in (1, 2):
        with threadpool_limits(limit, "blas"):
            before = limits()
            with threads.own_threads() as count:
                assert count == min(limit, threads.available_cores())
                assert set(limits()) == {1}
            assert limits() == before


def test_a_thread_can_limit_blas_after_another_has():
    def limited():
        with threads.blas_threads(1):
            return set(limits())

    before = limits()
    with ThreadPoolExecutor(1) as other:
        assert limited() == other.submit(limited).result() == limited() == {1}
        theirs = threads.blas_threads(1)
        with threads.blas_threads(1):
            other.submit(theirs.__enter__).result()
        assert set(limits()) == {1}
        other.submit(theirs.__exit__, None, None, None).result()
    assert limits() == before


def test_a_limit_that_holds_for_one_thread_reaches_our_pools_and_ends_with_its_thread(monkeypatch):
    # OpenMP itself keeps a limit for each thread, as a BLAS built on it does.
    openmp = ThreadpoolController().select(user_api="openmp")
    monkeypatch.setattr(threads, "_blas", lambda: (openmp.select(filepath=[]), openmp))

    def limit():
        return {each["num_threads"] for each in openmp.info()}

    with openmp.limit(limits=3), ThreadPoolExecutor(1) as other:
        other.submit(openmp.limit, limits=5).result()
        theirs = threads.blas_threads(1)
        with threads.blas_threads(1), threads.thread_pool(1) as pool:
            other.submit(theirs.__enter__).result()
            assert limit() == pool.submit(limit).result() == other.submit(limit).result() == {1}
        assert limit() == {3}
        other.submit(theirs.__exit__, None, None, None).result()
        assert other.submit(limit).result() == {5}


def _in_a_property(hold):
    class Held(np.ndarray):
        def mean(self, **_):
            hold()

    return Sample(np.zeros((2, 2)).view(Held), 2).centre


def _inside(context):
    def enter(hold):
        with context():
            hold()

    return enter


HOLDERS = {
    "property": _in_a_property,
    "limit": _inside(threads.own_threads),
    "lock of the limits": _inside(lambda: threads._lock),
    "compiler": _inside(lambda: global_compiler_lock),
    "llvm": _inside(lambda: ffi.lib._lock),
}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("held", HOLDERS)
def test_a_child_forked_during_another_threads_fit_can_fit(held):
    X = np.random.default_rng(0).normal(size=(100, 3))
    expected, before = SVR().fit(X, X[:, 0]).predict(X), limits()
    inside, forked = threading.Event(), threading.Event()

    def hold():
        inside.set()
        forked.wait(0.2)  # a fork may wait for the holder

    def child():
        assert limits() == before
        np.testing.assert_array_equal(SVR().fit(X, X[:, 0]).predict(X), expected)
        assert numba.njit(lambda: 1)() == 1

    holder = threading.Thread(target=HOLDERS[held], args=[hold])
    holder.start()
    inside.wait()
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    forked.set()
    holder.join()
    process.join(60)
    process.kill()
    assert process.exitcode == 0
