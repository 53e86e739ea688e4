from gpucheck.model.causes import Cause
from gpucheck.model.findings import Finding
from gpucheck.model.report import Report
from gpucheck.render.terminal import Terminal
from tests.builders import gpu, host


def test_outside_text_stays_text(capsys):
    hostile = "[red]\x1b]0;owned\x07\n:smile:"
    finding = Finding(Cause.GPU_LOST, "fail", [hostile], hostile, [hostile], hostile)
    hosts = [host(hostile, [gpu(0, name=hostile)])]
    Terminal(as_json=False, show_launch=False).planned(
        Report(command="probe", hosts=hosts, findings=[finding])
    )
    shown = capsys.readouterr().out
    assert shown.count(r"[red]\x1b]0;owned\x07\n:smile:") == 6
    assert "\x1b" not in shown
