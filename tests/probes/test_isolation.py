import os
import socket
import threading
import time

from gpucheck.model.facts import Driver
from gpucheck.probes.isolation.channel import Channel
from gpucheck.probes.isolation.readings import read_isolated


def test_messages_arrive_whole_however_they_are_cut():
    ours, theirs = socket.socketpair()
    sent = ["a", "line\nbreak", "x" * 3_000_000, ""]

    def send():
        with theirs:
            for text in sent:
                Channel(theirs, None).send(text)
            theirs.sendall(b'"cut sho')

    threading.Thread(target=send).start()
    with ours:
        channel = Channel(ours, str)
        assert list(channel.messages(30)) == sent
    assert not channel.is_open


def test_silence_is_told_from_a_hang_up():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        channel = Channel(ours, str)
        assert (list(channel.messages(0.01)), channel.is_open) == ([], True)


def test_a_reading_keeps_what_came_before_a_hang_or_a_crash():
    endings = (lambda: "580", lambda: time.sleep(600), lambda: os._exit(1))
    work = [(Driver(), {"gpu_count": lambda: 2, "version": ending}) for ending in endings]
    assert read_isolated(work, call_timeout_s=1) == [
        Driver(gpu_count=2, version="580"),
        Driver(gpu_count=2, stuck_in="version"),
        Driver(gpu_count=2, stuck_in="version", crashed=True),
    ]
