"""image.py NAME OUT.tar COMMAND...: an OCI image of static busybox, into which the host's programs can be mounted."""

import hashlib
import io
import json
import os
import platform
import subprocess
import sys
import tarfile
from pathlib import Path


def add(archive, path, content=b"", kind=tarfile.REGTYPE, link="", mode=0o755):
    entry = tarfile.TarInfo(path)
    entry.size, entry.type, entry.linkname, entry.mode = len(content), kind, link, mode
    archive.addfile(entry, io.BytesIO(content))


def root_filesystem():
    busybox = next(Path(os.environ["ROOT"], "deb").glob("**/bin/busybox"))
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as archive:
        for folder, mode in {"bin": 0o755, "etc": 0o755, "usr": 0o755, "tmp": 0o1777}.items():
            add(archive, folder, kind=tarfile.DIRTYPE, mode=mode)
        for folder in ("lib", "lib64"):
            add(archive, folder, kind=tarfile.SYMTYPE, link=f"usr/{folder}")
        add(archive, "etc/passwd", b"root:x:0:0::/tmp:/bin/sh\n", mode=0o644)
        add(archive, "bin/busybox", busybox.read_bytes())
        for applet in set(subprocess.check_output([busybox, "--list"], text=True).split()) - {"busybox"}:
            add(archive, f"bin/{applet}", kind=tarfile.SYMTYPE, link="busybox")
    return layer.getvalue()


def write_image(name, file, command):
    with tarfile.open(file, "w") as archive:

        def blob(kind, content):
            content = content if isinstance(content, bytes) else json.dumps(content).encode()
            digest = hashlib.sha256(content).hexdigest()
            add(archive, f"blobs/sha256/{digest}", content)
            return {
                "mediaType": f"application/vnd.oci.image.{kind}",
                "digest": f"sha256:{digest}",
                "size": len(content),
            }

        layer = blob("layer.v1.tar", root_filesystem())
        config = {
            "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
            "os": "linux",
            "config": {"Cmd": command, "Env": [f"PATH={sys.prefix}/bin:/bin:/usr/bin", "OMP_NUM_THREADS=1"]},
            "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
        }
        manifest = blob(
            "manifest.v1+json", {"schemaVersion": 2, "config": blob("config.v1+json", config), "layers": [layer]}
        )
        manifest["annotations"] = {"io.containerd.image.name": name}
        add(archive, "index.json", json.dumps({"schemaVersion": 2, "manifests": [manifest]}).encode())
        add(archive, "oci-layout", b'{"imageLayoutVersion": "1.0.0"}')


if __name__ == "__main__":
    write_image(sys.argv[1], sys.argv[2], sys.argv[3:])
