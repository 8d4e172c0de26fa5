"""What replaces a file or a folder is open to no one whom the old one kept out."""

import os
import shutil
import stat
from pathlib import Path


def inherit(old: Path, new: Path) -> None:
    """Give `new` the mode, the access list and the group of `old`, if that exists."""
    if not old.exists():
        return
    # `copymode` would leave the access list behind, and give its mask to the whole group.
    shutil.copystat(old, new)
    os.utime(new)
    if (group := old.stat().st_gid) != new.stat().st_gid:
        try:
            os.chown(new, -1, group)
        except OSError:
            new.chmod(new.stat().st_mode & ~stat.S_IRWXG)


def narrow(path: Path, like: Path) -> None:
    """Take from others whatever `like` does not grant them."""
    path.chmod(path.stat().st_mode & (like.stat().st_mode | ~0o077))
