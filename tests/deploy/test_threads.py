import cvxopt  # noqa: F401  (its BLAS has one thread whatever the limit)
from threadpoolctl import threadpool_info, threadpool_limits

from rayscreen.deploy import threads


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
