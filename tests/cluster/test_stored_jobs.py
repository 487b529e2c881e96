import json

import pytest

from tests.compatibility.releases import STORED

pytestmark = pytest.mark.cluster


def test_the_crd_keeps_every_field_of_the_jobs_that_earlier_releases_stored(team):
    """A dry run, so that the operator neither starts them nor answers with a status of its own."""
    team.kubectl("create", "-f", "-", stdin=json.dumps(_placeholder()))
    team.wait("stored", lambda status: status["phase"] == "Suspended")
    (live,) = team.items("trainingjobs")
    for file in STORED.glob("*/jobs/*.json"):
        stored = json.loads(file.read_text())
        for part, flags in (("spec", []), ("status", ["--subresource=status"])):
            command = ["replace", "--dry-run=server", "--validate=strict", *flags, "-o", "json", "-f", "-"]
            answer = json.loads(team.kubectl(*command, stdin=json.dumps(live | {part: stored[part]})))
            assert answer[part] == stored[part]


def _placeholder():
    return json.loads(next(STORED.glob("*/jobs/*-suspended.json")).read_text()) | {"metadata": {"name": "stored"}}
