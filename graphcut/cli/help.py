"""`--help` in sections: options by what they are for, and commands by job."""

from __future__ import annotations

import click

#: A flag that is not listed here is a command's own, and comes first.
_OPTIONS = {
    "Cut by tags": "--tags --tag --depth --on-cycle",
    "Cut by what an accelerator supports": "--for --unsupported --supported --min-nodes --explain",
    "Cut by size": "--parts --max-memory --balance",
    "Order of nodes": "--prune --mem-efficient --effort --control-edge --no-pin",
    "Files": "--output --type --no-parent --shared-data --dry-run --external-data --inline --dump-dir",
    "Inputs": "--feeds --dim --seed",
    "Checking": "--no-validate --rtol --atol --min-cosine --min-top1 --tolerance",
    "Where models run": "--provider --provider-option --plugin --custom-ops --python",
    "Reports": "--html --json --verbose --junit --help",
}
_SECTION = {flag: title for title, flags in _OPTIONS.items() for flag in flags.split()}
#: Flags that are a command's own, though others have them in a section.
_OWN = {
    "fit": "--unsupported",
    "specialize": "--dim",
    "topo": "--prune --mem-efficient",
    "extract": "--type",
}
#: A command that is not listed here comes last.
_COMMANDS = {
    "Look": "inspect providers",
    "Use less memory": "fit topo recompute",
    "Make it load on a target": "convert specialize prune",
    "Change inputs and outputs": "edit extract",
    "Cut and join": "split merge run",
    "Compare": "validate bisect diff",
}


def _write(formatter: click.HelpFormatter, sections: dict[str, list[tuple[str, str]]]) -> None:
    for title, rows in sections.items():
        if rows:
            with formatter.section(title):
                formatter.write_dl(rows, col_max=min(30, formatter.width // 4))


class Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """The shell turns `--feeds *.npz` into one flag and many files. Give each its flag."""
        words: list[str] = []
        for word in args:
            if words[-2:-1] == ["--feeds"] and word.lower().endswith((".npz", ".npy")):
                words += ["--feeds"] * (not word.startswith("-"))
            words.append(word)
        return super().parse_args(ctx, words)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        own = _OWN.get(self.name or "", "").split()
        sections: dict[str, list[tuple[str, str]]] = {title: [] for title in ("Options", *_OPTIONS)}
        for option in self.get_params(ctx):
            if isinstance(option, click.Option) and (row := option.get_help_record(ctx)):
                flag = max(option.opts, key=len)
                sections["Options" if flag in own else _SECTION.get(flag, "Options")].append(row)
        _write(formatter, sections)


class Group(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows = {name: (name, found.get_short_help_str(80)) for name, found in self.commands.items()}
        sections = {job: list(map(rows.pop, names.split())) for job, names in _COMMANDS.items()}
        _write(formatter, sections | {"Other": list(rows.values())})
