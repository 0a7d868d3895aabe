"""Record the product's calls on the stand-in, and read the list of verified calls from README.md."""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
HOST_DIRECTORY = str(Path(__file__).parent)
PRODUCT_DIRECTORIES = tuple(str(ROOT / name) for name in ("CombinerSeg", "RuleExplorer", "Resources"))

recorded = set()


def record_call(owner, member):
    """Record `owner.member`, if the caller is product code and not a test."""
    frame = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(HOST_DIRECTORY):
        frame = frame.f_back
    if frame and frame.f_code.co_filename.startswith(PRODUCT_DIRECTORIES):
        recorded.add(f"{owner}.{member}")


def read_documented_calls():
    """Return the source that each `Class.member` of the tables was checked against."""
    text = Path(HOST_DIRECTORY, "README.md").read_text(encoding="utf-8")
    return {
        f"{owner}.{member}": source.strip()
        for owner, members, source in re.findall(r"^\| `([\w.]+)` \|([^|]*)\|([^|]*)\|$", text, re.M)
        for member in re.findall(r"`(\w+)`", members)
    }
