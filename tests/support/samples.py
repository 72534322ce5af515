"""Output captured from real tools, kept beside the checkout. Tests that read it skip where it is absent."""

import csv

from .base import CHECKOUT, Unavailable

ROOT = CHECKOUT.parent / "shared" / "samples"


def path(*parts):
    if not ROOT.is_dir():
        raise Unavailable("needs the captured samples, which are not beside this checkout")
    return ROOT.joinpath(*parts)


def read(*parts):
    return path(*parts).read_text(errors="replace")


def names(folder):
    """`folder/file` for each sample, for `parametrize`; empty where there are none."""
    return sorted(str(file.relative_to(ROOT)) for file in (ROOT / folder).rglob("*") if file.is_file())


def sources():
    """The rows of SOURCES.tsv, as dictionaries."""
    return list(csv.DictReader(read("SOURCES.tsv").splitlines(), delimiter="\t", quoting=csv.QUOTE_NONE))


def fixture(name):
    """The text of one of the project's own files in these formats, which are always there."""
    return (CHECKOUT / "tests/fixtures" / name).read_bytes().decode()
