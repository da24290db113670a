"""The table writer."""

import html
import re

import pytest
from markdown_it import MarkdownIt

from mnmt.support.tables import Cell, Table, as_latex

TABLE = Table("BLEU", ["Model", "de→fr"], [["模型", Cell("18.4", mark="†", bold=True)], ["pt_BR", "2.0 ± 0.1"]])


def test_text_lines_up_the_digits():
    assert TABLE.text().splitlines() == [
        "BLEU",
        "",
        "Model        de→fr",
        "-------  ----------",
        "模型          18.4†",
        "pt_BR    2.0 ± 0.1",
    ]


def test_markdown():
    assert TABLE.markdown().splitlines() == [
        "BLEU:",
        "",
        "| Model   |     de→fr |",
        "|:--------|----------:|",
        "| 模型    | **18.4**† |",
        "| pt_BR   | 2.0 ± 0.1 |",
    ]


def test_latex():
    lines = [" ".join(line.split()) for line in TABLE.latex().splitlines()]
    assert lines[2:9] == [
        r"\begin{tabular}{lr}",
        r"\toprule",
        r"Model & de$\rightarrow$fr \\",
        r"\midrule",
        r"模型 & \textbf{18.4}\rlap{\textsuperscript{\textdagger{}}} \\",
        r"pt\_BR & 2.0 $\pm$ 0.1 \\",
        r"\bottomrule",
    ]


def test_a_row_may_lack_cells():
    table = Table.from_dicts("", [{"a": "1"}, {"b": "2"}], missing="-")
    assert (table.headings, table.rows) == (["a", "b"], [["1", "-"], ["-", "2"]])


@pytest.mark.parametrize(
    "name", ["a|b", r"a\|b", "*x*", "_x_", "__init__", "<b>x</b>", "[x](y)", "`x`", "&amp;", "~~x~~", "a\nb", "x\\"]
)
def test_a_name_stays_text_in_markdown(name):
    page = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(Table("", "ab", [[name, "1"]]).markdown())
    cells = re.findall("<td[^>]*>(.*?)</td>", page)
    assert "<" not in cells[0]
    assert list(map(html.unescape, cells)) == [name.replace("\n", " "), "1"]


def test_a_name_stays_text_in_latex():
    assert as_latex(r"[1] 5% a&b_{c} \x --#$") == r"{[}1{]} 5\% a\&b\_\{c\} \textbackslash{}x -{}-\#\$"
