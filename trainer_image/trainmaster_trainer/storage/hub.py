"""Names what goes wrong on the Hugging Face hub."""

from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import errors, get_token

from trainmaster.api.reasons import Failure, Reason

_ADD_TOKEN = "Put a token in a Secret under the key HF_TOKEN and name it in envFrom (for a local run, export HF_TOKEN)."


@contextmanager
def hub_errors(field: str, repository: str, not_found: Reason) -> Iterator[None]:
    subject = f"{field}: hf://{repository}"
    try:
        yield
    except errors.GatedRepoError as error:
        fix = "Check that HF_TOKEN is valid, and that its account has been given access." if get_token() else _ADD_TOKEN
        raise Failure(Reason.BAD_CREDENTIALS, f"{subject} is gated. Accept its terms on its hub page. {fix}") from error
    except errors.RevisionNotFoundError as error:
        raise Failure(not_found, f"{subject} has no such revision. Check the branch, tag or commit.") from error
    except errors.RepositoryNotFoundError as error:
        fix = "If it is private, check that HF_TOKEN can read it." if get_token() else f"If it is private: {_ADD_TOKEN}"
        raise Failure(not_found, f"{subject} was not found. Check the name. {fix}") from error
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled, ConnectionError) as error:
        if isinstance(error.__cause__, errors.HfHubHTTPError):
            raise _http_failure(subject, error.__cause__, not_found) from error
        raise _unreachable(subject) from error
    except errors.HfHubHTTPError as error:
        raise _http_failure(subject, error, not_found) from error


def _unreachable(subject: str) -> Failure:
    return Failure(
        Reason.DOWNLOAD_FAILED,
        f"{subject}: the hub cannot be reached. Check the network, or copy it to a claim and use pvc://.",
    )


def _http_failure(subject: str, error: errors.HfHubHTTPError, not_found: Reason) -> Failure:
    status = error.response.status_code
    if status in (401, 403):
        fix = "Check that HF_TOKEN is valid and may read it." if get_token() else _ADD_TOKEN
        return Failure(
            Reason.BAD_CREDENTIALS, f"{subject}: the hub refused access ({status}). It may be gated or private. {fix}"
        )
    if status == 404:
        return Failure(not_found, f"{subject}: the hub has no such repository or file. Check the name.")
    return Failure(Reason.DOWNLOAD_FAILED, f"{subject}: the hub answered {status}.")
