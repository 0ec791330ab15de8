# SPDX-License-Identifier: GPL-2.0-or-later
"""kvmeter top: follow VMs as they come and go, and draw their latest intervals in a terminal."""

import curses
import os
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace

from kvmeter.attribution.running import CodeSampler
from kvmeter.attribution.wishes import CodeWishes
from kvmeter.counters.live import Reading, Selection, Vm
from kvmeter.counters.readings import Readers, intervals
from kvmeter.counters.tracers import Wishes
from kvmeter.errors import KvmeterError
from kvmeter.monitor.top_screen import SORT_KEYS, Readings, Screen, Style, View

# A VM that has gone is shown as down for this long, so that whoever is watching sees it.
_LINGER_SECONDS = 10
_KEY_WAIT_MS = 200
_ATTRIBUTES = {
    Style.PLAIN: curses.A_NORMAL,
    Style.HEADING: curses.A_REVERSE,
    Style.CHOSEN: curses.A_BOLD,
}


class Watch:
    """Keeps the latest interval of each VM at hand. Its threads run until the program ends."""

    def __init__(
        self, selection: Selection, seconds: float, wishes: Wishes, code: CodeWishes | None = None
    ) -> None:
        self._selection, self._seconds, self._wishes = selection, seconds, wishes
        self._code = code or CodeWishes()
        # The VM whose code is on the screen. No other is traced for that.
        self.code_of: str | None = None
        self._listed_at: dict[str, float] = {}
        self._vms: dict[str, Vm] = {}
        self._latest: dict[str, Reading] = {}
        self._has_worked = False
        threading.Thread(target=self._discover, daemon=True).start()

    def latest(self) -> Readings:
        """A VM whose first interval has not ended has None."""
        return {name: self._latest.get(name) for name in self._listed_at}

    def doubt(self) -> str | None:
        """Why there may be more VMs than are shown."""
        return str(self._selection.failure or "") or self._selection.doubt

    def obstacle(self) -> str | None:
        """Why there has been nothing to show, once everything has been tried."""
        readings = list(self.latest().values())
        if self._has_worked or None in readings:
            return None
        failures = [self._selection.failure, *(reading.error for reading in readings if reading)]
        return next((str(failure) for failure in failures if failure), None)

    def _discover(self) -> None:
        readers = Readers(self._follow)
        while True:
            vms, now = self._selection.vms(), time.monotonic()
            recent = {
                name: at for name, at in self._listed_at.items() if now - at < _LINGER_SECONDS
            }
            self._listed_at = recent | {vm.name: now for vm in vms}
            self._vms = {vm.name: vm for vm in vms}
            readers.start(vms)
            time.sleep(max(self._seconds, 1))

    def _follow(self, vm: Vm) -> None:
        wishes = self._selection.narrowed(self._wishes)
        sampler = CodeSampler(vm, self._code, code_is_optional=True, **wishes)
        sampler.by_code = vm.name == self.code_of
        for reading in intervals(sampler, self._seconds):
            sampler.by_code = vm.name == self.code_of
            self._has_worked |= reading.snapshot is not None
            self._latest[vm.name] = reading
            if vm.name not in self._listed_at:
                del self._latest[vm.name]
                return
            # A VM that has restarted has another process, which gets a thread of its own.
            if self._vms.get(vm.name, vm) is not vm:
                return


def _draw(window: curses.window, screen: Screen) -> None:
    height, width = window.getmaxyx()
    window.erase()
    for row, (text, style) in enumerate(screen.lines(width, height)):
        # curses fails after it writes the last cell, and if the window has just shrunk.
        with suppress(curses.error):
            encodable = text.encode(window.encoding, "replace").decode(window.encoding)
            window.addstr(row, 0, encodable, _ATTRIBUTES[style])
    window.refresh()


def _after_key(key: int, view: View, screen: Screen) -> View:
    if key == ord("s"):
        return replace(view, sort=SORT_KEYS[(SORT_KEYS.index(view.sort) + 1) % len(SORT_KEYS)])
    if key == ord("r"):
        return replace(view, reverse=not view.reverse)
    if key in (ord("c"), ord("\n")):
        return replace(view, vm=screen.vm, by_code=not view.by_code, reason=None)
    if key == ord("n"):
        return screen.step_reason()
    if step := {curses.KEY_UP: -1, ord("k"): -1, curses.KEY_DOWN: 1, ord("j"): 1}.get(key):
        return screen.step_vm(step)
    if step := {curses.KEY_LEFT: -1, ord("h"): -1, curses.KEY_RIGHT: 1, ord("l"): 1}.get(key):
        return screen.step_vcpu(step)
    return view


def _run(window: curses.window, watch: Watch, view: View) -> None:
    with suppress(curses.error):
        curses.use_default_colors()
    with suppress(curses.error):
        curses.curs_set(0)
    window.timeout(_KEY_WAIT_MS)
    shown = None
    key = curses.ERR
    # A terminal that has hung up gives no keys, and does not wait for them either.
    while key not in (ord("q"), ord("Q")) and sys.stdin.isatty():
        if obstacle := watch.obstacle():
            raise KvmeterError(obstacle)
        latest = watch.latest(), watch.doubt()
        if latest != shown or key != curses.ERR:
            shown, screen = latest, Screen(latest[0], view, latest[1])
            watch.code_of = screen.vm if view.by_code else None
            _draw(window, screen)
        key = window.getch()
        view = _after_key(key, view, screen)


def top(
    selection: Selection, interval: float, sort: str, wishes: Wishes, code: CodeWishes | None = None
) -> None:
    instead = "use kvmeter stat --interval 1 --count 0"
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise KvmeterError(f"top needs a terminal: {instead}")
    capable = False
    with suppress(curses.error):
        curses.setupterm()
        capable = bool(curses.tigetstr("cup"))
    if not capable:
        terminal = os.environ.get("TERM", "")
        raise KvmeterError(f"top cannot draw on TERM={terminal}: set it, or {instead}")
    # curses would take these for the size, even after a resize.
    for name in ("LINES", "COLUMNS"):
        os.environ.pop(name, None)
    curses.wrapper(_run, Watch(selection, interval, wishes, code), View(sort, by_code=bool(code)))
