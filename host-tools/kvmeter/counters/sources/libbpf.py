# SPDX-License-Identifier: GPL-2.0-or-later
"""Load and attach a BPF object through the system's libbpf.

Nothing is pinned. The kernel detaches the programs when our descriptors close, however we end.
"""

import ctypes
import functools
import os
from collections.abc import Collection, Mapping
from contextlib import ExitStack, suppress
from ctypes import byref, c_bool, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

_LOG_BYTES = 1 << 16
# Each function's result, and then its parameters.
_PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "bpf_link__destroy": (c_int, c_void_p),
    "bpf_map__fd": (c_int, c_void_p),
    "bpf_map__key_size": (c_uint32, c_void_p),
    "bpf_map__max_entries": (c_uint32, c_void_p),
    "bpf_map__set_initial_value": (c_int, c_void_p, c_char_p, c_size_t),
    "bpf_map__set_max_entries": (c_int, c_void_p, c_uint32),
    "bpf_map__value_size": (c_uint32, c_void_p),
    "bpf_map_delete_elem": (c_int, c_int, c_char_p),
    "bpf_map_lookup_batch": (c_int, c_int, *[c_void_p] * 6),
    "bpf_map_update_elem": (c_int, c_int, c_char_p, c_char_p, c_uint64),
    "bpf_object__close": (None, c_void_p),
    "bpf_object__find_map_by_name": (c_void_p, c_void_p, c_char_p),
    "bpf_object__load": (c_int, c_void_p),
    "bpf_object__next_program": (c_void_p, c_void_p, c_void_p),
    "bpf_object__open_mem": (c_void_p, c_char_p, c_size_t, c_void_p),
    "bpf_program__attach": (c_void_p, c_void_p),
    "bpf_program__name": (c_char_p, c_void_p),
    "bpf_program__set_autoload": (c_int, c_void_p, c_bool),
    "bpf_program__set_log_buf": (c_int, c_void_p, c_char_p, c_size_t),
    "libbpf_set_print": (c_void_p, c_void_p),
}


@functools.cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL("libbpf.so.1", use_errno=True)
    for name, (result, *parameters) in _PROTOTYPES.items():
        getattr(loaded, name).restype, getattr(loaded, name).argtypes = result, parameters
    loaded.libbpf_set_print(None)
    return loaded


def _call(name: str, *arguments: object) -> int:
    result: int | None = getattr(library(), name)(*arguments)
    if result is None or result < 0:
        raise OSError(number := ctypes.get_errno(), f"{name}: {os.strerror(number)}")
    return result


class BpfObject(ExitStack):
    """Opening it asks nothing of the kernel. A method that fails raises OSError."""

    def __init__(self, content: bytes) -> None:
        super().__init__()
        # libbpf keeps pointers to both.
        self._content, self._log = content, ctypes.create_string_buffer(_LOG_BYTES)
        self._object = _call("bpf_object__open_mem", content, len(content), None)
        self.callback(library().bpf_object__close, self._object)

    @property
    def verifier_log(self) -> str:
        return self._log.value.decode(errors="replace")

    def _map(self, name: str) -> int:
        return _call("bpf_object__find_map_by_name", self._object, name.encode())

    def set_constants(self, content: bytes) -> None:
        _call("bpf_map__set_initial_value", self._map(".rodata"), content, len(content))

    def set_entries(self, name: str, entries: int) -> None:
        _call("bpf_map__set_max_entries", self._map(name), entries)

    def programs(self) -> Mapping[str, int]:
        found, program = {}, None
        while program := library().bpf_object__next_program(self._object, program):
            found[library().bpf_program__name(program).decode()] = program
        return found

    def attach(self, names: Collection[str]) -> None:
        """Load these programs and no others, and attach them in this order."""
        programs = self.programs()
        for name, program in programs.items():
            _call("bpf_program__set_autoload", program, name in names)
            _call("bpf_program__set_log_buf", program, self._log, _LOG_BYTES)
        _call("bpf_object__load", self._object)
        for name in names:
            self.callback(library().bpf_link__destroy, _call("bpf_program__attach", programs[name]))

    def descriptor(self, name: str) -> int:
        return _call("bpf_map__fd", self._map(name))

    def store(self, name: str, key: bytes, value: bytes) -> None:
        _call("bpf_map_update_elem", self.descriptor(name), key, value, 0)

    def entries(self, name: str) -> bytes:
        """Each key of a hash table, followed by its value."""
        most, key_size, value_size = (
            _call(f"bpf_map__{what}", self._map(name))
            for what in ("max_entries", "key_size", "value_size")
        )
        keys, values = (ctypes.create_string_buffer(most * n) for n in (key_size, value_size))
        count, position = c_uint32(most), c_uint64()
        # This is how the kernel says that it has reached the end.
        with suppress(FileNotFoundError):
            places = (byref(position), keys, values, byref(count))
            _call("bpf_map_lookup_batch", self.descriptor(name), None, *places, None)
        columns = ((memoryview(keys), key_size), (memoryview(values), value_size))
        return b"".join(
            column[n * size : (n + 1) * size]
            for n in range(count.value)
            for column, size in columns
        )

    def delete(self, name: str, key: bytes) -> None:
        _call("bpf_map_delete_elem", self.descriptor(name), key)
