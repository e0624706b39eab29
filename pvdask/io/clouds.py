"""What differs between the object stores: their names, their settings and where credentials may come from."""

import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from pvdask.exceptions import InputError

Environment = dict[str, str]


@dataclass(frozen=True)
class Cloud:
    name: str
    # In obstore.
    store: str
    # Of the environment variables that obstore reads.
    prefixes: tuple[str, ...]
    # The variables that may name another server, the usual one first.
    endpoints: tuple[str, ...]
    usual_endpoint: str
    # Each is enough: variables, with the value that they need if not any will do. Given none of them,
    # obstore would ask the cloud's instance-metadata address.
    credentials: tuple[str, ...]
    advice: str

    def check_credentials(self, environment: Environment) -> None:
        def is_set(condition: str) -> bool:
            name, _, wanted = condition.partition("=")
            value = environment.get(name, "").lower()
            return value == wanted if wanted else bool(value)

        if not any(all(map(is_set, source.split())) for source in self.credentials):
            raise InputError(f"The environment holds no credentials for {self.name}. Set {self.advice}.")

    def endpoint(self, environment: Environment) -> str:
        """The server's address for messages, without any password that its URL carries."""
        for name in filter(environment.__contains__, self.endpoints):
            if not re.fullmatch(r"https?://[^\s/]+\S*", environment[name]):
                raise InputError(
                    f"{name} is not a URL. Expected one such as https://storage.example.org:9000."
                )
            parts = urlsplit(environment[name])
            return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        return self.usual_endpoint.format(
            region=environment.get("AWS_REGION") or environment.get("AWS_DEFAULT_REGION", "us-east-1"),
            account=environment.get("AZURE_STORAGE_ACCOUNT_NAME", "ACCOUNT"),
        )


CLOUDS = {
    "s3": Cloud(
        "S3",
        "S3Store",
        ("AWS_",),
        ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
        "https://s3.{region}.amazonaws.com",
        (
            "AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY",
            "AWS_WEB_IDENTITY_TOKEN_FILE AWS_ROLE_ARN",
            "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
            "AWS_CONTAINER_CREDENTIALS_FULL_URI AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
            "AWS_SKIP_SIGNATURE=true",
            "AWS_EC2_METADATA_DISABLED=false",
        ),
        "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY; or AWS_SKIP_SIGNATURE=true for a public bucket; or "
        "AWS_EC2_METADATA_DISABLED=false to use this machine's role",
    ),
    "gs": Cloud(
        "Google Cloud Storage",
        "GCSStore",
        ("GOOGLE_", "GCE_"),
        ("GOOGLE_BASE_URL",),
        "https://storage.googleapis.com",
        (
            "GOOGLE_APPLICATION_CREDENTIALS",
            "GOOGLE_SERVICE_ACCOUNT",
            "GOOGLE_SERVICE_ACCOUNT_KEY",
            "GOOGLE_SKIP_SIGNATURE=true",
            "GCE_METADATA_HOST",
        ),
        "GOOGLE_APPLICATION_CREDENTIALS; or GOOGLE_SKIP_SIGNATURE=true for a public bucket; or "
        "GCE_METADATA_HOST=metadata.google.internal to use this Pod's or machine's identity",
    ),
    "az": Cloud(
        "Azure Blob Storage",
        "AzureStore",
        ("AZURE_", "IDENTITY_"),
        ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
        "https://{account}.blob.core.windows.net",
        tuple(
            f"AZURE_STORAGE_ACCOUNT_NAME {source}"
            for source in (
                "AZURE_STORAGE_ACCOUNT_KEY",
                "AZURE_STORAGE_SAS_TOKEN",
                "AZURE_CLIENT_ID AZURE_TENANT_ID AZURE_CLIENT_SECRET",
                "AZURE_CLIENT_ID AZURE_TENANT_ID AZURE_FEDERATED_TOKEN_FILE",
                "AZURE_SKIP_SIGNATURE=true",
                "AZURE_MSI_ENDPOINT",
            )
        ),
        "AZURE_STORAGE_ACCOUNT_NAME, with AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_TOKEN; or with "
        "AZURE_CLIENT_ID, AZURE_TENANT_ID and AZURE_FEDERATED_TOKEN_FILE for this Pod's identity",
    ),
}
