import pytest

from gpuflow import InputError
from gpuflow.io.exporters.target import Target


def test_files_appear_together_once_the_export_has_succeeded(tmp_path):
    with Target(tmp_path / "out", overwrite=False) as target:
        for name in ("a.csv", "cut 1/a.csv"):
            target.file(name).write_text(name)
        assert not (tmp_path / "out").exists()
    assert [file.read_text() for file in target.files] == ["a.csv", "cut 1/a.csv"]
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize("name", ["../up.csv", "/root.csv", "", "a.csv", "old.csv", "old.csv/b"])
def test_a_refused_name_leaves_everything_as_it_was(tmp_path, name):
    (tmp_path / "old.csv").write_text("old")

    def export():
        with Target(tmp_path, overwrite=False) as target:
            target.file("a.csv").write_text("new")
            target.file(name)

    with pytest.raises(InputError):
        export()
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old.csv": "old"}
