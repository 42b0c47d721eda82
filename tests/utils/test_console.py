import re
import sys
import time

import pytest

from yoloforge.utils import console


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(console, "_REDRAW_S", 0.001)
    monkeypatch.setattr(console, "_LONGEST_SILENCE_S", 0.002)


def printed_until(capsys, stream, words):
    """Return all that is printed up to these words, which must come."""
    text = ""
    deadline = time.monotonic() + 30
    while words not in text:
        assert time.monotonic() < deadline, text
        time.sleep(0.002)
        text += getattr(capsys.readouterr(), stream)
    return text


def test_a_log_gets_a_line_from_the_innermost_work_even_if_that_never_reports(capsys):
    with console.ProgressBar("Exporting"):
        with console.ProgressBar("Step", 1000) as bar:
            bar.show(1)
            bar.show(2, "loss 0.500")
            text = printed_until(capsys, "err", "loss 0.500")
        text += printed_until(capsys, "err", "Exporting  0:00")
    assert re.search(r"Step  2/1,000  \d+:\d\d:\d\d left  loss 0.500\n", text)
    assert "\r" not in text
    capsys.readouterr()
    time.sleep(0.02)
    assert capsys.readouterr().err == ""


def test_the_time_left_follows_the_rate_since_the_first_step(monkeypatch):
    clock = iter([0, 100, 110])
    monkeypatch.setattr(console.time, "monotonic", lambda: next(clock))
    bar = console.ProgressBar("Step", 66)
    bar.show(1)
    bar.show(6)
    assert bar.line(with_bar=False) == "Step  6/66  0:02:00 left"


def test_a_notebook_gets_one_line_that_is_drawn_over_and_makes_way_for_results(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel", None)
    with console.ProgressBar("Step", 4) as bar:
        bar.show(2)
        text = printed_until(capsys, "out", "2/4")
        console.say("Done.")
    text += capsys.readouterr().out
    assert f"\rStep  {'━' * 10}{'·' * 10}  2/4" in text
    assert re.search(r"\r +\rDone.\n", text) and text.count("\n") == 1
