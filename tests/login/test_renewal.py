"""Credential plugins run as for kubectl, and a client that stays open renews whatever it logs in with."""

import asyncio
import base64
import os
import pty
import shutil
import subprocess
from pathlib import Path

import aiohttp
import pytest
from kubernetes.aio.client import CoreV1Api
from kubernetes.aio.client.exceptions import ApiException
from kubernetes.aio.watch import Watch

from deviceapi.errors import Invalid
from deviceapi.internal.cluster import credentials, exec_plugin
from deviceapi.internal.cluster.connection import Cluster
from deviceapi_client.cluster import connect
from tests.support.echo_cluster import EXEC_VERSION, PODS
from tests.support.helpers import until
from tests.support.processes import BIN, environment

EXPIRED = {"expirationTimestamp": "2020-01-01T00:00:00Z"}


@pytest.fixture
def a_minute_between_calls(monkeypatch):
    monkeypatch.setattr(credentials, "REREAD_SECONDS", 0)


async def list_pods(api, **options):
    return await CoreV1Api(api).list_pod_for_all_namespaces(**options)


async def test_a_plugin_gets_its_arguments_variables_and_cluster_and_can_prompt(echo, capfd):
    variables = [{"name": "WHO", "value": "zoë"}]
    user = echo.plugin('echo "$1|$WHO|$PWD" >&2', args=["a b"], env=variables, provideClusterInfo=True)
    extension = {"name": "client.authentication.k8s.io/exec", "extension": {"audience": "gpus"}}
    async with connect(echo.kubeconfig(user, {"extensions": [extension], "tls-server-name": "api.test"})) as api:
        await list_pods(api)
        await list_pods(api)

    assert echo.tokens == ["token-1", "token-1"]
    assert capfd.readouterr().err == f"a b|zoë|{Path.cwd()}\n"
    cluster = {
        "server": echo.url,
        "tls-server-name": "api.test",
        "certificate-authority-data": base64.b64encode((echo.folder / "ca.crt").read_bytes()).decode(),
        "config": {"audience": "gpus"},
    }
    spec = {"interactive": False, "cluster": cluster}
    assert echo.plugin_runs == [{"kind": "ExecCredential", "apiVersion": EXEC_VERSION, "spec": spec}]


async def test_an_interactive_plugin_reads_the_terminal(echo):
    user = echo.plugin('read code; echo "$code" >"$0.typed"; echo "$KUBERNETES_EXEC_INFO" >&2; exit 3')
    user["exec"]["interactiveMode"] = "Always"
    command = [BIN / "device-ctl", "--kubeconfig", echo.kubeconfig(user), "get", "gpus"]
    keyboard, terminal = pty.openpty()
    with os.fdopen(keyboard, "wb", buffering=0) as keys, os.fdopen(terminal, "rb") as stdin:
        keys.write(b"1234\n")
        done = await asyncio.to_thread(subprocess.run, command, stdin=stdin, env=environment(), capture_output=True)
    assert (echo.folder / "plugin.typed").read_text() == "1234\n"
    assert b'"interactive":true' in done.stderr
    assert b"failed with exit code 3" in done.stderr


@pytest.mark.parametrize(
    ("plugin", "message"),
    [
        ({"before": "echo secret"}, "printed no ExecCredential"),
        ({"status": {"token": ""}}, "neither a token nor a certificate"),
        ({"status": {"clientKeyData": "secret"}}, "only one of"),
        ({"apiVersion": f"{EXEC_VERSION}beta1"}, "exec.apiVersion is"),
        ({"interactiveMode": "Always"}, "exec.interactiveMode is Always"),
    ],
)
async def test_a_plugin_that_gives_no_login_is_an_error_and_not_an_anonymous_login(echo, monkeypatch, plugin, message):
    monkeypatch.setattr(os, "isatty", lambda _: False)
    with pytest.raises(Invalid, match=message) as refusal:
        await connect(echo.kubeconfig(echo.plugin(**plugin))).__aenter__()
    assert "secret" not in str(refusal.value)


async def test_a_hung_plugin_is_given_up_on(echo, monkeypatch):
    monkeypatch.setattr(exec_plugin, "_TIMEOUT_SECONDS", 0.01)
    with pytest.raises(Invalid, match="gave no answer"):
        await connect(echo.kubeconfig(echo.plugin("exec sleep 600"))).__aenter__()


async def test_an_expired_token_is_renewed_once_for_all_calls_and_watches(echo):
    async with connect(echo.kubeconfig(echo.plugin(status={"token": "token-#"} | EXPIRED))) as api:
        echo.set_plugin_status({"token": "token-#", "expirationTimestamp": "2999-01-01T00:00:00+02:00"})
        await asyncio.gather(*(list_pods(api) for _ in range(5)))
        async with Watch().stream(CoreV1Api(api).list_pod_for_all_namespaces, timeout_seconds=1) as events:
            assert (await anext(events))["object"].metadata.name == "trainer"
    assert echo.tokens == ["token-2"] * 6


