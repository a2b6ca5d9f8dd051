"""Finds the cluster and the user to log in as, by the rules of client-go's `clientcmd`.

No Python package follows those rules. Each drops `as`, for one, and so acts with greater rights than kubectl does.
"""

import os
import re
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar
from urllib.parse import urlsplit

import msgspec
import yaml
from msgspec import field

from deviceapi.errors import Invalid
from deviceapi.internal.runtime.text import quote

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")

T = TypeVar("T")


class LoginError(Invalid):
    """The kubeconfig, or something that it names, cannot be used. The message names the field, and never a secret."""


class Extension(msgspec.Struct):
    name: str = ""
    extension: Any = None


class ClusterEntry(msgspec.Struct, rename="kebab"):
    server: str = ""
    tls_server_name: str = ""
    insecure_skip_tls_verify: bool = False
    certificate_authority: str = ""
    certificate_authority_data: str = ""
    proxy_url: str = ""
    disable_compression: bool = False
    extensions: list[Extension] = []


class Variable(msgspec.Struct):
    name: str
    value: str = ""


class ExecConfig(msgspec.Struct, rename="camel"):
    command: str
    api_version: Literal["client.authentication.k8s.io/v1", "client.authentication.k8s.io/v1beta1"]
    args: list[str] = []
    env: list[Variable] = []
    install_hint: str = ""
    provide_cluster_info: bool = False
    interactive_mode: Literal["", "IfAvailable", "Never", "Always"] = ""


class AuthProvider(msgspec.Struct):
    name: str
    config: dict[str, str] = {}


class UserEntry(msgspec.Struct, rename="kebab"):
    client_certificate: str = ""
    client_certificate_data: str = ""
    client_key: str = ""
    client_key_data: str = ""
    token: str = ""
    token_file: str = field(default="", name="tokenFile")
    username: str = ""
    password: str = ""
    auth_provider: AuthProvider | None = None
    exec: ExecConfig | None = None
    as_user: str = field(default="", name="as")
    as_uid: str = ""
    as_groups: list[str] = []
    as_user_extra: dict[str, list[str]] = {}


class Login(NamedTuple):
    """A cluster and a user, with absolute paths. The kubeconfig and the context are None for a service account."""

    cluster: ClusterEntry
    user: UserEntry
    kubeconfig: str | None = None
    context: str | None = None


class _Context(msgspec.Struct):
    cluster: str = ""
    user: str = ""


class _Named(msgspec.Struct):
    """An item of `clusters`, `users` or `contexts`. Its content is checked only if it is used."""

    name: str = ""
    cluster: Any = {}
    user: Any = {}
    context: Any = {}


class _File(msgspec.Struct, rename="kebab"):
    current_context: str = ""
    clusters: list[_Named] = []
    users: list[_Named] = []
    contexts: list[_Named] = []


class _Loader(yaml.CSafeLoader):
    """Like kubectl's, this loader leaves a date as text."""


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def find_login(kubeconfig: str | None, context: str | None) -> Login:
    """Reads `kubeconfig` or $KUBECONFIG, else the pod's service account, else ~/.kube/config."""
    paths = kubeconfig or os.environ.get("KUBECONFIG")
    if not (paths or context) and (login := _service_account()):
        return login
    files = _read_files(paths or "~/.kube/config")
    context = context or next((file.current_context for file in files.values() if file.current_context), "")
    if not context:
        raise LoginError(f"current-context is not set in {_listed(files)}")
    names, _ = _find(files, "context", context, _Context)
    cluster, cluster_folder = _find(files, "cluster", names.cluster, ClusterEntry)
    user, user_folder = _find(files, "user", names.user, UserEntry) if names.user else (UserEntry(), Path())
    cluster.server = _server_url(cluster.server)
    if cluster.server.startswith("http:"):  # kubectl sends no secret in the clear, but it still impersonates.
        cluster = ClusterEntry(cluster.server, proxy_url=cluster.proxy_url)
        user = UserEntry(
            as_user=user.as_user, as_uid=user.as_uid, as_groups=user.as_groups, as_user_extra=user.as_user_extra
        )
    _resolve_paths(cluster, cluster_folder, user, user_folder)
    _refuse_contradictions(cluster, user)
    return Login(cluster, user, os.pathsep.join(map(str, files)), context)


def _service_account() -> Login | None:
    host = os.environ.get("KUBERNETES_SERVICE_HOST")
    port = os.environ.get("KUBERNETES_SERVICE_PORT")
    if not (host and port and os.access(SERVICE_ACCOUNT / "token", os.F_OK)):
        return None
    server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    cluster = ClusterEntry(server, certificate_authority=str(SERVICE_ACCOUNT / "ca.crt"))
    return Login(cluster, UserEntry(token_file=str(SERVICE_ACCOUNT / "token")))


