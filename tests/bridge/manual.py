"""Applies the diffs that the manual shows."""

import re

from ..test_docs import ROOT, blocks


def patched(source, number):
    for hunk in blocks(ROOT / "docs" / "asyncio-and-threads.md", "diff")[number].split("@@\n"):
        old, new = ("".join(re.findall(rf"(?m)^[ {sign}](.*\n)", hunk)) for sign in "-+")
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    return source
