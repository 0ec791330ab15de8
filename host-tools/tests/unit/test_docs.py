# SPDX-License-Identifier: GPL-2.0-or-later
"""What the manual shows is what the product takes."""

import re
import shlex
import shutil
from pathlib import Path

import click
import pytest
from kvmeter.cli.main import kvmeter as main_group
from kvmeter.experiments.define.definition import parse_experiment
from kvmeter.experiments.define.toml_file import Node, parse_toml
from manual import FIXTURES, PAGES, ROOT, Desk, commands_that_need, shown_lines
from support import kvmeter
from synthetic import CR3_COST, make_result, save

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.mark.parametrize("line", commands_that_need("files"))
def test_a_command_on_files_works_as_shown(line, tmp_path):
    desk = Desk(tmp_path, tmp_path / "cache")
    for name in ("pti", "results/pti", "before", "after"):
        save(make_result(), tmp_path / name)
    save(make_result(CR3_COST), tmp_path / "results/cr3-cost")
    for name in ("night", "before", "after"):
        shutil.copy(FIXTURES / "recording-version-1.jsonl", tmp_path / f"{name}.jsonl")
    for name in ("before", "after"):
        shutil.copy(FIXTURES / "bench-format-1.json", tmp_path / f"{name}.json")
    desk.check(line)


def parse(command, words):
    """Options, their choices and the number of arguments. Files need not exist."""
    values, extra, _ = command.make_parser(click.Context(command)).parse_args(words)
    assert not extra
    for parameter in command.params:
        value = values.get(parameter.name)
        if isinstance(parameter.type, click.Choice) and isinstance(value, str):
            assert value in parameter.type.choices


@pytest.mark.parametrize("line", [*commands_that_need("minutes"), *commands_that_need("hardware")])
def test_a_command_that_is_not_run_here_parses(line):
    command, words = main_group, shlex.split(line)[1:]
    while isinstance(command, click.Group):
        command = command.get_command(click.Context(command), words.pop(0))
    parse(command, words)


def test_every_command_is_listed():
    listed = (ROOT / "docs/commands.md").read_text()
    for name in main_group.list_commands(click.Context(main_group)):
        assert re.search(rf"^\|.*`{name}[ `]", listed, re.M), name


def test_every_make_target_shown_exists():
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    shown = {line.split()[1] for line in shown_lines("make")}
    assert {"run", "test"} <= shown <= set(targets)


def test_output_shown_after_a_prompt_is_the_real_output():
    pattern = r"^    \$ kvmeter (estimate .*)\n((?:    .*\n|\n(?=    ))+)"
    examples = [found for page in PAGES for found in re.findall(pattern, page.read_text(), re.M)]
    assert examples
    for arguments, output in examples:
        assert " ".join(output.split()) in " ".join(kvmeter(*arguments.split()).stdout.split())


def test_the_experiments_shown_are_valid(monkeypatch):
    # The files that they name need not exist here.
    monkeypatch.setattr(Node, "file", lambda node: Path(node.value))
    blocks = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/experiments.md").read_text(), re.S)
    designs = [parse_experiment(parse_toml(Path("x.toml"), b.encode())).design for b in blocks]
    assert [len(design.configurations) for design in designs] == [2] * 5


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\(docs/([\w-]+\.md)", PAGES[0].read_text()))
    assert linked == {page.name for page in PAGES[1:]}


@each_page
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in {re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings}
