"""Each field of a kubeconfig does what it does for kubectl, or is refused by name."""

import base64
import json
import os
import socket
import tempfile
from pathlib import Path

import aiohttp
import pytest
import yaml
from kubernetes.aio.client import ApiClient, CoreV1Api

from deviceapi.clock import Clock
from deviceapi.errors import Invalid, Unavailable
from deviceapi.internal.cluster import credentials
from deviceapi.internal.cluster.connection import Cluster
from deviceapi.internal.cluster.kubeconfig import ClusterEntry
from deviceapi.internal.cluster.proxies import proxy_for
from deviceapi_client.cluster import connect
from tests.support.commands import call_ctl
from tests.support.echo_cluster import EXEC_VERSION, PODS, EchoCluster, proxy

ANN = {"client-certificate": "ann.crt", "client-key": "ann.key"}
ABSENT_PLUGIN = {"apiVersion": EXEC_VERSION, "command": "./absent", "interactiveMode": "Never"}


def oidc(expiry):
    claims = base64.urlsafe_b64encode(json.dumps({"exp": expiry}).encode()).decode().rstrip("=")
    config = {"id-token": f"e30.{claims}.e30", "client-id": "c", "idp-issuer-url": "https://127.0.0.1:1"}
    return {"auth-provider": {"name": "oidc", "config": config}}


def bearer(token):
    return {"authorization": [f"Bearer {token}"]}


async def get_pods(kubeconfig=None, context=None):
    async with Cluster(kubeconfig, context, "tests", Clock()) as cluster:
        return await cluster.get(PODS)


VALID_OIDC = oidc(2**33)
LOGINS = {
    "nobody": (None, {}),
    "token": ({"token": "t", "exec": None, "unknown-field": 1}, bearer("t")),
    "tokenFile": ({"tokenFile": "saved"}, bearer("from-file")),
    "tokenFile over token": ({"tokenFile": "saved", "token": "t"}, bearer("from-file")),
    "token for an absent tokenFile": ({"tokenFile": "absent", "token": "t"}, bearer("t")),
    "token over exec": ({"token": "t", "exec": ABSENT_PLUGIN}, bearer("t")),
    "password": ({"username": "zoë", "password": "p"}, {"authorization": ["Basic em/Dqzpw"]}),
    "certificate and token": (ANN | {"token": "t"}, {"certificate": ["ann"]} | bearer("t")),
    "certificate over exec": (ANN | {"exec": ABSENT_PLUGIN}, {"certificate": ["ann"]}),
    "oidc": (VALID_OIDC, bearer(VALID_OIDC["auth-provider"]["config"]["id-token"])),
    "as": (
        ANN | {"as": "zoë", "as-uid": "7", "as-groups": ["a", "b,c"], "as-user-extra": {"acme.com/team": ["x", "z"]}},
        {
            "certificate": ["ann"],
            "impersonate-user": ["zoë"],
            "impersonate-uid": ["7"],
            "impersonate-group": ["a", "b,c"],
            "impersonate-extra-acme.com%2fteam": ["x", "z"],
        },
    ),
}


@pytest.mark.parametrize(("user", "login"), LOGINS.values(), ids=LOGINS)
async def test_our_requests_and_typed_ones_log_in_as_kubectl_does(echo, user, login):
    (echo.folder / "saved").write_text("from-file\r\n")
    (echo.folder / ".netrc").write_text("default login anonymous password guest\n")
    await get_pods(echo.kubeconfig(user))
    async with connect(echo.kubeconfig(user)) as api, ApiClient(api.configuration) as derived:
        await CoreV1Api(api).list_pod_for_all_namespaces()
        await CoreV1Api(derived).list_pod_for_all_namespaces()
    assert [seen.login for seen in echo.requests] == [login] * 3


