"""Counts the items of an encoded protobuf message without decoding it.

Protobuf would hold the GIL while it built millions of items, at up to 25 times the size of their bytes.
"""

from collections import Counter

from google.protobuf.message import DecodeError, Message

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # This gives the size of a value of each other wire type.
_CONTINUATION_BYTES = bytes(range(0x80, 0x100))


def find_long_list(encoded: bytes, empty: Message, most: int) -> str | None:
    """Returns the name of a field that has more than `most` items, if there is one. `empty` gives the type."""
    counts: Counter[str] = Counter()

    def walk(at: int, end: int, message: Message) -> str | None:
        fields = message.DESCRIPTOR.fields_by_number
        while at < end:
            tag, at = _read_varint(encoded, at)
            field, wire_type, items = fields.get(tag >> 3), tag & 7, 1
            name = field.name if field else "unknown fields"
            if wire_type == _VARINT:
                _, at = _read_varint(encoded, at)
            elif wire_type == _LENGTH_DELIMITED:
                size_bytes, start = _read_varint(encoded, at)
                at = start + size_bytes
                if field and field.type == field.TYPE_UINT32:  # In a packed list, each number has one last byte.
                    items += len(encoded[start:at].translate(None, _CONTINUATION_BYTES))
                elif (
                    field and isinstance(inner := getattr(message, name), Message) and (long := walk(start, at, inner))
                ):
                    return long
            elif wire_type in _FIXED_BYTES:
                at += _FIXED_BYTES[wire_type]
            else:
                raise DecodeError(f"wire type {wire_type} is not supported")
            counts[name] += items
            if counts[name] > most:
                return name
        if at > end:
            raise DecodeError("a field is cut short")
        return None

    return walk(0, len(encoded), empty)


def _read_varint(encoded: bytes, start: int) -> tuple[int, int]:
    """Returns the number, and where it ends."""
    value = 0
    for index, byte in enumerate(encoded[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise DecodeError("a number is cut short")
