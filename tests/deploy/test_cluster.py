"""The chart against a real kube-apiserver, under Pod Security `restricted`. No pod runs.

The operators' CRDs are not part of this project. If CRD_FOLDER names a folder of them, custom
resources are checked against their real schemas. If not, stand-ins check only their metadata.
"""

import json
import os
import secrets
import subprocess
from contextlib import suppress
from functools import partial

import pytest

from tests.deploy.tools import CHART, EXAMPLES, ToolError, daemon, run, template, values_flags
from tests.support.servers import free_port, wait_until

pytestmark = pytest.mark.tools

CUSTOM_KINDS = {
    "ServiceMonitor": ("monitoring.coreos.com", "v1"),
    "PrometheusRule": ("monitoring.coreos.com", "v1"),
    "ScaledObject": ("keda.sh", "v1alpha1"),
}


def stand_in(kind, group, version):
    plural = f"{kind.lower()}s"
    anything = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": anything}],
        },
    }


@pytest.fixture(scope="module")
def api_server(tmp_path_factory):
    """Runs a tool against an empty cluster."""
    folder, token = tmp_path_factory.mktemp("cluster"), secrets.token_hex()
    key, tokens = folder / "key.pem", folder / "tokens.csv"
    subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True)
    tokens.write_text(f"{token},admin,admin,system:masters\n")
    port, store, peer = free_port(), *(f"http://127.0.0.1:{free_port()}" for _ in range(2))

    call = partial(run, kubeconfig=folder / "kubeconfig")
    config = partial(call, "kubectl", "config")
    config(
        "set-cluster", "test", f"--server=https://127.0.0.1:{port}", "--insecure-skip-tls-verify"
    )
    config("set-credentials", "admin", f"--token={token}")
    config("set-context", "test", "--cluster=test", "--user=admin", "--namespace=vlm")
    config("use-context", "test")

    with (
        daemon(
            *("etcd", f"--data-dir={folder}/etcd", f"--listen-peer-urls={peer}"),
            *(f"--listen-client-urls={store}", f"--advertise-client-urls={store}"),
        ),
        daemon(
            *("kube-apiserver", f"--etcd-servers={store}", f"--cert-dir={folder}"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", f"--secure-port={port}"),
            *("--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.0.0.0/24"),
            *(f"--token-auth-file={tokens}", "--service-account-issuer=https://127.0.0.1"),
            *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
        ) as server,
    ):

        def ready():
            assert server.poll() is None
            with suppress(ToolError):
                return call("kubectl", "get", "--raw=/readyz")

        wait_until(ready, 120)
        yield call


@pytest.fixture(scope="module")
def cluster(api_server):
    kubectl = partial(api_server, "kubectl")
    kubectl("create", "namespace", "vlm")
    # `enforce` judges only pods. `warn` also judges a Deployment's template.
    modes = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
    kubectl("label", "namespace", "vlm", *modes)
    kubectl("create", "serviceaccount", "default")
    if folder := os.getenv("CRD_FOLDER"):
        kubectl("create", "--filename", folder)
    else:
        crds = [json.dumps(stand_in(kind, *api)) for kind, api in CUSTOM_KINDS.items()]
        kubectl("create", "--filename=-", stdin="".join(crds))
    wait_until(lambda: all(kind in kubectl("api-resources") for kind in CUSTOM_KINDS))
    return api_server


def apply(cluster, manifests):
    flags = ["--dry-run=server", "--warnings-as-errors", "--filename=-"]
    return cluster("kubectl", "apply", *flags, stdin=manifests)


@pytest.mark.parametrize("example", EXAMPLES)
def test_every_example_is_accepted(cluster, example):
    run("helm", "lint", "--strict", CHART, *values_flags(example))
    manifests = template(example)
    assert apply(cluster, manifests).count("created") == manifests.count("\nkind: ")


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("runAsNonRoot: true", "runAsNonRoot: false", "would violate PodSecurity"),
        ("startupProbe:", "startUpProbe:", "unknown field"),
    ],
)
def test_the_server_would_catch_a_mistake(cluster, right, wrong, complaint):
    with pytest.raises(ToolError, match=complaint):
        apply(cluster, template().replace(right, wrong))


def test_a_trial_installs_upgrades_to_production_and_uninstalls(cluster):
    notes = cluster("helm", "install", "trial", CHART, *values_flags("cpu-trial"))
    assert "create secret generic eta-api-keys" in notes
    assert "not for production" in notes

    read_password = ["kubectl", "get", "secret", "trial-store", "--output=jsonpath={.data}"]
    password = cluster(*read_password)
    shadow = "--set=gateway.settings.ETA_SHADOW=true"
    notes = cluster("helm", "upgrade", "trial", CHART, *values_flags("production"), shadow)
    assert cluster(*read_password) == password
    assert "shadow mode is on" in notes
    assert "not for production" not in notes
    assert "https://vlm.example.com/v1" in notes

    cluster("helm", "uninstall", "trial")
    assert not cluster("kubectl", "get", "deployments,services,scaledobjects", "--output=name")
