"""Where a row's image paths may lead."""

import os
import posixpath
from dataclasses import dataclass

from trainmaster_trainer.storage.paths import StoragePath


@dataclass(frozen=True)
class ImagePaths:
    folder: StoragePath  # what they are relative to
    roots: tuple[StoragePath, ...]  # what they must stay within

    def find(self, name: str) -> StoragePath | None:
        """None if it leads outside, also by a link."""
        name = name.removeprefix("file://").replace("\\", "/")
        for root in self.roots:
            if "://" in name:
                is_alike, path = name.startswith(f"{root.location}/"), root.path + name.removeprefix(root.location)
            else:
                is_alike, path = type(root) is type(self.folder), posixpath.join(self.folder.path, name)
            real = os.path.realpath if root.is_local else posixpath.normpath
            if (
                is_alike
                and "\0" not in path
                and (path := real(path)).startswith(top := f"{real(root.path)}/".replace("//", "/"))
            ):
                return type(root)(path, f"{root.location}/{path.removeprefix(top)}")
        return None
