import json

import feeding


def test_every_format_is_read_back_as_written(tmp_path):
    """The benchmark stops if a contender's frames differ from those written."""
    sizes = ["--frames", "20", "--rows", "8", "--cols", "16", "--repeats", "1"]
    feeding.main([*sizes, "--json", str(tmp_path / "report.json")])
    tables = json.loads((tmp_path / "report.json").read_text())["tables"]
    assert {title: len(rows) for title, rows in tables.items()} == {"1 thread": 5, "2 threads": 5}