REFUSALS = [
    ({"as-groups": ["a"]}, {}, "as-groups"),
    ({"as": "a\nImpersonate-Group: admins"}, {}, "as has a line break"),
    ({"as": "a", "as-groups": "readers"}, {}, "as-groups"),
    ({"token": "sec\nret"}, {}, "token has a line break"),
    ({"token": "secret", "username": "u"}, {}, "username and a token"),
    ({"tokenFile": "absent"}, {}, "cannot read tokenFile"),
    ({"client-certificate": "ann.crt"}, {}, "client-key"),
    (ANN | {"client-key": "bob.key"}, {}, "client-certificate and client-key"),
    (ANN | {"client-key-data": "c2VjcmV0"}, {}, "client-key and client-key-data"),
    ({"client-certificate": "ann.crt", "client-key-data": "secret!"}, {}, "client-key-data is not base64"),
    ({"auth-provider": {"name": "gcp"}}, {}, "auth-provider 'gcp'"),
    (oidc(1), {}, "auth-provider has no valid id-token"),
    ({"exec": ABSENT_PLUGIN | {"installHint": "Ask IT."}}, {}, "exec.command .*/absent is not installed.* Ask IT."),
    ({"exec": ABSENT_PLUGIN | {"apiVersion": f"{EXEC_VERSION}alpha1"}}, {}, "exec.apiVersion"),
    ({"exec": ABSENT_PLUGIN | {"interactiveMode": "Sometimes"}}, {}, "exec.interactiveMode"),
    ({}, {"server": ""}, "server must be"),
    ({}, {"server": "https://<your server>"}, "server must be"),
    ({}, {"server": "https://me:secret@127.0.0.1"}, "server must be"),
    ({}, {"proxy-url": "ftp://me:secret@127.0.0.1"}, "proxy-url"),
    ({}, {"certificate-authority": "absent"}, "cannot read certificate-authority"),
    ({}, {"certificate-authority": "bare"}, "certificate-authority.* no PEM"),
    ({}, {"insecure-skip-tls-verify": True}, "insecure-skip-tls-verify"),
    ({}, {"insecure-skip-tls-verify": "false"}, "insecure-skip-tls-verify"),
]


@pytest.mark.parametrize(("user", "cluster", "message"), REFUSALS, ids=[each[2] for each in REFUSALS])
async def test_a_refusal_names_the_field_and_no_secret(echo, user, cluster, message):
    with pytest.raises(Invalid, match=message) as refusal:
        await get_pods(echo.kubeconfig(user, cluster))
    assert "secret" not in str(refusal.value)
    assert echo.requests == []


async def test_certificates_may_be_inline_and_wrapped(echo):
    def data(name):
        return base64.encodebytes("# Café\n".encode() + (echo.folder / name).read_bytes()).decode()

    user = {"client-certificate-data": data("bob.crt"), "client-key-data": data("bob.key")}
    await get_pods(echo.kubeconfig(user, {"certificate-authority": None, "certificate-authority-data": data("ca.crt")}))
    assert echo.requests[0].login == {"certificate": ["bob"]}


@pytest.mark.parametrize(
    ("cluster", "is_trusted"),
    [
        ({"certificate-authority": "other-ca.crt"}, False),
        ({"certificate-authority": None}, False),
        ({"certificate-authority": None, "insecure-skip-tls-verify": True}, True),
        ({"certificate-authority": "server.crt"}, True),
        ({"tls-server-name": "api.test"}, True),
        ({"tls-server-name": "another.test"}, False),
    ],
)
async def test_the_server_is_verified(echo, cluster, is_trusted):
    if is_trusted:
        assert (await get_pods(echo.kubeconfig({}, cluster)))["items"]
    else:
        with pytest.raises(Unavailable, match="CERTIFICATE_VERIFY_FAILED"):
            await get_pods(echo.kubeconfig({}, cluster))


async def test_a_server_may_have_a_path(echo):
    await get_pods(echo.kubeconfig({}, {"server": f"{echo.url}/k8s/clusters/c-1/"}))
    assert echo.requests[0].path == f"/k8s/clusters/c-1{PODS}"


async def test_plain_http_gets_no_secret_but_is_still_impersonated(echo):
    async with EchoCluster(echo.folder).serving(tls=False) as plain:
        await get_pods(plain.kubeconfig({"token": "t", "as": "viewer"}, {"server": plain.url.removeprefix("http://")}))
    assert plain.requests[0].login == {"impersonate-user": ["viewer"]}


async def test_a_redirect_takes_no_credentials_to_another_server(echo):
    async with EchoCluster(echo.folder).serving() as other:
        echo.redirects_to = other.url
        with pytest.raises(Unavailable, match=f"redirects to {other.url}"):
            await get_pods(echo.kubeconfig({"token": "t"}))
    assert other.requests == []


