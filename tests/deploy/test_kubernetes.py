"""The manifests, judged by a real API server on loopback. It has no nodes, so no pod runs."""

import json
import os
import ssl

import pytest
from deploying import ROOT, free_port, program, run, running, wait_until_ready

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    etcd, server, client, openssl = map(program, ("etcd", "kube-apiserver", "kubectl", "openssl"))
    folder, token = tmp_path_factory.mktemp("cluster"), os.urandom(16).hex()
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    run(openssl, *request.split(), "-keyout", key, "-out", certificate)
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    store, peer, port = *(f"http://127.0.0.1:{free_port()}" for _ in range(2)), free_port()
    url = f"https://127.0.0.1:{port}"
    etcd_flags = {
        "data-dir": folder / "etcd",
        "listen-client-urls": store,
        "advertise-client-urls": store,
        "listen-peer-urls": peer,
        "initial-advertise-peer-urls": peer,
        "initial-cluster": f"default={peer}",
    }
    server_flags = {
        "etcd-servers": store,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "secure-port": port,
        "tls-cert-file": certificate,
        "tls-private-key-file": key,
        "token-auth-file": folder / "tokens.csv",
        "service-account-issuer": url,
        "service-account-key-file": key,
        "service-account-signing-key-file": key,
    }
    client_flags = {
        "kubeconfig": os.devnull,
        "cache-dir": folder / "cache",
        "server": url,
        "certificate-authority": certificate,
        "token": token,
    }
    with running(etcd, *flags(etcd_flags)), running(server, *flags(server_flags)) as process:
        trust = ssl.create_default_context(cafile=certificate)
        wait_until_ready(process, url, verify=trust, headers={"Authorization": f"Bearer {token}"})
        yield lambda *words, **options: run(client, *flags(client_flags), *words, **options)


def flags(values):
    return [f"--{name}={value}" for name, value in values.items()]


@pytest.mark.parametrize(
    ("variant", "device", "gpus"), [("gpu", "cuda", "1"), ("cpu", "cpu", None)]
)
def test_the_manifests_are_admitted_under_the_restricted_policy(kubectl, variant, device, gpus):
    kubectl("create", "namespace", variant)
    kubectl("label", "namespace", variant, "pod-security.kubernetes.io/warn=restricted")
    strictly = ["apply", "-n", variant, "--validate=strict", "--warnings-as-errors"]
    applied = kubectl(*strictly, "-k", ROOT / "deploy/kubernetes" / variant, "-o", "json")
    found = {item["kind"]: item for item in json.loads(applied)["items"]}
    pod = found["Deployment"]["spec"]["template"]
    (container,) = pod["spec"]["containers"]
    assert container["args"][:2] == ["--device", device]
    assert container["resources"]["limits"].get("nvidia.com/gpu") == gpus
    assert {"startupProbe", "readinessProbe", "livenessProbe"} <= container.keys()
    assert found["Service"]["spec"]["selector"] == pod["metadata"]["labels"]
    target = found["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]
    assert target["name"] == found["Deployment"]["metadata"]["name"]

    for right, wrong, complaint in [
        ("livenessProbe", "livenesProbe", "unknown field"),
        ('"runAsNonRoot": true', '"runAsNonRoot": false', "PodSecurity"),
    ]:
        broken = json.dumps(found["Deployment"]).replace(right, wrong)
        assert complaint in kubectl(*strictly, "-f", "-", input=broken, status=1)
