from asv_bench import figures

RUN = """A machine.

### small

| Operation | rlstore | cpprb | Ratio | Target | Result |
| --- | --: | --: | --: | --- | --- |
| sample | 2 µs | 6 µs | 3.00× | ≥ 4× cpprb's speed | **missed** |
| add | 1 µs |  |  |  |  |
"""


def test_an_empty_section_gets_every_row_and_no_target():
    page = figures.updated("# Figures\n\n### small\n\nWords.\n\n## Other\n", RUN)
    assert figures.tables(page)["small"] == [
        {"Operation": "sample", "rlstore": "2 µs", "cpprb": "6 µs", "Ratio": "3.00× cpprb's speed"},
        {"Operation": "add", "rlstore": "1 µs", "cpprb": "", "Ratio": ""},
    ]
    assert "Words.\n\n| Operation" in page and page.endswith("|\n\n## Other\n")


def test_a_table_keeps_its_choice_of_rows():
    old = "### small\n\n| Operation | rlstore |\n| --- | --: |\n| add | {} |\n| save | 5 s |\n"
    assert figures.updated(old.format("9 µs"), RUN) == old.format("1 µs")
