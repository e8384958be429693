"""A validation as CI systems read it: JUnit XML, and Markdown for a GitHub job summary."""

from __future__ import annotations

import re
from pathlib import Path
from xml.etree import ElementTree

from graphcut.check.results import Validation
from graphcut.report.text import safe
from graphcut.report.validation import details, differences, mapping, next_steps, verdict
from graphcut.shown import ROWS
from graphcut.storage.guard import writing
from graphcut.storage.staging import write_text


def write_reports(result: Validation, title: str, junit: Path | None, summary: Path | None) -> None:
    if junit:
        write_text(junit, to_junit(result, title))
    if summary:
        with writing(summary), open(summary, "a", encoding="utf-8") as file:
            file.write(to_markdown(result, title))


def to_junit(result: Validation, title: str) -> str:
    """Return one test case for each value compared, and one for each other problem."""
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name=safe(f"graphcut validate {title}"))
    for output in result.outputs:
        subject = output.subject + ", optimised" * output.optimised
        case = ElementTree.SubElement(
            suite, "testcase", classname=safe(subject), name=safe(output.name)
        )
        if not output.ok:
            _report(case, "failure", output.failure())
    kind = "failure" if result.status == "mismatch" else "error"
    for number, problem in enumerate(result.problems, 1):
        case = ElementTree.SubElement(
            suite, "testcase", classname="model", name=f"problem {number}"
        )
        _report(case, kind, problem)
    for element in (root, suite):
        for attribute, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error")):
            element.set(attribute, str(len(suite.findall(f".//{tag}"))))
    notes = [
        verdict(result),
        *mapping(result),
        *details(result),
        *next_steps(result),
        *result.warnings,
    ]
    ElementTree.SubElement(suite, "system-out").text = "\n".join(map(safe, notes))
    ElementTree.indent(root)
    return ElementTree.tostring(root, "unicode", xml_declaration=True) + "\n"


def _report(case: ElementTree.Element, kind: str, text: str) -> None:
    """GitLab shows the element's text, and others its message."""
    lines = [safe(line) for line in text.split("\n")]
    ElementTree.SubElement(case, kind, message="; ".join(lines)).text = "\n".join(lines)


def _escaped(text: str) -> str:
    entities = {"<": "&lt;", ">": "&gt;", "&": "&amp;"}
    return re.sub(
        r"[\\`*_\[\]|~#$<>&@]|(?<=\w):(?=/)", lambda m: entities.get(m[0], f"\\{m[0]}"), safe(text)
    )


def to_markdown(result: Validation, title: str) -> str:
    lines = [
        f"### graphcut validate: {_escaped(title)}",
        "",
        f"**{_escaped(verdict(result))}**",
        "",
    ]
    header, found = differences(result)
    if found:
        lines.append("| " + " | ".join(name.lstrip(">") for name in header) + " |")
        lines.append(
            "|" + "|".join("--:" if name.startswith(">") else "---" for name in header) + "|"
        )
        lines += ["| " + " | ".join(map(_escaped, row)) + " |" for row in found[:ROWS]]
        lines += ["", f"... and {len(found) - ROWS:,} more", ""] if len(found) > ROWS else [""]
    notes = [
        *result.problems,
        *mapping(result),
        *details(result),
        *next_steps(result),
        *(f"warning: {w}" for w in result.warnings),
    ]
    lines += ["- " + _escaped(note.replace("\n", "; ")) for note in notes]
    return "\n".join(lines) + "\n\n"
