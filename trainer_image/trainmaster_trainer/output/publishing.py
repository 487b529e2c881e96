"""Uploads the result to the Hugging Face hub."""

import re
import time
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, RepoFile, errors, get_token

from trainmaster.api.locations import Location
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.recipe import Output
from trainmaster_trainer.runtime.failures import name_failure
from trainmaster_trainer.storage.hub import hub_errors
from trainmaster_trainer.storage.paths import StoragePath

_FIELD = "spec.output.publish"
_PAUSES = (2, 10)  # seconds, between the tries of one launch
_COMMIT_TITLE = "Trained to step "
# What `from_pretrained` would load together with our files, or in their place.
_OF_A_MODEL = re.compile(
    r"[^/]*\.(safetensors|bin|index\.json|model|tiktoken|jinja)|additional_chat_templates/.*|merges\.txt|vocab\.\w+"
    r"|([^/]*config|tokenizer|special_tokens_map|added_tokens|chat_template|tekken|labels|prompts)\.json"
)


def _files(api: HfApi, repository: str) -> tuple[set[str], set[str]]:
    """Those that an upload of ours wrote last, and all others. Raises a Failure if the others are a model."""
    ours, theirs = set[str](), set[str]()
    for file in api.list_repo_tree(repository, recursive=True, expand=True):
        if isinstance(file, RepoFile):
            is_ours = file.last_commit and re.fullmatch(rf"{_COMMIT_TITLE}\d+", file.last_commit.title)
            (ours if is_ours else theirs).add(file.path)
    if taken := sorted(filter(_OF_A_MODEL.fullmatch, theirs)):
        raise Failure(
            Reason.OUTPUT_CONFLICT,
            f"{_FIELD}: {repository} holds files of a model that Trainmaster did not upload, or that were edited "
            f"since: {', '.join(taken)[:300]}. Name another repository, or delete them there. Nothing was touched.",
        )
    return ours, theirs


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
        _files(api, repository)


def _commit(repository: str, local: Path, names: list[str], step: int) -> str:
    api = HfApi()
    parent = api.model_info(repository).sha  # so that the hub refuses the commit if the files change meanwhile
    ours, theirs = _files(api, repository)
    # A page or a licence that someone else wrote stays, and ours goes beside it.
    places = {f"trainmaster-{name}" if name in theirs else name: local / name for name in names}
    added = {place: file for place, file in places.items() if place not in theirs and file.exists()}
    operations: list[CommitOperationAdd | CommitOperationDelete] = [
        *(CommitOperationDelete(name) for name in sorted(ours - added.keys() - {".gitattributes"})),
        *(CommitOperationAdd(place, file) for place, file in added.items()),
    ]
    return api.create_commit(repository, operations, commit_message=f"{_COMMIT_TITLE}{step}", parent_commit=parent).oid


def upload(settings: Output, folder: StoragePath, names: list[str], step: int) -> str:
    """Only the named files, since others in the folder are the user's. Returns the repository with the commit."""
    repository, local, pauses = Location.parse(settings.publish or "").root, folder.fetch(), list(_PAUSES)
    while True:
        try:
            return f"hf://{repository}@{_commit(repository, local, names, step)}"
        except Failure:
            raise
        except Exception as error:  # the client has several transports, each with errors of its own
            is_denied = name_failure(error).reason is Reason.BAD_CREDENTIALS
            if is_denied or not pauses:
                raise Failure(
                    Reason.BAD_CREDENTIALS if is_denied else Reason.PUBLISH_FAILED,
                    f"{_FIELD}: the upload failed ({str(error)[:300]}). The result is safe in {folder.location}, "
                    "and the next attempt uploads it without training.",
                ) from error
            time.sleep(pauses.pop(0))
