"""Loads the plain data of a pickle from elsewhere.

The `pickle` module is not used. Even with classes forbidden, a few bytes make it take gigabytes or overflow the stack.
"""

import struct
from typing import Any

MOST_ITEMS = 3_000_000  # besides references. An entry has about 45.
_DEEPEST, _MOST_SHARED_ITEMS = 32, 8
_BYTE, _WORD = struct.Struct("B"), struct.Struct("<I")
# The opcodes, as in `pickletools`.
_GET, _LONG_GET, _MARK, _LIST, _DICT, _STOP, _LONG = b"hj(]}.\x8a"
_APPEND, _APPENDS, _SET_ITEM, _SET_ITEMS, _TUPLE, _MEMOIZE = b"aesut\x94"
_NUMBERS = {
    ord("K"): _BYTE,
    ord("M"): struct.Struct("<H"),
    ord("J"): struct.Struct("<i"),
    ord("G"): struct.Struct(">d"),
}
_CONSTANTS = {ord("N"): None, 0x88: True, 0x89: False}
_TEXTS, _PUTS = {ord("X"): _WORD, 0x8C: _BYTE}, {ord("q"): _BYTE, ord("r"): _WORD}
_SHORT_TUPLES = {ord(")"): 0, 0x85: 1, 0x86: 2, 0x87: 3}
_HEADER_BYTES = {0x80: 1, 0x95: 8}


def load_plain(data: bytes) -> Any:
    """Return dicts with text keys, lists, text and numbers. Tuples become lists. Anything else raises ValueError."""
    try:
        value, shared = _run(data)
    except (IndexError, TypeError, AttributeError, UnicodeDecodeError, struct.error):
        raise ValueError("it is damaged" if data.endswith(b".") else "it is cut off") from None
    # A few references to nested containers could stand for billions of items. PyTorch shares only text and frames.
    for each in shared:
        items = each.values() if isinstance(each, dict) else each if isinstance(each, list) else ()
        if len(items) > _MOST_SHARED_ITEMS or any(isinstance(item, dict | list) for item in items):
            raise ValueError("its parts refer to one another, as no dump's do")
    return value


def _run(data: bytes) -> tuple[Any, list[Any]]:
    """Return the value, and the parts that it holds more than once. The most frequent opcodes come first."""
    stack: list[Any] = []
    outer: list[list[Any]] = []  # the stacks below each open mark
    memo: list[Any] = []
    fetched, at, count = set[int](), 0, 0
    while True:
        code = data[at]
        at += 1
        if code == _GET:
            stack.append(memo[index := data[at]])
            fetched.add(index)
            at += 1
        elif code == _LONG_GET:
            stack.append(memo[index := _WORD.unpack_from(data, at)[0]])
            fetched.add(index)
            at += 4
        elif (count := count + 1) > MOST_ITEMS:
            raise ValueError("it holds too many items")
        elif code == _MARK:
            outer.append(stack)
            stack = []
            if len(outer) > _DEEPEST:
                raise ValueError("it is nested too deeply")
        elif code in (_LIST, _DICT):
            stack.append([] if code == _LIST else {})
        elif code == _APPENDS:
            items, stack = stack, outer.pop()
            stack[-1].extend(items)
        elif form := _NUMBERS.get(code):
            stack += form.unpack_from(data, at)
            at += form.size
        elif code in _CONSTANTS:
            stack.append(_CONSTANTS[code])
        elif code == _LONG and (size := data[at]) <= 9:
            stack.append(int.from_bytes(data[at + 1 : at + 1 + size], "little", signed=True))
            at += 1 + size
        elif code in (_SET_ITEMS, _SET_ITEM):
            items, stack = (stack, outer.pop()) if code == _SET_ITEMS else (_take(stack, 2), stack)
            stack[-1].update(zip(map(str.__str__, items[::2]), items[1::2], strict=False))
        elif code in _SHORT_TUPLES or code == _TUPLE:
            items, stack = (stack, outer.pop()) if code == _TUPLE else (_take(stack, _SHORT_TUPLES[code]), stack)
            stack.append(items)
        elif form := _TEXTS.get(code):
            start = at + form.size
            at = start + form.unpack_from(data, at)[0]
            stack.append(data[start:at].decode(errors="replace"))
        elif code == _MEMOIZE or ((form := _PUTS.get(code)) and form.unpack_from(data, at)[0] == len(memo)):
            memo.append(stack[-1])
            at += form.size if form else 0
        elif code == _APPEND:
            stack[-2].append(stack.pop())
        elif code in _HEADER_BYTES:
            at += _HEADER_BYTES[code]
        elif code == _STOP and len(stack) == 1 and not outer:
            return stack[0], [memo[index] for index in fetched]
        else:
            raise ValueError(f"it is damaged, or holds more than plain data, at byte {at - 1:,}")


def _take(stack: list[Any], count: int) -> list[Any]:
    return [stack.pop() for _ in range(count)][::-1]
