from pathlib import Path

import pytest

STORED = Path(__file__).parent / "stored"
LAST_RELEASE = "5061f2c"
STOPPED_AFTER = 3  # steps, in the runs that are half done


def stored_jobs(pattern):
    files = sorted(STORED.glob(f"*/jobs/{pattern}.json"))
    assert files
    return pytest.mark.parametrize("file", files, ids=[f"{file.parents[1].name}-{file.stem}" for file in files])
