"""Dumps as PyTorch writes them. tests/lab/test_hangs.py reads real ones."""

import gzip
import json
import os
import pickle

import pytest

import gpucheck

CALLER = {"name": "train", "filename": "/home/me/train.py", "line": 141}


def dump(*calls):
    """Each call is a name, with a size, a group and a state if they are not the usual."""
    entries, counts = [], {}
    for call in calls:
        words = call.split()
        name, size, group, state = words + ["", "8", "0", "completed"][len(words) :]
        counts[group] = counts.get(group, 0) + 1
        entries.append(
            {
                "record_id": len(entries),
                "profiling_name": f"nccl:{name}",
                "process_group": (group, ""),
                "collective_seq_id": counts[group],
                "input_sizes": [[int(size)]],
                "input_dtypes": ["Float"],
                "state": state,
                "frames": [CALLER],
            }
        )
    configs = {"0": {"ranks": "[0, 1, 2]"}, "1": {"ranks": "[1, 2]"}}
    return {"version": "2.10", "pg_config": configs, "entries": entries}


def explain(folder, *dumps):
    for rank, content in enumerate(dumps):
        (folder / f"nccl_trace_rank_{rank}").write_bytes(pickle.dumps(content, 2))
    report = gpucheck.explain(folder)
    return report.exit_code, " ".join(f"{f.id}: {f.summary}" for f in report.findings)


DONE, WAITING = "all_reduce", "all_reduce 8 0 started"


@pytest.mark.parametrize(
    ("calls", "exit_code", "said"),
    [
        ([[DONE]] * 3, 0, ""),
        ([[DONE, DONE], [DONE], [DONE, DONE]], 0, ""),  # dumped at different moments
        ([["all_to_all 1"], ["all_to_all 2"], ["all_to_all 3"]], 0, ""),
        (
            [[DONE, WAITING], [DONE], [DONE, WAITING]],
            1,
            "rank-stuck: rank 1 never entered collective 2 of group 0, `all_reduce` of [8] Float "
            "(train.py:141), which 2 ranks entered",
        ),
        (
            [[WAITING], [WAITING], ["all_reduce 9 0 started"]],
            1,
            "rank 2 called `all_reduce` of [9]",
        ),
        (
            [["broadcast", WAITING], [DONE, WAITING], [DONE, WAITING]],
            1,
            "rank 0 called `broadcast`",
        ),
        ([[DONE, WAITING], [DONE, "broadcast 8 1 started"], [DONE]], 1, "rank 2 never entered"),
        ([[WAITING]] * 3, 3, "no rank is behind"),
        ([[WAITING]] * 2, 3, "there is no dump of rank 2"),
        ([[DONE]] * 2, 3, "there is no dump of rank 2"),
        ([[DONE], [DONE], []], 3, "rank 2, or an empty one"),
        ([[]] * 3, 3, "the flight recorder was off"),
    ],
)
def test_dumps_are_compared(tmp_path, calls, exit_code, said):
    code, summaries = explain(tmp_path, *(dump(*own) for own in calls))
    assert (code, said in summaries, bool(summaries)) == (exit_code, True, bool(said))


def test_json_and_gzip_give_the_same(tmp_path):
    (tmp_path / "trace_0.json").write_text(json.dumps(dump(WAITING)))
    (tmp_path / "trace_1.gz").write_bytes(gzip.compress(pickle.dumps(dump(WAITING))))
    (tmp_path / "trace_2.pkl").write_bytes(pickle.dumps(dump()))
    (tmp_path / "model.pkl").write_bytes(pickle.dumps({"weights": [1]}))
    assert "rank 2 never entered" in gpucheck.explain(tmp_path).findings[0].summary


def test_a_pickle_runs_nothing_and_a_damaged_one_is_no_pass(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    code, summaries = explain(tmp_path, dump(DONE), dump(DONE), {"entries": MakesAFolder()})
    assert (code, "asks to run posix.mkdir" in summaries) == (3, True)
    assert not (tmp_path / "made").exists()
    (tmp_path / "nccl_trace_rank_2").write_bytes(pickle.dumps(dump(DONE))[:-40])
    assert "cut off or damaged" in str(gpucheck.explain(tmp_path).findings)
