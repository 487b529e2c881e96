"""On PYTHONPATH, this puts hooks into the ranks that a real supervisor starts. See `with_faults`."""

import json
import os
import sys

if "trainmaster_trainer.run.rank" in sys.orig_argv:
    from tests.support import hooks
    from trainmaster_trainer.runtime import channel

    parse = channel.LaunchOptions.model_validate_json

    def install_hooks(text):
        options, attempt = parse(text), json.loads(os.environ["TRAINMASTER_ASSIGNMENT"])["attempt"]
        faults = json.loads(os.environ["TEST_FAULTS"])
        for name, *arguments in (*faults.get("*", ()), *faults.get(f"{attempt}.{options.restarts}", ())):
            getattr(hooks, name)(*arguments)
        return options

    channel.LaunchOptions.model_validate_json = install_hooks
