import time

# Only a test that fails waits this long. Pods share two cores with other tests, and each takes 15 s of one to start.
PATIENCE_SECONDS = 420


def wait_for(condition, seconds=PATIENCE_SECONDS, describe=lambda: ""):
    began = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, f"still waiting after {seconds} s\n{describe()}"
        time.sleep(0.4 if waited < 8 else 1)  # asking takes the cores from what is waited for
    return result
