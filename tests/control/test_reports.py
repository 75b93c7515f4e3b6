import contextlib
import socket

import pytest

from distcore.control.reports import FailureReport, Inbox


@pytest.fixture
def inbox(monkeypatch):
    with contextlib.closing(Inbox()) as opened:
        monkeypatch.setenv("DISTCORE_REPORTS", opened.address)
        yield opened


def test_reports_arrive_in_order(inbox):
    reports = [
        FailureReport(1, 11, False, (), "KeyError: 'é'", "Traceback"),
        FailureReport(0, 10, True, (1,), "Rank 1"),
    ]
    for report in reports:
        report.send()
    assert (inbox.read(), inbox.read()) == (reports, [])


def test_a_long_traceback_keeps_its_end(inbox):
    FailureReport(0, 1, False, (), "\0" * 10**6, "\0" * 10**6 + "\udc80the end").send()
    assert inbox.read()[0].traceback.endswith("the end")


def test_what_is_no_report_is_dropped(inbox):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        for data in (b"\xff", b"7", b'["0", 1, true, [], ""]', b"[" * 50000):
            sender.sendto(data, inbox.address.replace("@", "\0"))
    assert inbox.read() == []
