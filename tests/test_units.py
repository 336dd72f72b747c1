from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lora_cache.errors import InvalidArgumentError
from lora_cache.units import format_bytes, format_exact, parse_size

UNITS = {"B": 1, "kB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}
UNITS |= {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40, "Gi": 2**30}


def parse(size, whole=1000):
    return parse_size(size, "--flag", token_bytes=32768, whole_bytes=lambda: whole)


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (39976960, 39976960),
        ("39976960", 39976960),
        ("39_976_960", 39976960),
        ("19,537,920,000", 19537920000),
        ("1,024 bytes", 1024),
        ("10,000tokens", 327680000),
        (1e9, 10**9),
        (0.45 * 2**30, 483183820),
        ("0", 0),
        ("100MiB", 104857600),
        ("1.5 GB", 1500000000),
        ("8gib", 8589934592),
        (" .5\tKiB\n", 512),
        ("4.35MB", 4350000),  # a float product is one byte short
        ("10000tokens", 327680000),
        ("1 Token", 32768),
        ("45%", 450),
        ("0.15 %", 1),
        ("100%", 1000),
    ],
)
def test_spellings(size, expected):
    assert parse(size) == expected


@pytest.mark.parametrize(
    ("size", "hint"),
    [
        ("0.9", "90% or 0.9GiB"),
        (0.9, "90% or 0.9GiB"),
        ("1.0", "100% or 1.0GiB"),
        ("7.5", "7.5% or 7.5GiB"),
        ("512.5", "mean 512.5GiB"),
        ("8G", "8GiB .* or 8GB"),
        ("101%", "at most 100%"),
        ("1.5tokens", "whole"),
        *((size, "100MiB") for size in ("", "-1", -1, "GiB", "1,5GB", "1e9", "nan", "1 parsec", "²", True, None)),
        *((size, "100MiB") for size in ("1,500GB", "0,9", "1,000%", "12,34,567")),
        pytest.param("9" * 5000, "100MiB", id="huge"),
    ],
)
def test_refusals_name_the_flag_and_a_spelling(size, hint):
    with pytest.raises(InvalidArgumentError, match=f"^--flag cannot be .*{hint}"):
        parse(size)


@pytest.mark.parametrize("size", ["50%", "16tokens"])
def test_relative_sizes_need_something_to_relate_to(size):
    with pytest.raises(InvalidArgumentError, match="write bytes"):
        parse_size(size)


@given(
    st.integers(0, 10**15),
    st.sampled_from(list(UNITS)),
    st.sampled_from(["", " "]),
    st.sampled_from([str, str.upper, str.lower]),
)
def test_units_are_exact(thousandths, unit, space, case):
    size = f"{thousandths // 1000}.{thousandths % 1000:03}{space}{case(unit)}"
    assert parse(size) == thousandths * UNITS[unit] // 1000


@given(st.integers(0, 10000), st.integers(0, 2**62))
def test_a_share_and_its_rest_never_exceed_the_whole(hundredths, whole):
    share, rest = (parse(f"{part // 100}.{part % 100:02}%", whole) for part in (hundredths, 10000 - hundredths))
    assert share == int(Fraction(hundredths, 10000) * whole)
    assert whole - 1 <= share + rest <= whole


@given(st.text() | st.text("0123456789._%-+ eEkKiIbBgG", max_size=8))
def test_any_text_is_a_size_or_a_clear_refusal(text):
    try:
        size_bytes = parse(text)
    except InvalidArgumentError as error:
        assert repr(text) in str(error)
    else:
        assert type(size_bytes) is int and size_bytes >= 0


@given(st.integers(0, 2**62))
def test_what_is_printed_can_be_typed(size_bytes):
    assert abs(parse(format_bytes(size_bytes)) - size_bytes) <= 0.05 * size_bytes


def test_formats():
    assert [format_bytes(size) for size in (0, 1023, 1572864, 2**30 - 1)] == ["0 B", "1023 B", "1.5 MiB", "1 GiB"]
    assert [format_exact(size) for size in (1, 1572864)] == ["1 byte", "1,572,864 bytes (1.5 MiB)"]
    assert format_bytes(10**400).endswith(" PiB")