def _read_files(paths: str) -> dict[Path, _File]:
    """Returns the files in their order, without the missing and empty ones, which kubectl skips."""
    files = {}
    # A file's own name may have the separator, as one that is named after an EKS cluster's ARN does.
    is_one_file = os.access(os.path.expanduser(paths), os.F_OK)  # noqa: PTH111
    for name in [paths] if is_one_file else filter(None, paths.split(os.pathsep)):
        path = Path(os.path.expanduser(name)).absolute()  # noqa: PTH111 - pathlib's fails for a user with no home.
        try:
            # Given a stream, the parser names the file in its errors, and quotes no line, which could hold a secret.
            with path.open("rb") as stream:
                if document := next(yaml.load_all(stream, _Loader), None):
                    files[path] = msgspec.convert(_without_nulls(document), _File)
        except FileNotFoundError:
            continue
        except OSError as error:
            raise LoginError(f"cannot read {path}: {error.strerror}") from None
        except (yaml.YAMLError, ValueError, RecursionError) as error:
            raise LoginError(f"{path} is not a kubeconfig: {' '.join(str(error).split())}") from None
    if not files:
        raise LoginError(f"there is no file {paths}, or it is empty")
    return files


def _without_nulls(value: Any) -> Any:
    """Drops null fields. kubectl writes `env: null` and the like, and reads them as absent."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value


def _find(files: dict[Path, _File], kind: str, name: str, entry_type: type[T]) -> tuple[T, Path]:
    """Returns the entry of that name from the first file that has one, and that file's folder."""
    for path, file in files.items():
        found = [getattr(item, kind) for item in getattr(file, f"{kind}s") if item.name == name]
        if len(found) > 1:
            raise LoginError(f"{path} has more than one {kind} named {quote(name)}")
        if found:
            try:
                return msgspec.convert(found[0], entry_type), path.parent
            except msgspec.ValidationError as error:
                raise LoginError(f"the {kind} {quote(name)} in {path}: {error}") from None
    raise LoginError(f"there is no {kind} named {quote(name)} in {_listed(files)}")


def _listed(files: dict[Path, _File]) -> str:
    return " or ".join(map(str, files))


def _server_url(server: str) -> str:
    """Returns the URL that API paths are appended to. kubectl takes a bare HOST:PORT for plain HTTP."""
    try:
        url = urlsplit(server if "://" in server else f"http://{server}")
        has_a_host = re.fullmatch(r"[\w.:%-]+", url.hostname or "") and url.port != 0
        if url.scheme in ("http", "https") and has_a_host and "@" not in url.netloc:
            return f"{url.scheme}://{url.netloc}{url.path.rstrip('/')}"
    except ValueError:
        pass
    raise LoginError("server must be a URL such as https://HOST:PORT, with no user name")


def _resolve_paths(cluster: ClusterEntry, cluster_folder: Path, user: UserEntry, user_folder: Path) -> None:
    """Makes each path absolute, from the folder of the file that gives it."""

    def resolved(folder: Path, path: str) -> str:
        return path and os.path.normpath(folder / path)

    cluster.certificate_authority = resolved(cluster_folder, cluster.certificate_authority)
    user.client_certificate = resolved(user_folder, user.client_certificate)
    user.client_key = resolved(user_folder, user.client_key)
    user.token_file = resolved(user_folder, user.token_file)
    if user.exec and os.sep in user.exec.command:  # A bare name is looked for in $PATH.
        user.exec.command = resolved(user_folder, user.exec.command)


def _refuse_contradictions(cluster: ClusterEntry, user: UserEntry) -> None:
    """Refuses the combinations that kubectl refuses."""
    authority = cluster.certificate_authority or cluster.certificate_authority_data
    exclusive = {
        "certificate-authority and certificate-authority-data": (
            cluster.certificate_authority and cluster.certificate_authority_data
        ),
        "insecure-skip-tls-verify and a certificate-authority": cluster.insecure_skip_tls_verify and authority,
        "client-certificate and client-certificate-data": user.client_certificate and user.client_certificate_data,
        "client-key and client-key-data": user.client_key and user.client_key_data,
        "username and a token": user.username and (user.token or user.token_file),
        "exec and auth-provider": user.exec and user.auth_provider,
    }
    for fields, are_both_given in exclusive.items():
        if are_both_given:
            raise LoginError(f"{fields} are both given; remove one")
    if (user.client_certificate or user.client_certificate_data) and not (user.client_key or user.client_key_data):
        raise LoginError("client-certificate needs client-key or client-key-data")
    if (user.as_uid or user.as_groups or user.as_user_extra) and not user.as_user:
        raise LoginError("as-uid, as-groups and as-user-extra need a user in `as`")
