# SPDX-License-Identifier: GPL-2.0-or-later
"""What the manual shows is what the product takes."""

import re
import shlex
from pathlib import Path

import click
import pytest
from kvmeter.cli.main import kvmeter as main_group
from kvmeter.experiments.definition import parse_experiment
from kvmeter.experiments.toml_file import parse_toml
from support import kvmeter

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def shown_commands(page, program):
    """The words after `program`, in each line of an indented block."""
    text = page.read_text().replace("\\\n", " ")
    pattern = rf"^ {{4,}}(?:\$ |.* \| )?(?:sudo )?{program} (?! )(.*)"
    for line in re.findall(pattern, text, re.M):
        yield shlex.split(re.split(r" [|>] ", line)[0], comments=True)


def parse(command, words):
    """Options, their choices and the number of arguments. Files need not exist."""
    if isinstance(command, click.Group):
        return parse(command.get_command(click.Context(command), words[0]), words[1:])
    values, extra, _ = command.make_parser(click.Context(command)).parse_args(words)
    assert not extra, words
    for parameter in command.params:
        value = values.get(parameter.name)
        if isinstance(parameter.type, click.Choice) and isinstance(value, str):
            assert value in parameter.type.choices
    return command.name


def test_every_command_shown_parses_and_every_command_is_listed():
    shown = [words for page in PAGES for words in shown_commands(page, "kvmeter")]
    assert len({parse(main_group, list(words)) for words in shown}) > 12
    listed = (ROOT / "docs/commands.md").read_text()
    for name in main_group.list_commands(click.Context(main_group)):
        assert re.search(rf"^\|.*`{name}[ `]", listed, re.M), name


def test_every_make_target_shown_exists():
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    shown = {words[0] for page in PAGES for words in shown_commands(page, "make")}
    assert {"run", "test"} <= shown <= set(targets)


def test_output_shown_after_a_prompt_is_the_real_output():
    pattern = r"^    \$ kvmeter (estimate .*)\n((?:    .*\n|\n(?=    ))+)"
    examples = [found for page in PAGES for found in re.findall(pattern, page.read_text(), re.M)]
    assert examples
    for arguments, output in examples:
        assert " ".join(output.split()) in " ".join(kvmeter(*arguments.split()).stdout.split())


def test_the_experiments_shown_are_valid():
    blocks = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/experiments.md").read_text(), re.S)
    designs = [parse_experiment(parse_toml(Path("x.toml"), b.encode())).design for b in blocks]
    assert [len(design.configurations) for design in designs] == [2, 2]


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
