import csv
import io

from hypothesis import given, settings
from hypothesis import strategies as st

from hypercombiner.utils.tables import escape_formula


@settings(max_examples=300)
@given(st.text('=+-@\uff1d;,"\t\r\n a', max_size=8), st.sampled_from(",;\t"))
def test_no_cell_is_a_formula_under_any_delimiter(text, delimiter):
    csv.writer(table := io.StringIO(newline="")).writerow(["case", escape_formula(text), "end"])
    table.seek(0)
    cells = [cell for row in csv.reader(table, delimiter=delimiter) for cell in row]
    assert not [cell for cell in cells if cell.lstrip().startswith(tuple("=+-@\uff1d"))]
    assert escape_formula(text).replace("'", "") == text


def test_numbers_and_plain_text_are_unchanged():
    cells = [-1.5, None, "ProstateX-0001", "DWI or ADC; b = 1400"]
    assert list(map(escape_formula, cells)) == cells
