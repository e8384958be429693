"""What commands print on a narrow terminal, and with no terminal."""

import re
import sys
import threading

import pytest
from helpers import DEMO

from graphcut import progress
from graphcut.cli.group import cli as group
from graphcut.report import show

FIGURE = re.compile(r"\d[\d,.]* (?:[KMG]iB|B)\b|\d[\d.]*e-\d+")


@pytest.mark.parametrize("width", [40, 60, 80])
@pytest.mark.parametrize(
    "command",
    [("inspect", "--no-run"), ("split", "--parts", "3", "--dry-run", "--no-validate")],
    ids=["inspect", "split"],
)
def test_a_narrow_terminal_cuts_no_figure(cli, monkeypatch, command, width):
    piped = cli(*command, DEMO).out
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", str(width))
    narrow = re.sub(r"\x1b\[\d+m", "", cli(*command, DEMO).out)
    assert sorted(FIGURE.findall(narrow)) == sorted(FIGURE.findall(piped)) != []
    too_long = [line for line in narrow.splitlines() if len(line) > width and " " in line.strip()]
    assert all(line.startswith("try: graphcut") for line in too_long)


def test_long_work_is_logged_without_a_terminal(monkeypatch):
    lines, logged = [], threading.Event()

    def echo(text, err):
        lines.append((text, err))
        if "measuring" in text:
            logged.set()

    monkeypatch.setattr(show, "LOG_SECONDS", 0.01)
    monkeypatch.setattr(show.click, "echo", echo)
    with show.progress_bar():
        progress.step("measuring\x1b", 1, 4)
        assert logged.wait(60)
    assert re.fullmatch(r"working, \d+ s: measuring\\x1b \(25%\)", lines[-1][0]) and lines[-1][1]


@pytest.mark.parametrize("way", [("--tag", "all=*"), ("--max-memory", "1GiB")])
def test_a_single_part_warns(cli, way):
    assert "there is one part" in cli("split", DEMO, *way, "--dry-run").err


@pytest.mark.parametrize("name", group.commands)
def test_help_has_each_flag_once_and_in_short_sections(cli, name):
    sections = cli(name, "--help").out.split("\n\n")
    flags = [re.findall(r"^  (?:-\w, )?(--[\w-]+)", section, re.M) for section in sections]
    own = [flag for option in group.commands[name].params for flag in option.opts if "--" in flag]
    assert sorted(flag for section in flags for flag in section) == sorted([*own, "--help"])
    assert max(map(len, flags)) <= 10
