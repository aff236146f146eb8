"""The sources read the table of src/core/formats.h, so that a new format is handled or refused."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
CPP = {".h", ".cuh", ".cpp", ".cu"}
MEMBER = r"\b(?:Format|CodeKind|ScaleKind|OffsetKind)::\w+"


def sources(suffixes):
    paths = [path for top in ("include", "src", "python") for path in (ROOT / top).rglob("*")]
    found = {str(p.relative_to(ROOT)): p.read_text() for p in paths if p.suffix in suffixes}
    assert "src/core/formats.h" in found
    return found


def without_comments(text):
    return re.sub(r"//[^\n]*|/\*.*?\*/", "", text, flags=re.DOTALL)


def has_default_over_formats(text):
    """Whether one pair of braces directly holds a format's `case` and a `default`."""
    labels = [set()]
    for token in re.findall(rf"[{{}}]|\bdefault\s*:|\bcase\s+\S*?{MEMBER}", without_comments(text)):
        if token == "{":
            labels.append(set())
        elif token != "}":
            labels[-1].add(token.startswith("case"))
        elif labels.pop() == {True, False}:
            return True
    return False


def compares_formats_by_order(text):
    """clang-format puts spaces around a comparison, and none inside a template's brackets."""
    return bool(re.search(rf"\s[<>]=?\s+{MEMBER}|{MEMBER}\s+[<>]=?\s", without_comments(text)))


@pytest.mark.parametrize(
    ("rule", "wrong", "right"),
    [
        (
            has_default_over_formats,
            "switch (f) { case turnout::Format::int4: { a(); } default: b(); }",
            "switch (f) { case Format::int4: switch (t) { case DType::int8: default: b(); } }",
        ),
        (compares_formats_by_order, "if (f <= Format::float16) a();", "Fp4<Format::mxfp4> a;"),
    ],
    ids=["default", "order"],
)
def test_no_code_takes_a_new_format_for_an_old_one(rule, wrong, right):
    assert rule(wrong) and not rule(right)
    assert [name for name, text in sources(CPP).items() if rule(text)] == []


def test_one_format_is_named_in_few_files():
    """NVFP4 has the most peculiarities, so it stands for what a new format would touch."""
    naming = [
        name
        for name, text in sources(CPP | {".py", ".txt", ".cmake", ".slang"}).items()
        if "nvfp4" in text.lower() and not name.startswith("python/turnout/_bench/")
    ]
    assert "src/core/formats.h" in naming
    assert len(naming) <= 10, naming
