# SPDX-License-Identifier: GPL-2.0-or-later
"""A blocking QMP session, in which every step has a deadline."""

import asyncio
import os
import socket
import time
from collections.abc import Coroutine, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol, TypeVar

import msgspec
from qemu.qmp import ConnectError, ExecuteError, Message, QMPClient, QMPError

from kvmeter.errors import KvmeterError
from kvmeter.hosts.base import Deadline

SILENCE_SECONDS = 5.0
_T = TypeVar("_T")


class RefusedError(KvmeterError):
    """QEMU understood the command, and would not carry it out."""


class NoSuchCommandError(RefusedError):
    pass


class DisconnectedError(KvmeterError):
    pass


class Monitor(Protocol):
    """A way to give QMP commands to a VM: its socket, or libvirt."""

    name: str
    # How long each step may take.
    seconds: float

    def execute(self, command: str, arguments: Mapping[str, object] | None = None) -> Any: ...

    def reset(self) -> None:
        """Press the guest's reset button."""


def refusal(monitor: str, command: str, error_class: str, description: str) -> RefusedError:
    if error_class == "CommandNotFound":
        return NoSuchCommandError(f"the QEMU at {monitor} has no {command}")
    return RefusedError(f"{monitor}: {description}")


class _Client(QMPClient):
    async def _do_recv(self) -> Message:
        # Most of a scrape is parsing. The library still gets to name what is wrong with a line.
        line = await self._readline()
        try:
            return Message(msgspec.json.decode(line, type=dict), eager=False)
        except (ValueError, msgspec.DecodeError):
            return Message(line, eager=True)

    def _cb_inbound(self, msg: Message) -> Message:
        # The library pretty-prints each message for its log, even if that is off. For the
        # statistics of a large VM, that takes ten times as long as reading them.
        return msg

    def _cb_outbound(self, msg: Message) -> Message:
        return msg


class Qmp:
    def __init__(self, name: str, seconds: float) -> None:
        self.name = name
        self.seconds = seconds
        self._loop = asyncio.new_event_loop()
        self._client = self._loop.run_until_complete(self._new_client())

    @staticmethod
    async def _new_client() -> QMPClient:
        return _Client()

    def _wait(self, step: Coroutine[Any, Any, _T]) -> _T:
        return self._loop.run_until_complete(asyncio.wait_for(step, self.seconds))

    def _connect(self, connection: socket.socket) -> None:
        try:
            self._wait(self._client.connect(connection))
        except TimeoutError:
            raise KvmeterError(
                f"{self.name} gave no QMP greeting within {self.seconds:g} s: "
                "a monitor takes one client at a time, so give kvmeter one of its own, "
                "or use --domain if libvirt holds it"
            ) from None
        except ConnectError as error:
            if isinstance(error.exc, EOFError | OSError):
                raise DisconnectedError(f"{self.name} closed without a QMP greeting") from error
            raise KvmeterError(f"{self.name} does not speak QMP: use a -qmp socket") from error

    def execute(self, command: str, arguments: Mapping[str, object] | None = None) -> Any:
        try:
            return self._wait(self._client.execute(command, arguments))
        except TimeoutError:
            raise KvmeterError(
                f"{self.name} did not answer {command} within {self.seconds:g} s"
            ) from None
        except ExecuteError as error:
            raise refusal(self.name, command, error.error_class, str(error)) from error
        except QMPError as error:
            raise DisconnectedError(f"{self.name} closed during {command}") from error

    def events(self) -> list[dict[str, Any]]:
        """The events that have come since the last call."""
        self._loop.run_until_complete(asyncio.sleep(0.001))
        return [dict(event) for event in self._client.events.clear()]

    @property
    def version(self) -> tuple[int, ...]:
        """QEMU's major and minor version, or nothing if it has not said."""
        greeting = self._client.greeting
        qemu: Any = greeting and greeting.QMP.version.get("qemu")
        return (qemu["major"], qemu["minor"]) if qemu else ()

    def reset(self) -> None:
        self.events()
        self.execute("system_reset")
        deadline = Deadline(self.seconds)
        while not deadline.passed:
            events = {event["event"] for event in self.events()}
            if "SHUTDOWN" in events:
                raise KvmeterError(f"the VM at {self.name} shut down instead of resetting")
            if "RESET" in events:
                return
            time.sleep(0.02)
        raise KvmeterError(f"the VM at {self.name} did not reset within {self.seconds:g} s")

    def _close(self) -> None:
        with suppress(Exception):
            self._loop.run_until_complete(asyncio.wait_for(self._client.disconnect(), 1))
        tasks = asyncio.all_tasks(self._loop)
        for task in tasks:
            task.cancel()
        if tasks:
            self._loop.run_until_complete(asyncio.wait(tasks, timeout=1))
        self._loop.close()


@contextmanager
def qmp_over(connection: socket.socket, name: str, seconds: float) -> Iterator[Qmp]:
    session = Qmp(name, seconds)
    with connection:
        try:
            session._connect(connection)
            yield session
        finally:
            session._close()


@contextmanager
def open_qmp(path: Path, seconds: float = SILENCE_SECONDS) -> Iterator[Qmp]:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(seconds)
        try:
            connection.connect(os.fspath(path))
        except BlockingIOError:
            raise KvmeterError(
                f"{path} is busy: its monitor has other clients; use --domain if libvirt holds it"
            ) from None
        except ConnectionRefusedError:
            cause = "nothing listens there" if path.is_socket() else "it is not a socket"
            raise KvmeterError(f"cannot connect to {path}: {cause}; is the VM running?") from None
        except OSError as error:
            raise KvmeterError(f"cannot connect to {path}: {error.strerror or error}") from None
        with qmp_over(connection, str(path), seconds) as session:
            yield session
