"""C functions that make a fixed list of calls, for work that cannot wait for the GIL.

A signal handler in C, and a thread that runs while another holds the GIL, must have no Python in
them, and this package has no compiled part. All that the two need is to call a few functions of
the C library in order. That takes the same few machine instructions for each call.

The standard library has no safe stand-in. A process has one `signal.set_wakeup_fd`, and asyncio
takes it. `faulthandler.register` reads half-built frames, and crashes about once in 2,000 signals.
"""

import ctypes
import mmap
import platform
import signal
import struct
import sys
from collections.abc import Sequence
from ctypes import c_long, c_size_t, c_void_p
from functools import cache
from typing import Any, NamedTuple


class NativeCall(NamedTuple):
    function: str | int  # a name in the C library, or an address
    first: int = 0
    second: int = 0
    until_zero: bool = False  # repeat the call until it returns 0


def _x86_64(calls: Sequence[NativeCall]) -> bytes:
    code = b"\xf3\x0f\x1e\xfa\x50"  # endbr64; push rax, which aligns the stack
    for call in calls:
        code += b"\x48\xbf" + struct.pack("<Q", call.first)  # mov rdi, first
        code += b"\x48\xbe" + struct.pack("<Q", call.second)  # mov rsi, second
        code += b"\x48\xb8" + struct.pack("<Q", _address(call.function))  # mov rax, function
        code += b"\xff\xd0"  # call rax
        if call.until_zero:
            code += b"\x85\xc0\x75\xdc"  # test eax, eax; jnz to this call's start
    return code + b"\x58\xc3"  # pop rax; ret


def _aarch64(calls: Sequence[NativeCall]) -> bytes:
    code = struct.pack("<I", 0xA9BF7BFD)  # stp x29, x30, [sp, -16]!
    for call in calls:
        code += struct.pack("<3I", 0x580000A0, 0x580000C1, 0x580000F0)  # ldr x0, x1, x16: see below
        code += struct.pack("<2I", 0xD63F0200, 0x14000007)  # blr x16; b past the three values
        code += struct.pack("<3Q", call.first, call.second, _address(call.function))
        if call.until_zero:
            code += struct.pack("<I", 0x35FFFEA0)  # cbnz w0, to this call's start
    return code + struct.pack("<2I", 0xA8C17BFD, 0xD65F03C0)  # ldp x29, x30, [sp], 16; ret


_ASSEMBLERS = {"x86_64": _x86_64, "aarch64": _aarch64}


@cache
def libc() -> Any:
    if sys.platform != "linux" or sys.maxsize < 1 << 32 or platform.machine() not in _ASSEMBLERS:
        raise OSError("this needs 64-bit Linux on x86 or ARM")
    library = ctypes.CDLL(None, use_errno=True)
    library.mmap.restype = c_long
    return library


def make_function(calls: Sequence[NativeCall]) -> int:
    """The address of a function that makes `calls`."""
    code = _ASSEMBLERS[platform.machine()](calls)
    address = allocate(len(code))
    ctypes.memmove(address, code, len(code))
    if libc().mprotect(c_void_p(address), c_size_t(len(code)), mmap.PROT_READ | mmap.PROT_EXEC):
        raise OSError(ctypes.get_errno(), "memory may not be made executable")
    return address


def start_thread(calls: Sequence[NativeCall]) -> None:
    """Make `calls` on a thread that Python does not know of, and that takes no signals."""
    function, thread = c_void_p(make_function(calls)), ctypes.byref(c_void_p())
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        if error := libc().pthread_create(thread, None, function, None):
            raise OSError(error, "a thread could not be started")
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def allocate(size: int) -> int:
    """Zeroed pages that are never freed, because such a thread outlives the interpreter."""
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    address: int = libc().mmap(None, c_size_t(size), access, flags, -1, c_long(0))
    if address == -1:
        raise OSError(ctypes.get_errno(), "memory could not be mapped")
    return address


def address_of(function: Any) -> int:
    """Of a function that `ctypes` has loaded or made."""
    return ctypes.cast(function, c_void_p).value or 0


def _address(function: str | int) -> int:
    return address_of(getattr(libc(), function)) if isinstance(function, str) else function
