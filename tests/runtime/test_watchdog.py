import pytest

from gpucheck.runtime.launcher.watchdog import Watchdog
from gpucheck.runtime.protocol.messages import (
    Exited,
    Failed,
    Finished,
    FromRank,
    Gone,
    Output,
    Step,
)
from tests.builders import host, plan_for

HOSTS = ("a", "b", "c")


def watched(*events):
    """Each event is a message from the first host, or (host, message)."""
    watchdog = Watchdog(plan_for([host(name, 1) for name in HOSTS]), 60, 10, now=100)
    for event in events:
        watchdog.observe(*(event if isinstance(event, tuple) else ("a", event)), now=100)
    return watchdog


@pytest.mark.parametrize(
    ("events", "kind", "blamed"),
    [
        ([FromRank(0, Failed("remote error")), FromRank(2, Gone())], "rank-died", "c"),
        (
            [
                FromRank(0, Gone()),
                Output(" Process name: [[1458,1],1]"),
                Output(" Exit code:    2"),
            ],
            "rank-died",
            "b",
        ),
        (
            [
                FromRank(0, Gone()),
                Output("prterun noticed that process rank 2 with PID 9 on node c exited on"),
                Output("signal 9 (Killed)."),
            ],
            "rank-died",
            "c",
        ),
        (
            [
                Output("a non-zero exit code. Per user-direction, the job has been aborted."),
                FromRank(0, Gone()),
                FromRank(2, Gone()),
            ],
            "rank-died",
            "b",
        ),
        ([FromRank(0, Gone()), Exited(0), ("b", Exited(-9))], "daemon-died", "b"),
        ([("b", Exited(0)), ("c", Exited(127))], "daemon-died", "c"),
    ],
)
def test_the_culprit_is_blamed_though_a_victim_spoke_first(events, kind, blamed):
    fault = watched(*events).verdict(now=110)
    assert (fault.kind, fault.hosts) == (kind, [blamed])


def test_exit_0_is_no_pass_while_a_rank_owes_its_result():
    watchdog = watched(FromRank(0, Finished()), FromRank(1, Finished()), Exited(0))
    assert not watchdog.finished
    assert watchdog.verdict(now=110).kind == "daemon-died"


def test_a_timeout_names_only_those_that_the_rest_wait_for():
    steps = [FromRank(rank, Step(1, "one")) for rank in range(3)]
    watchdog = watched(*steps, FromRank(0, Step(2, "two")), FromRank(2, Step(2, "two")))
    assert watchdog.verdict(now=159) is None
    fault = watchdog.verdict(now=161)
    assert (fault.kind, fault.hosts, fault.stage) == ("timeout", ["b"], "one")


def test_a_long_step_keeps_its_time_when_an_earlier_one_is_reported_late():
    watchdog = watched(
        FromRank(0, Step(1, "one")),
        FromRank(0, Step(2, "two", expected_s=100)),
        FromRank(1, Step(1, "one")),
    )
    assert watchdog.verdict(now=500) is None
    assert watchdog.verdict(now=600).kind == "timeout"


def test_mpirun_crashing_at_start_up_is_not_put_down_to_its_own_host():
    started = [FromRank(rank, Step(1, "MPI start-up", "starting-mpi")) for rank in (0, 2)]
    assert watched(*started, Exited(-6)).verdict(now=101).hosts == ["b"]
    assert watched(*started, FromRank(0, Gone()), Exited(1)).verdict(now=101).hosts == ["b"]
