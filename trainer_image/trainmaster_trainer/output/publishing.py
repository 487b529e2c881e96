"""Uploads the result to the Hugging Face hub."""

import glob
import time

from huggingface_hub import HfApi, errors, get_token

from trainmaster.api.locations import Location
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.recipe import Output
from trainmaster_trainer.runtime.failures import name_failure
from trainmaster_trainer.storage.hub import hub_errors
from trainmaster_trainer.storage.paths import StoragePath

_FIELD = "spec.output.publish"
_PAUSES = (2, 10)  # seconds, between the tries of one launch
# An earlier upload's would be loaded in place of the new ones.
_REPLACED = ["*.safetensors", "*.safetensors.index.json", "config.json", "adapter_config.json"]


def check_access(settings: Output) -> None:
    """Creates the repository if need be, which is the only sure test of the right to."""
    if not settings.publish:
        return
    repository, api = Location.parse(settings.publish).root, HfApi()
    advice = "Put a token that may write to it in a Secret under the key HF_TOKEN, and name that in envFrom."
    if not get_token():
        raise Failure(Reason.BAD_CREDENTIALS, f"{_FIELD}: there is no token. {advice}")
    with hub_errors(_FIELD, repository, Reason.BAD_CREDENTIALS):
        try:
            api.create_repo(repository, private=settings.visibility == "private", exist_ok=True)
            api.auth_check(repository, write=True)
        except errors.HFValidationError as error:
            raise Failure(Reason.INVALID_SPEC, f"{_FIELD}: {error}") from error
        except errors.HfHubHTTPError as error:
            if error.response.status_code not in (401, 403, 404):
                raise
            raise Failure(
                Reason.BAD_CREDENTIALS, f"{_FIELD}: this token may not write to {repository}. {advice}"
            ) from error
        if settings.visibility == "private" and not api.model_info(repository).private:
            problem = f"{repository} exists and is public. Make it private, or set output.visibility to public."
            raise Failure(Reason.INVALID_SPEC, f"{_FIELD}: {problem}")


def upload(settings: Output, folder: StoragePath, names: list[str], step: int) -> str:
    """Only the named files, since others in the folder are the user's. Returns the repository with the commit."""
    repository, local, pauses = Location.parse(settings.publish or "").root, folder.fetch(), list(_PAUSES)
    while True:
        try:
            commit = HfApi().upload_folder(
                repo_id=repository,
                folder_path=local,
                allow_patterns=list(map(glob.escape, names)),
                delete_patterns=_REPLACED,
                commit_message=f"Trained to step {step}",
            )
            return f"hf://{repository}@{commit.oid}"
        except Exception as error:  # the client has several transports, each with errors of its own
            is_denied = name_failure(error).reason is Reason.BAD_CREDENTIALS
            if is_denied or not pauses:
                raise Failure(
                    Reason.BAD_CREDENTIALS if is_denied else Reason.PUBLISH_FAILED,
                    f"{_FIELD}: the upload failed ({str(error)[:300]}). The result is safe in {folder.location}, "
                    "and the next attempt uploads it without training.",
                ) from error
            time.sleep(pauses.pop(0))