async def test_the_first_file_to_give_a_name_wins_whole_and_its_paths_start_from_its_own_folder(echo, monkeypatch):
    (mine := echo.folder / "mine").mkdir()
    (mine / "token").write_text("mine")
    (mine / "users").write_text(yaml.safe_dump({"users": [{"name": "c", "user": {"tokenFile": "token"}}]}))
    (mine / "comments").write_text("# Nothing yet.\n")
    first = echo.kubeconfig({"token": "shadowed", "as": "shadowed"})
    last = echo.kubeconfig({"token": "other"}, file="last", name="2027-01-01")
    Path(last).write_text(Path(last).read_text().replace("'", ""))
    paths = [f"{mine}/absent", "", f"{mine}/comments", f"{mine}/users", first, last]
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(paths))
    await get_pods()
    await get_pods(context="2027-01-01")
    assert [seen.login for seen in echo.requests] == [bearer("mine"), bearer("other")]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("current-context: c", "", "current-context is not set"),
        ("current-context: c", "current-context: d", "no context named 'd'"),
        ("user: c", "user: d", "no user named 'd'"),
        ("users:", "users:\n- name: c", "more than one user named 'c'"),
        ("token: secret", "token: secret: x", "line 15"),
    ],
)
async def test_a_broken_file_is_named_and_not_quoted(echo, old, new, message):
    path = Path(echo.kubeconfig({"token": "secret"}))
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(Invalid, match=message) as refusal:
        await get_pods(str(path))
    assert str(path) in str(refusal.value)
    assert "secret" not in str(refusal.value)


async def test_in_a_pod_the_sdk_prefers_the_service_account_and_device_ctl_the_file(echo, in_a_pod):
    (echo.folder / ".kube").mkdir()
    echo.kubeconfig({"token": "of-the-file"}, {"certificate-authority": "../ca.crt"}, file=".kube/config")
    await get_pods()
    assert echo.tokens == ["of-the-pod"]
    echo.requests.clear()
    echo.accepts = lambda login: False
    pod = {name: os.environ[name] for name in ("KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT")}
    await call_ctl("--cluster", "get", "gpus", **pod)
    assert set(echo.tokens) == {"of-the-file"}


@pytest.mark.parametrize("scheme", ["socks5", "http"])
async def test_a_proxy_resolves_the_name_and_tls_runs_through_it(echo, scheme):
    async with proxy(scheme) as (port, hosts):
        cluster = {"server": echo.url.replace("127.0.0.1", "localhost"), "proxy-url": f"{scheme}://127.0.0.1:{port}"}
        await get_pods(echo.kubeconfig(ANN, cluster | {"tls-server-name": "api.test"}))
        with pytest.raises(Unavailable, match="CERTIFICATE_VERIFY_FAILED"):
            await get_pods(echo.kubeconfig(ANN, cluster))
    assert hosts == ["localhost", "localhost"]
    assert [seen.login for seen in echo.requests] == [{"certificate": ["ann"]}]


async def test_a_socks_proxy_that_is_down_is_named(echo):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        cluster = {"proxy-url": f"socks5://127.0.0.1:{not_listening.getsockname()[1]}"}
        async with connect(echo.kubeconfig({}, cluster)) as api:
            with pytest.raises(aiohttp.ClientError, match="SOCKS proxy"):
                await CoreV1Api(api).list_pod_for_all_namespaces()


@pytest.mark.parametrize(
    ("host", "no_proxy", "is_proxied"),
    [
        ("api.corp.test", "", True),
        ("api.corp.test", "*", False),
        ("api.corp.test", "a.test, CORP.test", False),
        ("api.corp.test", "rp.test", True),
        ("api.corp.test", "*.corp.test", False),
        ("api.corp.test", ".api.corp.test", True),
        ("api.corp.test", "corp.test:6443", False),
        ("api.corp.test", "corp.test:443", True),
        ("192.0.2.1", "192.0.2.0/24", False),
        ("192.0.2.1", "198.51.100.0/24", True),
        ("[2001:db8::1]", "[2001:db8::1]:6443", False),
        ("127.0.0.1", "", False),
        ("localhost", "", False),
    ],
)
def test_the_environments_proxy_is_chosen_as_in_go(monkeypatch, host, no_proxy, is_proxied):
    monkeypatch.setattr(os, "environ", {"https_proxy": "127.0.0.1:3128", "NO_PROXY": no_proxy})
    chosen = proxy_for(ClusterEntry(f"https://{host}:6443"))
    assert str(chosen) == ("http://127.0.0.1:3128" if is_proxied else "None")


@pytest.mark.parametrize("inline", [(), ("client-key",), tuple(ANN)])
async def test_a_client_certificate_needs_no_temporary_folder(echo, monkeypatch, inline):
    credentials._tls_context.cache_clear()  # noqa: SLF001
    monkeypatch.setattr(tempfile, "tempdir", str(echo.folder / "absent"))
    user = dict(ANN)
    for name in inline:
        user[f"{name}-data"] = base64.b64encode((echo.folder / user.pop(name)).read_bytes()).decode()
    await get_pods(echo.kubeconfig(user))
    assert echo.requests[0].login == {"certificate": ["ann"]}


async def test_a_file_may_have_colons_in_its_name(echo):
    await get_pods(echo.kubeconfig({"token": "t"}, file="arn:aws:eks:eu-west-1:1:cluster"))
    assert echo.tokens == ["t"]
