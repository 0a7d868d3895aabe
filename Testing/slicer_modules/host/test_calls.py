"""This file runs last, so that it sees the calls that all other tests have recorded."""

import qt

import host
from CombinerSegLib.panel.widgets import create_label


def test_only_the_products_own_calls_are_recorded():
    qt.QRadioButton()
    create_label()
    assert "QLabel.wordWrap" in host.calls.recorded
    assert "QRadioButton.__init__" not in host.calls.recorded


def test_every_call_on_the_stand_in_is_listed_with_its_source():
    host.load_module(host.calls.ROOT / "CombinerSeg", "CombinerSeg")
    listed = {call for call, source in host.calls.read_documented_calls().items() if source}
    unlisted = sorted(host.calls.recorded - listed)
    assert not unlisted, f"check these against their source, and add them to host/README.md: {unlisted}"
