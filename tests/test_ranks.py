"""Two real ranks over gloo, and the rule for a deadlock on made-up records."""

import pytest
from harness import as_json, write

from hangbisect.under_test.common.ranks import Collective, Rank, is_deadlock

RANKS = """\
import os, time, torch, torch.distributed as dist
def work(rank):
    dist.init_process_group("gloo", init_method=f"file://{{os.getcwd()}}/store", rank=rank, world_size=2)
    dist.all_reduce(torch.ones(3), async_op=True).wait()
    {}
    dist.all_reduce(torch.ones(5))
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
"""


def traced(line, *options):
    return as_json("trace", "--timeout", 2, *options, "--", "python", write("app.py", RANKS.format(line)))


def test_ranks_that_disagree_hang_and_the_collective_is_named():
    ran = traced("rank and dist.barrier()")
    trace = ran.json["trace"]
    assert (ran.code, trace["verdict"], trace["suspect"]) == (1, "hang", None)
    assert (
        "rank 0 began all_reduce #2 (float32[5]) at app.py:6, where rank 1 began barrier #2"
        in trace["stall"]["summary"]
    )
    assert [(row["rank"], row["collectives"], row["last"]["op"]) for row in trace["ranks"]] == [
        (0, 2, "all_reduce"),
        (1, 2, "barrier"),
    ]


def test_a_rank_that_is_elsewhere_is_only_a_silence():
    ran = traced("time.sleep(5 * rank)")
    assert ran.code == 0 and "which rank 1 never began: it sleeps at app.py:5" in ran.err


def test_a_rank_that_died_is_named_with_its_own_words():
    trace = traced("if rank: raise ValueError('no such shard')").json["trace"]
    assert trace["message"] == "rank 1 died: ValueError: no such shard"


def ranks(*histories):
    """Each is a string of letters, which stand for kinds. A capital is pending."""

    def collective(rank, number, letter):
        kind = {"a": "all_reduce", "b": "barrier"}[letter.lower()]
        return Collective(kind, rank, number, letter.isupper(), number, "world", number, (0, 1))

    return {
        n: Rank(100 + n, tuple(collective(n, k, letter) for k, letter in enumerate(text, 1)))
        for n, text in enumerate(histories)
    }


@pytest.mark.parametrize(
    ("known", "overdue", "dead", "is_hang"),
    [
        (ranks("aA", "aA"), {0, 1}, set(), True),
        (ranks("aA", "aB"), {0}, set(), True),
        (ranks("aA", "a"), {0}, {1}, True),
        (ranks("aA", "a"), {0}, set(), False),
        (ranks("aA", "aA"), {0}, set(), False),  # the other has only just come
        (ranks("aA"), {0}, set(), False),  # the other is on another machine
    ],
)
def test_what_counts_as_a_deadlock(known, overdue, dead, is_hang):
    assert is_deadlock(known, overdue, dead) == is_hang


def test_ranks_that_have_begun_a_transfer_and_work_on_are_left_to_end():
    posted = "got = dist.irecv(torch.empty(2), 1 - rank); time.sleep(6)"
    ran = traced(f"{posted}; dist.send(torch.ones(2), 1 - rank); got.wait()")
    assert ran.code == 0 and "sleeps at app.py:5" in ran.err and "waits in recv" not in ran.err
