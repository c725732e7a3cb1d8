import os

import pytest

from rayscreen.system.files import replacing, write_atomically


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path):
    write_atomically(path := tmp_path / "file", b"o", b"ld")
    with pytest.raises(KeyboardInterrupt), replacing(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


def test_an_error_names_the_file_that_was_asked_for(tmp_path):
    with pytest.raises(FileNotFoundError, match="wanted"):
        write_atomically(tmp_path / "absent" / "wanted", b"")


def test_a_private_file_stays_private_and_a_link_stays_a_link(tmp_path):
    (path := tmp_path / "file").touch(mode=0o600)
    (link := tmp_path / "link").symlink_to(path)
    write_atomically(link, b"new")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o600)


def test_a_pipe_is_written_to(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_atomically(pipe, b"through")
        assert reader.read() == b"through"


@pytest.mark.parametrize("mode", ["ab", "r+b"])
@pytest.mark.parametrize("through_a_link", [False, True])
def test_an_open_descriptor_is_written_where_it_stands(tmp_path, mode, through_a_link):
    (path := tmp_path / "all").write_bytes(b"old ")
    with path.open(mode, buffering=0) as file:
        file.seek(0, os.SEEK_END)
        name = f"/dev/fd/{file.fileno()}"
        (link := tmp_path / "link").symlink_to(name)
        write_atomically(link if through_a_link else name, b"new ")
        file.write(b"later")
    assert path.read_bytes() == b"old new later"


def test_a_loop_of_links_is_an_error_that_names_it(tmp_path):
    (loop := tmp_path / "loop").symlink_to(loop)
    with pytest.raises(OSError, match=r"symbolic links: .*loop"):
        write_atomically(loop, b"")


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write to any file")
def test_a_write_protected_file_is_kept(tmp_path):
    (path := tmp_path / "file").touch(mode=0o400)
    with pytest.raises(PermissionError):
        write_atomically(path, b"new")
    assert path.read_bytes() == b""
