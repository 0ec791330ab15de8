# SPDX-License-Identifier: GPL-2.0-or-later
"""A blocking QMP session, in which every step has a deadline."""

import asyncio
import os
import socket
from collections.abc import Coroutine, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from qemu.qmp import ConnectError, ExecuteError, QMPClient, QMPError

from kvmeter.errors import KvmeterError

SILENCE_SECONDS = 5.0
_T = TypeVar("_T")


class RefusedError(KvmeterError):
    """QEMU understood the command, and would not carry it out."""


class NoSuchCommandError(RefusedError):
    pass


class DisconnectedError(KvmeterError):
    pass


class Qmp:
    def __init__(self, name: str, seconds: float) -> None:
        self.name = name
        self.seconds = seconds
        self._loop = asyncio.new_event_loop()
        self._client = self._loop.run_until_complete(self._new_client())

    @staticmethod
    async def _new_client() -> QMPClient:
        return QMPClient()

    def _wait(self, step: Coroutine[Any, Any, _T]) -> _T:
        return self._loop.run_until_complete(asyncio.wait_for(step, self.seconds))

    def _connect(self, connection: socket.socket) -> None:
        try:
            self._wait(self._client.connect(connection))
        except TimeoutError:
            raise KvmeterError(
                f"{self.name} gave no QMP greeting within {self.seconds:g} s: "
                "a monitor takes one client at a time, so give kvmeter one of its own"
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
            if error.error_class == "CommandNotFound":
                raise NoSuchCommandError(f"the QEMU at {self.name} has no {command}") from error
            raise RefusedError(f"{self.name}: {error}") from error
        except QMPError as error:
            raise DisconnectedError(f"{self.name} closed during {command}") from error

    def events(self) -> list[dict[str, Any]]:
        """The events that have come since the last call."""
        self._loop.run_until_complete(asyncio.sleep(0.001))
        return [dict(event) for event in self._client.events.clear()]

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
            raise KvmeterError(f"{path} is busy: its monitor has other clients") from None
        except ConnectionRefusedError:
            cause = "nothing listens there" if path.is_socket() else "it is not a socket"
            raise KvmeterError(f"cannot connect to {path}: {cause}; is the VM running?") from None
        except OSError as error:
            raise KvmeterError(f"cannot connect to {path}: {error.strerror or error}") from None
        with qmp_over(connection, str(path), seconds) as session:
            yield session
