"""Writing over a user's file, as export, report and check-upgrade do."""

import os
import struct

import pytest

from autogemm.cli import output
from autogemm.errors import AutogemmError

ACL = "system.posix_acl_access"
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


@pytest.fixture
def file(tmp_path):
    mask = os.umask(0o022)
    (tmp_path / "old").write_bytes(b"old")
    yield tmp_path / "old"
    os.umask(mask)


def mode(path):
    return path.stat().st_mode & 0o777


@pytest.mark.parametrize("kept", [0o600, 0o640, 0o666, 0o755])
@pytest.mark.parametrize("is_linked", [False, True])
def test_the_mode_and_a_symlink_stay(file, kept, is_linked):
    file.chmod(kept)
    os.utime(file, (0, 0))
    (link := file.with_name("link")).symlink_to(file.name)
    output.save(link if is_linked else file, b"new")
    assert (file.read_bytes(), mode(file), link.is_symlink()) == (b"new", kept, True)
    assert file.stat().st_mtime > 0
    assert sorted(os.listdir(file.parent)) == ["link", "old"]


def test_a_new_file_follows_the_umask_even_through_a_symlink(file):
    os.umask(0o027)
    (link := file.with_name("link")).symlink_to("new")
    output.save(link, b"new")
    assert (link.is_symlink(), mode(file.with_name("new"))) == (True, 0o640)


@needs_root
def test_the_owner_and_group_stay(file):
    os.chown(file, 12345, 23456)
    output.save(file, b"new")
    assert (file.stat().st_uid, file.stat().st_gid) == (12345, 23456)


@needs_root
def test_a_group_that_cannot_be_kept_leaves_its_rights_to_no_other(file, monkeypatch):
    def refuse(*_):
        raise PermissionError

    os.chown(file, -1, 23456)
    file.chmod(0o660)
    monkeypatch.setattr(os, "chown", refuse)
    output.save(file, b"new")
    assert mode(file) == 0o600


def test_an_access_list_is_the_old_files_and_not_the_folders(file):
    entries = [(1, 6, -1), (2, 4, 12345), (4, 0, -1), (16, 4, -1), (32, 0, -1)]  # user 12345 may read
    listed = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(file.parent, "system.posix_acl_default", listed)
    except OSError:
        pytest.skip("this disk has no access lists")
    output.save(file, b"new")
    assert ACL not in os.listxattr(file)
    os.setxattr(file, ACL, listed)
    output.save(file, b"newer")
    assert os.getxattr(file, ACL) == listed


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write anything")
def test_a_write_protected_file_is_refused(file):
    file.chmod(0o444)
    with pytest.raises(AutogemmError, match="Permission denied"):
        output.save(file, b"new")
    assert file.read_bytes() == b"old"


def test_a_loop_of_symlinks_is_refused(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(AutogemmError, match=r"cannot write .*symbolic links"):
        output.save(tmp_path / "loop", b"new")
