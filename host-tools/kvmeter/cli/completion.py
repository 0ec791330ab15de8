# SPDX-License-Identifier: GPL-2.0-or-later
import click
from click.shell_completion import get_completion_class


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def command(context: click.Context, shell: str) -> None:
    """Print the script that completes kvmeter's commands and options.

    For bash, put this in ~/.bashrc: eval "$(kvmeter completion bash)"
    """
    completion = get_completion_class(shell)
    assert completion
    print(completion(context.find_root().command, {}, "kvmeter", "_KVMETER_COMPLETE").source())