async def test_a_rejected_write_is_sent_again_whole_with_a_new_token(echo):
    echo.accepts = lambda login: login["authorization"] == ["Bearer token-2"]
    async with connect(echo.kubeconfig(echo.plugin() | {"as": "viewer"})) as api:
        await asyncio.gather(*(Cluster.using(api).request("POST", PODS, {"a": 1}) for _ in range(3)))
    assert sorted(echo.tokens) == ["token-1"] * 3 + ["token-2"] * 3
    assert {seen.body for seen in echo.requests} == {b'{"a": 1}'}
    assert [seen.login["impersonate-user"] for seen in echo.requests] == [["viewer"]] * 6


async def test_a_renewed_certificate_is_used_although_a_connection_is_open(echo):
    def certificate(name):
        files = {"clientCertificateData": f"{name}.crt", "clientKeyData": f"{name}.key"}
        return {field: (echo.folder / file).read_text() for field, file in files.items()}

    async with connect(echo.kubeconfig(echo.plugin(status=certificate("ann") | EXPIRED))) as api:
        await list_pods(api)
        echo.set_plugin_status(certificate("bob"))
        await list_pods(api)
    assert [seen.login for seen in echo.requests] == [{"certificate": ["ann"]}, {"certificate": ["bob"]}]


async def test_a_sign_in_outlasts_a_calls_timeout_and_ends_with_the_client(echo):
    gate = echo.folder / "gate"
    pid = echo.folder / "pid"
    user = echo.plugin(f"[ -p {gate} ] && echo $$ >{pid} && read _ <{gate}", {"token": "token-#"} | EXPIRED)
    async with connect(echo.kubeconfig(user)) as api:
        os.mkfifo(gate)
        for _ in range(2):
            with pytest.raises(TimeoutError):
                await list_pods(api, _request_timeout=0.01)
        await asyncio.gather(list_pods(api), asyncio.to_thread(gate.write_text, "\n"))
        assert echo.tokens == ["token-2"]

        pid.unlink()
        with pytest.raises(TimeoutError):
            await list_pods(api, _request_timeout=0.01)
        await until(lambda: pid.exists() and pid.read_text())
    assert not Path("/proc", pid.read_text().strip()).exists()


async def test_a_failed_renewal_is_an_error_to_retry(echo):
    async with connect(echo.kubeconfig(echo.plugin(status={"token": "old"} | EXPIRED))) as api:
        echo.set_plugin_status({})
        with pytest.raises(aiohttp.ClientError, match=r"cannot renew the credentials: exec\.command"):
            await list_pods(api)
        echo.set_plugin_status({"token": "new"})
        await list_pods(api)
    assert echo.tokens == ["new"]


@pytest.mark.parametrize("has_a_kubeconfig", [True, False])
async def test_a_rotated_token_file_is_read_again(echo, in_a_pod, a_minute_between_calls, has_a_kubeconfig, caplog):
    async with connect(echo.kubeconfig({"tokenFile": "token"}) if has_a_kubeconfig else None) as api:
        for content in ("", "rotated\n"):
            (echo.folder / "token").write_text(content)
            await list_pods(api)
    assert echo.tokens == ["of-the-pod", "rotated"]
    assert "Keeping the last credentials for the cluster: tokenFile" in caplog.text


async def test_rotated_certificate_files_are_read_again(echo, a_minute_between_calls):
    async with connect(echo.kubeconfig({"client-certificate": "ann.crt", "client-key": "ann.key"})) as api:
        for ending in ("crt", "key"):
            shutil.copy(echo.folder / f"bob.{ending}", echo.folder / f"ann.{ending}")
            await list_pods(api)
    assert [seen.login["certificate"] for seen in echo.requests] == [["ann"], ["bob"]]


async def test_after_a_401_only_a_new_login_of_the_same_context_and_server_is_tried(echo):
    echo.accepts = lambda login: login["authorization"] != ["Bearer old"]
    async with connect(echo.kubeconfig({"token": "old"})) as api:
        for elsewhere in ({"name": "another"}, {"cluster": {"server": f"{echo.url}/another"}}):
            echo.kubeconfig({"token": "of-another"}, **elsewhere)
            with pytest.raises(ApiException, match="Unauthorized"):
                await list_pods(api)
        echo.kubeconfig({"token": "new"})
        await list_pods(api)
    assert echo.tokens == ["old", "old", "old", "new"]


async def test_after_a_401_impersonation_and_the_check_of_the_server_stay_as_they_were(echo):
    echo.accepts = lambda login: login["authorization"] != ["Bearer old"]
    async with connect(echo.kubeconfig({"token": "old", "as": "viewer"})) as api:
        echo.kubeconfig({"token": "for-another", "as": "another"})
        with pytest.raises(ApiException, match="Unauthorized"):
            await list_pods(api)
        echo.kubeconfig({"token": "new"}, {"certificate-authority": None, "insecure-skip-tls-verify": True})
        await list_pods(api)
        assert echo.requests[-1].login == {"authorization": ["Bearer new"], "impersonate-user": ["viewer"]}

        shutil.copy(echo.folder / "other-ca.crt", echo.folder / "ca.crt")
        echo.accepts = lambda _: False
        with pytest.raises(aiohttp.ClientConnectorCertificateError):
            await list_pods(api)
