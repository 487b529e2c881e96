"""Real servers give the report's answers for a tuned chat model, and stop at the end of its turn."""

import contextlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support.jobs import manifest
from tests.support.paths import ROOT, TRAINMASTER, path_with_vllm
from tests.support.waiting import wait_for
from trainmaster.api.documents import load_documents
from trainmaster.local.processes import reserve_port

pytestmark = [pytest.mark.acceptance, pytest.mark.slow, pytest.mark.timeout(1800)]
TEMPLATE = "{% for m in messages %}{{ m.role }}\n{{ m.content }}{{ eos_token }}{% endfor %}"
TEMPLATE += "{{ 'assistant\\n' if add_generation_prompt }}"


def tuned(folder, source, rate, template=None, lora=None):
    data = {"train": [{"source": str(ROOT / "examples/tutorial/chats.jsonl")}], "validationFraction": 0.1}
    job = manifest(
        lora=lora,
        optimizer={"learningRate": rate},
        model={"source": f"hf://{source}"},
        data=data | {"chatTemplate": template},
        training={"epochs": 2, "globalBatchSize": 8},
        checkpoints={"enabled": False},
        evaluation={"generate": {"maxNewTokens": 40}},
    )
    (folder / "job.yaml").write_text(json.dumps(job))
    subprocess.run([TRAINMASTER, "run", folder / "job.yaml", f"--volume=models={folder}"], check=True)
    return folder


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return tuned(tmp_path_factory.mktemp("whole"), "HuggingFaceTB/SmolLM2-135M-Instruct", 1e-4)


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    """Its base has no template, so a server must take the adapter's."""
    return tuned(tmp_path_factory.mktemp("adapter"), "HuggingFaceTB/SmolLM2-135M", 2e-3, TEMPLATE, lora={})


@contextlib.contextmanager
def serving(command, **options):
    with reserve_port() as reserved:
        port = reserved.getsockname()[1]
    process = psutil.Popen([*command, "--host", "127.0.0.1", "--port", str(port)], **options)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False) as client:

            def is_ready():
                assert process.poll() is None, "the server has ended"
                with contextlib.suppress(httpx.TransportError):
                    return client.get("/health").is_success

            wait_for(is_ready, 400)
            yield client
    finally:
        for each in (*(process.children(recursive=True) if process.poll() is None else ()), process):
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()


def assert_gives_the_reports_answers(client, folder):
    evaluation = json.loads((folder / "demo/evaluation.json").read_text())
    assert (len(evaluation["samples"]) > 4, evaluation["cutAnswers"]["after"]) == (True, 0)
    for sample in evaluation["samples"]:
        turns = re.findall(r"(user|assistant)\n(.*?)<\|", sample["prompt"], re.DOTALL)
        messages = [{"role": role, "content": text} for role, text in turns]
        body = {"model": "demo", "messages": messages, "temperature": 0, "max_tokens": 80}
        (choice,) = client.post("/v1/chat/completions", json=body).raise_for_status().json()["choices"]
        assert (choice["message"]["content"].strip(), choice["finish_reason"]) == (sample["after"], "stop")
    print(f"{len(evaluation['samples'])} answers are the report's")


def test_llama_cpp(whole):
    if not (named := os.environ.get("TRAINMASTER_TEST_LLAMA_CPP")):
        pytest.skip("set TRAINMASTER_TEST_LLAMA_CPP to a folder with llama-server and convert_hf_to_gguf.py")
    folder, file = Path(named), whole / "tuned.gguf"
    converter = [sys.executable, folder / "convert_hf_to_gguf.py", whole / "demo/model"]
    subprocess.run([*converter, "--outtype", "f32", "--outfile", file], check=True)
    with serving([folder / "llama-server", "-m", file]) as client:
        assert_gives_the_reports_answers(client, whole)


@pytest.mark.skipif(not os.environ.get("TRAINMASTER_TEST_VLLM"), reason="set TRAINMASTER_TEST_VLLM for a real vLLM")
@pytest.mark.parametrize("kind", ["whole", "adapter"])
def test_vllm_as_deploy_starts_it(request, kind):
    folder = request.getfixturevalue(kind)
    printed = subprocess.check_output([TRAINMASTER, "deploy", folder / "job.yaml", "--arg=--dtype=float32"], text=True)
    (server,) = load_documents(printed, "deploy")[0]["spec"]["template"]["spec"]["containers"]
    command = [each.replace("/volumes/models", str(folder)) for each in server["command"] + server["args"]]
    variables = {each["name"]: each["value"] for each in server["env"] if each["value"] != "/scratch"}
    with serving(command, env=os.environ | variables | {"PATH": path_with_vllm()}) as client:
        assert_gives_the_reports_answers(client, folder)
