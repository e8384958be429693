"""One self-contained page. page.js lays it out, and charts.js draws on it with Plotly."""

from __future__ import annotations

import importlib.util
import json
import os
import re
from importlib import resources
from pathlib import Path
from string import Template
from typing import Any

from graphcut.errors import InputError
from graphcut.report.charts import Chart
from graphcut.report.glossary import terms_in
from graphcut.report.page import CommandTable, Content, Note, Section, ShellCommand
from graphcut.report.pages import AnyResult, page_of
from graphcut.report.text import plain, safe
from graphcut.shown import Table, capital
from graphcut.storage.guard import check_output
from graphcut.storage.staging import write_text

#: The most rows of a table.
_ROWS = 1000
_WITH_COMMAND = re.compile(r"((?:try|.*\bto [\w ]+|reproduce with):) (graphcut .*)")
_LABELLED = re.compile(r"([a-z][\w ]{0,40}: )(.*)")


def check_page(path: Path) -> None:
    """Raise now, before any work, if the page could not be written afterwards."""
    _plotly()
    check_output(path, "page", "--html")


def _plotly() -> Path:
    package = importlib.util.find_spec("plotly")
    if package is None or package.origin is None:
        raise InputError("--html needs plotly\ninstall graphcut with its html extra")
    return Path(package.origin).with_name("package_data") / "plotly.min.js"


def _block(content: Content) -> dict[str, Any]:
    match content:
        case Chart(name, data):
            return {"chart": name, "data": plain(data)}
        case Table(header, rows):
            used = [n for n in range(len(header)) if any(row[n].strip("- ") for row in rows)]
            cells = [[safe(row[n]) if row[n] != "-" else "" for n in used] for row in rows[:_ROWS]]
            return {
                "header": [header[n] for n in used],
                "rows": cells,
                "more": len(rows) - len(cells),
            }
        case CommandTable(table, button, commands):
            return _block(table) | {"button": button, "commands": list(map(safe, commands[:_ROWS]))}
        case ShellCommand(text):
            return {"command": safe(text)}
        case Note(text):
            return {"note": safe(text)}
        case str() if found := _WITH_COMMAND.fullmatch(content):
            return {"lead": safe(capital(found[1])), "command": safe(found[2])}
        case (
            _
        ):  # a line of the terminal's starts in lower case, or with a label, which may be a name
            label, text = found.groups() if (found := _LABELLED.match(content)) else ("", content)
            return {"label": label, "text": safe(text if label else capital(text))}


def _section(section: Section, explained: set[str]) -> dict[str, Any]:
    """Explain each term below the first section that uses it."""
    words = [section.title]
    for content in section.contents:
        content = content.table if isinstance(content, CommandTable) else content
        if isinstance(content, Table):  # other cells hold the model's names
            words += [*content.header, *(row[0] for row in content.rows if not content.header[0])]
        elif isinstance(content, Note | str):
            words.append(content.text if isinstance(content, Note) else content)
    terms = [entry for entry in terms_in("\n".join(words)) if entry[0] not in explained]
    explained.update(term for term, _ in terms)
    return {"title": section.title, "blocks": list(map(_block, section.contents)), "terms": terms}


def write_page(path: str | os.PathLike[str], result: AnyResult, command: str = "") -> None:
    """Write the page of `--html`. It has charts if the result was made with `charts=True`."""
    check_page(path := Path(path))
    page, explained = page_of(result), set[str]()
    data = {
        "command": safe(command),
        "finding": safe(page.finding),
        "sizes": safe(page.sizes),
        "verdict": "\n".join(map(safe, page.verdict.text.split("\n"))),
        "tone": page.verdict.tone,
        "warnings": ["\n".join(map(safe, warning.split("\n"))) for warning in result.warnings],
        "sections": [_section(section, explained) for section in page.sections if section.contents],
    }
    files = resources.files(__package__)
    template, *scripts = (
        files.joinpath(name).read_text(encoding="utf-8")
        for name in ("page.html", "charts.js", "page.js")
    )
    # With every `<` escaped, no name can end the script element that holds it.
    fields = {
        "data": json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        "plotly": _plotly().read_text(encoding="utf-8"),
        "page": "\n".join(scripts),
    }
    write_text(path, Template(template).substitute(fields))
