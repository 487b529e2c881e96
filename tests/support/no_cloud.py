"""The clouds' libraries look for credentials at a metadata address. No test may, nor any process that it starts."""

import os
import socket

# Bound but not listening, so it refuses every connection, and no other program can have its port.
_DEAD_END = socket.socket()


def keep_out_of_the_clouds():
    _DEAD_END.bind(("127.0.0.1", 0))
    nowhere = f"127.0.0.1:{_DEAD_END.getsockname()[1]}"
    of_the_developer = ("AWS_", "AZURE_", "GOOGLE_", "GCE_", "FSSPEC_", "IDENTITY_ENDPOINT", "MSI_ENDPOINT")
    for name in [name for name in os.environ if name.startswith(of_the_developer)]:
        del os.environ[name]
    os.environ.update(
        AWS_EC2_METADATA_DISABLED="true",
        NO_GCE_CHECK="true",
        GCSFS_NO_TELEMETRY="1",
        GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
        CLOUDSDK_CONFIG=os.devnull,
        AZURE_TOKEN_CREDENTIALS="WorkloadIdentityCredential",  # and so no managed identity, nor a developer's login
        # In case a library overlooks the switches above.
        **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_IP"), nowhere),
        **dict.fromkeys(("AWS_EC2_METADATA_SERVICE_ENDPOINT", "STORAGE_EMULATOR_HOST"), f"http://{nowhere}"),
        AZURE_POD_IDENTITY_AUTHORITY_HOST=f"http://{nowhere}",
        AZURE_AUTHORITY_HOST=f"https://{nowhere}",
    )
