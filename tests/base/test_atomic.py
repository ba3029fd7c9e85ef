from lmextract.base import atomic_write


def test_atomic_write_uses_separate_temporary_file_per_writer(tmp_path):
    path = tmp_path / "a.jsonl"
    with atomic_write(path) as first_file:
        first_file.write(b"first")
        with atomic_write(path) as second_file:
            second_file.write(b"second")
        assert path.read_bytes() == b"second"
    assert path.read_bytes() == b"first"
    assert list(tmp_path.iterdir()) == [path]


def test_atomic_write_removes_temporary_file_of_dead_process(tmp_path):
    path = tmp_path / "a[1].jsonl"  # The name must not be read as a glob pattern.
    (tmp_path / f".{path.name}.99999999-00.draft").touch()
    with atomic_write(path):
        pass
    assert list(tmp_path.iterdir()) == [path]
