"""Stands in for a signal, at a chosen instruction."""

import dis
import sys

# These only compute values, and they are most of the instructions.
_PURE = ("/numpy/", "/gymnasium/", "/wire/", "/trajectory/", "/shortcut.py")
_PURE += ("/layout.py", "/values.py", "/whole.py", "/vector/steps.py", "/dataclasses.py")
_PURE += ("/hypothesis/", "/jax/")  # their callbacks, which any garbage collection runs
# These touch only their own frame, so a handler does the same just before one and just after it.
_LOCAL = ("LOAD_FAST", "STORE_FAST", "LOAD_CONST", "LOAD_GLOBAL", "LOAD_METHOD", "BUILD_", "POP_")
_LOCAL += ("JUMP", "PRECALL", "KW_NAMES", "PUSH_NULL", "COPY", "SWAP", "BINARY_OP", "UNPACK_")


def run_with_handler(function, instruction, handler, *, skip_local=False):
    """Call `function`, and `handler` before that instruction of it. False if it has fewer."""
    left = instruction

    def trace(frame, event, _):
        nonlocal left
        if event == "call":
            if left < 0 or any(name in frame.f_code.co_filename for name in _PURE):
                return None
            frame.f_trace = trace  # first, or Python 3.13 and later ignore the next line
            frame.f_trace_opcodes = True
        elif event == "opcode" and not (skip_local and _is_local(frame)):
            left -= 1
            if left == -1:
                handler()
        return trace

    before = sys.gettrace()
    sys._getframe().f_trace_opcodes = True  # Python 3.12 needs this before `settrace`
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(before)
    return left < 0


def _is_local(frame):
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith(_LOCAL)


def ctrl_c(*_):
    raise KeyboardInterrupt
